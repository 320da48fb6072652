"""Which steps are replayed as CUDA graphs, and how long a model's graphs are kept."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..messages import warn
from .graph import Graph
from .recorder import CudaRecorder
from .state import Meter, StateCopy
from .witness import Witness

S = TypeVar("S")

RECORDERS = {"cuda": CudaRecorder}
MOST_GRAPHS = 40  # of one model. Past this, the one unused for longest is dropped
KEPT_SHARE = 1 / 16  # of a device's memory, for all the graphs that are kept between calls
# Unless graphs were asked for, a step gets one only if it runs this often, and waits on launches.
LEAST_STEPS = 8
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
COMPILED = "_compiled_call_impl", "_torchdynamo_orig_callable", "dynamo_ctx"


class Graphs:
    """The choice to use graphs. A caller that keeps it keeps its last model's graphs too.

    Unless they are `asked` for, they are used only where they are safe and pay.
    """

    def __init__(self, asked: bool = True) -> None:
        self.asked = asked
        self.store: Store | None = None

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return Graphs, (self.asked,)  # a copy or a pickle of whatever holds this starts afresh


GraphChoice = bool | Literal["auto"] | Graphs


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

    def serves(self, identity: Hashable) -> bool:
        return self.identity == identity and (not self.recorder or self.recorder.is_current())

    def share_of_memory(self) -> float:
        if not self.recorder or not self.graphs:
            return 0
        copies = sum(graph.memory for graph in self.graphs.values())
        return (self.recorder.memory + copies) / self.recorder.capacity


# In their order of use. Only the main thread adds to it, or takes from it.
_kept: weakref.WeakKeyDictionary[nn.Module, Store] = weakref.WeakKeyDictionary()


def drop_kept_graphs() -> None:
    if threading.current_thread() is threading.main_thread():
        _kept.clear()


class Replays:
    """One call's use of graphs.

    Args:
        is_plain: Whether `module` is all of the user's code that a step runs, and is uncompiled.
    """

    def __init__(
        self, choice: Graphs, module: nn.Module, device: torch.device, is_plain: bool, compile: bool
    ) -> None:
        self._choice, self._module, self._device, self._compile = choice, module, device, compile
        is_main = threading.current_thread() is threading.main_thread()
        self._is_kept = is_plain and is_main and device.type in RECORDERS and not has_hooks(module)
        self._is_plain, self.were_used = is_plain, False

    @classmethod
    def if_wanted(
        cls,
        choice: Graphs | None,
        module: nn.Module,
        device: torch.device,
        is_plain: bool,
        compile: bool,
    ) -> "Replays | None":
        """A replay runs no Python, so unasked it must be clear that none of it matters."""
        if choice is None or not (choice.asked or device.type == "cuda"):
            return None
        compile = compile or is_compiled(module)
        replays = cls(choice, module, device, is_plain and not compile, compile)
        return replays if choice.asked or replays._is_kept else None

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

    def require_steady(self, is_fixed_function: bool) -> None:
        """Unasked, a model gets none if its forward has changed it."""
        if not self._choice.asked and not (
            is_fixed_function and self._identity() == self._store.identity
        ):
            self._give_up("it is not steady")

    def repeat(self, step: Callable[[S], object], state: S, times: int, meter: Meter) -> bool:
        """Whether the steps were taken. If not, `state` is as it was."""
        if self._store.recorder is None or not times:
            return False
        found, ordinary = StateCopy(state, lambda tensor: tensor), functools.partial(step, state)
        key = step, *found.layout
        graph = self._store.graphs.get(key)
        if graph is None or not graph.is_intact():
            self._store.graphs.pop(key, None)
            is_due, times = self._rehearse(ordinary, hash(key), times)
            graph = self._capture(key, step, state, meter) if is_due else None
            times -= is_due
        if graph is not None and times and graph.is_intact():
            times = self._replay(key, ordinary, found.tensors, times, meter)
        for _ in range(times):
            ordinary()
        return True

    def _rehearse(self, ordinary: Callable[[], object], key: int, times: int) -> tuple[bool, int]:
        """Whether to capture the step now, and how many are left after those that tell."""
        store, before = self._store, self._store.steps[key]
        store.steps[key] += times
        if self._choice.asked:
            return True, times
        if store.steps[key] < LEAST_STEPS:
            return False, times
        if not before:  # libraries set themselves up in a first step, so it is not timed
            ordinary()
            times -= 1
        if key not in store.pays:
            assert store.recorder
            store.pays[key], times = store.recorder.waits_on_host(ordinary), times - 1
        return store.pays[key] and times > 0, times

    def _capture(
        self, key: Hashable, step: Callable[[S], object], state: S, meter: Meter
    ) -> Graph | None:
        """Takes one step first, which fills any cache that the model has for this shape."""
        store, ordinary = self._store, Witness()
        ordinary.watch(lambda: step(state))
        assert store.recorder
        try:
            graph = Graph(step, state, meter, store.recorder, ordinary, self._compile)
        except Exception as error:  # the step has just run, so it is the capture that fails
            self._give_up(str(error).strip().partition("\n")[0])
            return None
        store.graphs[key], store.steps[hash(key)] = graph, 0
        if len(store.graphs) > MOST_GRAPHS:
            del store.graphs[next(iter(store.graphs))]
        return graph

    def _replay(
        self,
        key: Hashable,
        ordinary: Callable[[], object],
        state: list[Tensor],
        times: int,
        meter: Meter,
    ) -> int:
        """Returns how many steps are left, which is none unless the graph fails its check."""
        graph = self._store.graphs.pop(key)
        graph.start(state)
        if in_full := not (self._is_plain and graph.agrees_with_forward(self._module)):
            (witness := Witness()).watch(ordinary)
            if not graph.agrees_with_step(witness):
                if not graph.has_agreed:
                    self._give_up("a replay differs from an ordinary step")
                return times - 1
        graph.finish(state, times, meter, is_counted=in_full)
        self._store.graphs[key], self.were_used = graph, True  # last in the order of use
        return 0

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
        for store in (own, kept):
            if store and store.serves(identity):
                return store
        if self._device.type not in RECORDERS:
            warn(
                f"graphs=True needs CUDA, and the model is on {self._device}: running without "
                "graphs."
            )
        return Store(identity, self._device)

    def _identity(self) -> Hashable:
        """What is quick to see of a change in the model. `Graph.check` finds the rest."""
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


def is_compiled(module: nn.Module) -> bool:
    """If so, it may make graphs of its own."""
    return any(vars(part).get(name) is not None for part in module.modules() for name in COMPILED)


def attributes_of(module: nn.Module) -> Iterator[Hashable]:
    """Enough of each plain attribute to tell that a counter, a log or a setting has changed."""
    for part in module.modules():
        for value in vars(part).values():
            if isinstance(value, list | dict | set):
                yield len(value)
            else:
                yield value if isinstance(value, int | float | str) else id(value)
