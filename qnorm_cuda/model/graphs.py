"""Which steps are replayed as CUDA graphs, and how long a model's graphs are kept."""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..messages import warn
from .graph import Graph, Step
from .recorder import CudaRecorder
from .shortcuts import Graphs, is_compiled, is_main_thread
from .state import Meter, StateCopy
from .witness import Witness

RECORDERS = {"cuda": CudaRecorder}
MOST_GRAPHS = 40  # of one model. Past this, the one unused for longest is dropped
KEPT_SHARE = 1 / 16  # of a device's memory, for all the graphs that are kept between calls
# Unless graphs were asked for, a step gets one only if it runs this often, and waits on launches.
LEAST_STEPS = 8
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


class Store:
    """The graphs of one model, for as long as its `identity` holds.

    Attributes:
        recorder: None if it can have no graphs.
        steps: How often each step has run without a graph, by the hash of its key.
        pays: Whether it was found to wait on launches.
    """

    def __init__(self, identity: Hashable, device: torch.device) -> None:
        self.identity = identity
        self.recorder = RECORDERS[device.type](device) if device.type in RECORDERS else None
        self.graphs: dict[Hashable, Graph] = {}
        self.steps: Counter[int] = Counter()
        self.pays: dict[int, bool] = {}

    def share_of_memory(self) -> float:
        if not self.recorder or not self.graphs:
            return 0
        copies = sum(graph.memory for graph in self.graphs.values())
        return (self.recorder.memory + copies) / self.recorder.capacity


# In their order of use. Only the main thread adds to it, or takes from it.
_kept: weakref.WeakKeyDictionary[nn.Module, Store] = weakref.WeakKeyDictionary()


def drop_kept_graphs() -> None:
    if is_main_thread():
        _kept.clear()


class Replays:
    """One call's use of graphs.

    Args:
        is_plain: Whether `module` is all of the user's code that a step runs.
    """

    def __init__(
        self, choice: Graphs, module: nn.Module, device: torch.device, is_plain: bool, compile: bool
    ) -> None:
        self._choice, self._module, self._device, self.were_used = choice, module, device, False
        self._compile = compile or is_compiled(module)  # if so, it may make graphs of its own
        self._is_plain = is_plain and not self._compile
        # A replay runs no Python, so unasked it must be clear that none of it matters.
        is_safe = self._is_plain and is_main_thread() and not has_hooks(module)
        self._is_kept = is_safe and device.type in RECORDERS
        self.are_wanted = choice.asked or self._is_kept

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Enter it once the module is in the mode that it is sampled in."""
        self._store = self._choice.store = self._find_store()
        yield
        # One that failed though it was asked for is to warn again at the next call.
        if self._is_kept and (self._store.recorder or not self._choice.asked):
            _kept[self._module] = self._store
            while sum(store.share_of_memory() for store in _kept.values()) > KEPT_SHARE:
                del _kept[next(iter(_kept))]

    def require_steady(self, is_fixed: bool) -> None:
        """Unasked, a model gets none if its forward has changed it."""
        if not (self._choice.asked or (is_fixed and self._identity() == self._store.identity)):
            self._give_up("it is not steady")

    def repeat(
        self, function: Callable[[Any], object], state: Any, times: int, meter: Meter
    ) -> int:
        """Takes as many of so many steps as it has to do with, and returns how many are left."""
        store, step = self._store, Step(function, state, meter)
        if store.recorder is None or not times:
            return times
        found = StateCopy(state, lambda tensor: tensor)
        key = function, *found.layout
        graph = store.graphs.pop(key, None)  # it goes back as the last in the order of use
        if graph is None or not graph.is_intact():
            is_due, times = self._rehearse(step, hash(key), times)
            if not is_due:
                return times
            # An ordinary step comes first, to fill any cache that the model has for this shape.
            ordinary, times = Witness().watch(step.take), times - 1
            try:
                graph = Graph(step, store.recorder, ordinary, self._compile)
            except Exception as error:  # the step has just run, so it is the capture that fails
                self._give_up(str(error).strip().partition("\n")[0])
                return times
            store.steps[hash(key)] = 0
        if times and graph.is_intact():
            if not self._replay(graph, step, found.tensors, times):
                return times - 1
            times = 0
        store.graphs[key] = graph
        if len(store.graphs) > MOST_GRAPHS:
            del store.graphs[next(iter(store.graphs))]
        return times

    def _rehearse(self, step: Step, key: int, times: int) -> tuple[bool, int]:
        """Whether to capture the step now, and how many are left after those that tell."""
        store, before = self._store, self._store.steps[key]
        store.steps[key] += times
        if self._choice.asked or store.steps[key] < LEAST_STEPS:
            return self._choice.asked, times
        if not before:  # libraries set themselves up in a first step, so it is not timed
            step.take()
            times -= 1
        if key not in store.pays:
            assert store.recorder
            store.pays[key], times = store.recorder.waits_on_host(step.take), times - 1
        return store.pays[key] and times > 0, times

    def _replay(self, graph: Graph, step: Step, state: list[Tensor], times: int) -> bool:
        """Whether the graph passed its check, and took the steps. If not, one has been taken."""
        graph.start(state)
        in_full = not (self._is_plain and graph.agrees_with_forward(self._module))
        if in_full and not graph.agrees_with_step(Witness().watch(step.take)):
            if not graph.has_agreed:
                self._give_up("a replay differs from an ordinary step")
            return False
        graph.finish(state, times, step.meter, is_counted=in_full)
        self.were_used = True
        return True

    def _give_up(self, reason: str) -> None:
        self._store.graphs, self._store.recorder = {}, None
        if self._choice.asked:
            warn(
                f"The model's step cannot be captured as a CUDA graph ({reason}): running without "
                "graphs. The usual causes are reading a value on the host, as .item() does, "
                "randomness, and a kernel that does not run on torch's current stream."
            )

    def _find_store(self) -> Store:
        own = self._choice.store
        if own and not (own.recorder or self._choice.asked):
            return own  # a loss checks its model only once, so the verdict must last
        identity, kept = self._identity(), _kept.pop(self._module, None) if self._is_kept else None
        for store in filter(None, (own, kept)):
            if store.identity == identity and (not store.recorder or store.recorder.is_current()):
                return store
        if self._device.type not in RECORDERS:
            warn(
                f"graphs=True needs CUDA, and the model is on {self._device}: running without "
                "graphs."
            )
        return Store(identity, self._device)

    def _identity(self) -> Hashable:
        """What is quick to see of a change in the model. A graph's checks find the rest."""
        asked, kind = self._choice.asked, self._device.type
        tensors = itertools.chain(self._module.parameters(), self._module.buffers())
        addresses = (None if is_lazy(t) else (t.data_ptr(), t.dtype) for t in tensors)
        autocast = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        attributes = () if asked else attributes_of(self._module)
        return asked, self._device, self._compile, *autocast, *addresses, *attributes


def has_hooks(module: nn.Module) -> bool:
    """torch has no public way to ask. If it renames these, every module counts as having some."""
    everywhere = (getattr(nn.modules.module, f"_global{kind}", True) for kind in HOOKS)
    own = (getattr(part, kind, True) for part in module.modules() for kind in HOOKS)
    return any(everywhere) or any(own)


def attributes_of(module: nn.Module) -> Iterator[Hashable]:
    """Enough of each plain attribute to tell that a counter, a log or a setting has changed."""
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, list | dict | set):
                yield len(value)
            else:
                yield value if isinstance(value, int | float | str) else id(value)
