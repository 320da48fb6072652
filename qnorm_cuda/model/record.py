"""What is kept of the model's answers on a batch."""

import math

import torch
from torch import Tensor

from ..ops import Backend
from ..ops.signature import SLOTS, tiles_of
from ..ops.worst import SAW_NAN, SAW_ZERO, Record, keep_worst, watch_gradient
from .state import Scratch

LEAST_CHANGE = 1e-4  # of the log-loss, below which it counts as constant


class Worst:
    """Each example's largest loss, the (B, D) point that gave it, and any unusable losses.

    Points are only copied, so those of a wider `dtype` than the losses' pass as their bits.
    """

    def __init__(self, backend: Backend, start: Tensor, dtype: torch.dtype | None = None) -> None:
        self.backend, self.point = backend, start.clone()
        bits = self.point.view(dtype or start.dtype)
        self._log_loss = bits.new_full((len(start), tiles_of(bits.shape[1])), -math.inf)
        self._faults = start.new_zeros(len(start), dtype=torch.int64)

    def add(self, points: Tensor, log_loss: Tensor) -> None:
        keep_worst(self.backend, *self.arguments(points, log_loss))

    def arguments(self, points: Tensor, log_loss: Tensor) -> tuple[Tensor, Tensor, Record]:
        kept = self.point
        if points.dtype != log_loss.dtype:
            points, kept = points.view(log_loss.dtype), kept.view(log_loss.dtype)
        return points, log_loss, Record(kept, self._log_loss, self._faults)

    @property
    def log_loss(self) -> Tensor:
        return self._log_loss[:, 0]

    @property
    def saw_nan(self) -> Tensor:
        return self._faults & SAW_NAN > 0

    @property
    def saw_zero(self) -> Tensor:
        return self._faults & SAW_ZERO > 0


def share(count: Tensor, total: int) -> Tensor:
    """count / total in float64, and exactly 1 where they are equal.

    CUDA divides by a plain number as count * (1 / total), which can fall short of that.
    """
    return count / count.new_full((), total, dtype=torch.float64).expand_as(count)


class GradientWatch:
    """Whether each example's gradients were of any use, kept with no wait for the device."""

    def __init__(self, backend: Backend, x: Tensor) -> None:
        self.backend, self._balance = backend, x.new_zeros(len(x))
        self._least = x.new_full((len(x),), math.inf)

    def add(
        self,
        gradient: Tensor,
        draws: tuple[Tensor, Tensor, Record],
        remember: bool,
        scratch: Scratch,
    ) -> None:
        """`draws` are `Worst.arguments`. To `remember` them takes no launch of its own."""
        shape = *draws[2].worst_log_loss.shape, SLOTS
        sums = scratch.once("watched", lambda: gradient.new_empty(shape, dtype=torch.float64))
        watch_gradient(self.backend, *draws, gradient, self._balance, self._least, sums, remember)

    def give_up(self) -> None:
        """For a model that has no gradient at all."""
        self._balance.fill_(-1)

    @property
    def were_unusable(self) -> Tensor:
        return self._balance < 0

    def saw_change(self, clean: Tensor, worst: Tensor) -> Tensor:
        return (worst > clean + LEAST_CHANGE) | ((self._least - clean).abs() > LEAST_CHANGE)
