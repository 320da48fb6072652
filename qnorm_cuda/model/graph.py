"""One step of a sampler, model included, as a CUDA graph that is checked each time it is used.

A graph works on fixed addresses, so it is captured on a copy of the step's state. Any later state
of the same layout is copied in, stepped and copied out: one graph serves every batch.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from .recorder import CudaRecorder
from .state import Meter, StateCopy
from .witness import Trace, Witness

S = TypeVar("S")


class Graph:
    """It holds tensors alone, so it does not keep the model alive.

    Attributes:
        has_agreed: Whether a replay has ever agreed with an ordinary step.
        memory: The bytes of its copy of the state.
    """

    def __init__(
        self, step: Callable[[S], object], state: S, meter: Meter, recorder: CudaRecorder
    ) -> None:
        copy, self._witness = StateCopy(state, torch.clone), Witness()
        versions = [tensor._version for tensor in copy.tensors]
        self._replay = recorder.capture(lambda: self._witness.watch(lambda: step(copy.state)))
        self._tensors, self._passes = copy.tensors, copy.twin_of(meter).passes
        self._written = [at for at, t in enumerate(copy.tensors) if t._version != versions[at]]
        self._trace: Trace | None = None
        self.has_agreed, self.memory = False, sum(tensor.nbytes for tensor in copy.tensors)

    def is_intact(self) -> bool:
        """Whether it is safe to replay at all."""
        return self._trace is None or self._trace.is_intact()

    def check(self, ordinary_step: Callable[[], object], state: list[Tensor], trace: bool) -> bool:
        """Takes one step both ways, and tells whether `finish` may go on from there."""
        copy_all(self._tensors, state)
        self._replay()  # first, or the ordinary step could leave the right values lying about
        now = Trace()
        seen = Witness(now if trace else None)
        seen.watch(ordinary_step)
        self._trace = self._trace or now
        agrees = now.calls == self._trace.calls and seen.agrees_with(self._witness)
        self.has_agreed |= agrees and self.is_intact()
        return agrees and self.is_intact()

    def finish(self, state: list[Tensor], times: int, meter: Meter) -> None:
        for _ in range(times):
            self._replay()
            meter.add(self._passes)
        copy_all(*([side[at] for at in self._written] for side in (state, self._tensors)))


def copy_all(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """In a launch for each dtype. Given several, torch would take one for each tensor."""
    for dtype in {tensor.dtype for tensor in sources}:
        pairs = (pair for pair in zip(destinations, sources, strict=True) if pair[1].dtype == dtype)
        getattr(torch, "_foreach_copy_", _copy_each)(*zip(*pairs, strict=True))


def _copy_each(destinations: tuple[Tensor, ...], sources: tuple[Tensor, ...]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
