"""One step of a sampler, model included, as a CUDA graph that is checked each time it is used.

A graph works on fixed addresses, so it is captured on a copy of the step's state. Any later state
of the same layout is copied in, stepped and copied out: one graph serves every batch.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .recorder import CudaRecorder
from .state import Meter, StateCopy
from .witness import Trace, Witness


class Step(NamedTuple):
    """A sampler's step, bound to its state and to the meter that is part of that."""

    function: Callable[[Any], object]
    state: Any
    meter: Meter

    def take(self) -> None:
        self.function(self.state)


class Graph:
    """It holds tensors alone, so it does not keep the model alive.

    Args:
        ordinary: What the step did just now.

    Attributes:
        has_agreed: Whether a replay has ever agreed with an ordinary step.
        memory: The bytes of its copy of the state.
    """

    def __init__(
        self, step: Step, recorder: CudaRecorder, ordinary: Witness, is_compiled: bool
    ) -> None:
        self._is_compiled = is_compiled
        self._trace = self._trace_of(ordinary, finds_writes=True)
        if self._trace.left_tensors_behind():
            raise RuntimeError("it keeps new tensors from each forward")
        copy, self._witness = StateCopy(step.state, torch.clone), Witness()
        versions = [tensor._version for tensor in copy.tensors]
        twin = step._replace(state=copy.state)
        self._replay = recorder.capture(lambda: self._witness.watch(twin.take))
        self._calls = [call._replace(function=None) for call in self._witness.calls.values()]
        self._witness.calls.clear()
        self._tensors, self._passes = copy.tensors, copy.twin_of(step.meter).passes
        self._written = [at for at, t in enumerate(copy.tensors) if t._version != versions[at]]
        self.has_agreed, self.memory = False, sum(tensor.nbytes for tensor in copy.tensors)

    def is_intact(self) -> bool:
        """Whether it is safe to replay at all."""
        return self._trace.is_intact()

    def start(self, state: list[Tensor]) -> None:
        """Replays one step on its copy. It comes first, or a check could leave it the answers."""
        copy_all(self._tensors, state)
        with unchanged(self._trace.written):
            self._replay()

    def agrees_with_forward(self, model: Callable[..., object]) -> bool:
        """The quick check, for a graph that has passed the full one and calls nothing else."""
        if not self.has_agreed or self._trace.has_own_backward or self._trace.written:
            return False
        now = Trace()
        outputs = [t for call in self._calls for t in now.add(call._replace(function=model))]
        return self._is_unchanged(now) and self._witness.gave(outputs)

    def agrees_with_step(self, ordinary: Witness) -> bool:
        """The full check, against an ordinary step from the same state."""
        with unchanged(self._trace.written):
            now = self._trace_of(ordinary)
        agrees = self._is_unchanged(now) and self._witness.agrees_with(ordinary)
        self.has_agreed |= agrees
        return agrees

    def _is_unchanged(self, now: Trace) -> bool:
        return now.calls == self._trace.calls and self.is_intact()

    def _trace_of(self, witness: Witness, finds_writes: bool = False) -> Trace:
        trace = Trace(finds_writes)
        eagerly: Any = torch.compiler.set_stance if self._is_compiled else contextlib.nullcontext
        with eagerly("force_eager"):  # or tracing would compile it again
            for call in witness.calls.values():
                trace.add(call)
        return trace

    def finish(self, state: list[Tensor], times: int, meter: Meter, is_counted: bool) -> None:
        """Takes the rest of so many steps. `is_counted` says that the first is on the meter."""
        meter.add(0 if is_counted else self._passes)
        for _ in range(times - 1):
            self._replay()
            meter.add(self._passes)
        copy_all(*([side[at] for at in self._written] for side in (state, self._tensors)))


@contextlib.contextmanager
def unchanged(buffers: list[Tensor]) -> Iterator[None]:
    """A check repeats work, which must count only once in a model's running statistics."""
    before = [buffer.clone() for buffer in buffers]
    yield
    copy_all([buffer.data for buffer in buffers], before)


def copy_all(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """In a launch for each dtype. Given several, torch would take one for each tensor."""
    for dtype in {tensor.dtype for tensor in sources}:
        pairs = (pair for pair in zip(destinations, sources, strict=True) if pair[1].dtype == dtype)
        getattr(torch, "_foreach_copy_", _copy_each)(*zip(*pairs, strict=True))


def _copy_each(destinations: tuple[Tensor, ...], sources: tuple[Tensor, ...]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
