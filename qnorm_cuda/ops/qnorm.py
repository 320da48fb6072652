"""log Z_q = logmeanexp(q · log_loss) / q, for several q in one pass.

The sum of loss^q is held as a pair (peak, mass) that stands for exp(q · peak) · mass, so no q
overflows and chunks merge. A NaN loss weighs nothing.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from .operator import Backend, Operator
from .signature import Spec, tiles_of
from .tiles import split_tiles

Samples = Annotated[Tensor, Spec("B D")]
Powers = Annotated[Tensor, Spec("Q", torch.float64)]


def share_of_peak(value: Tensor, peak: Tensor, power: Tensor | float = 1) -> Tensor:
    return torch.where(value == peak, 1, (power * (value - peak)).exp())


def nan_to_lowest(log_loss: Tensor) -> Tensor:
    return log_loss.masked_fill(log_loss.isnan(), -math.inf)


@Operator
def qnorm_accumulate(
    log_loss: Samples,
    q: Powers,
    sums: Annotated[Tensor, Spec("B Q 2", torch.float64, written=True)],
    tile_sums: Annotated[Tensor, Spec("B Q T 2", torch.float64, written=True)],
) -> None:
    """Adds D samples of each example to its (peak, mass) pairs. `tile_sums` is a workspace."""
    tiles = split_tiles(nan_to_lowest(log_loss), -math.inf)[:, None]
    real = split_tiles(torch.ones_like(log_loss[0]))
    peaks = tiles.amax(-1, keepdim=True)
    shares = share_of_peak(tiles, peaks, q.to(tiles.dtype)[:, None, None]) * real
    tile_sums[..., 0], tile_sums[..., 1] = peaks[..., 0], shares.sum(-1, dtype=torch.float64)

    peaks, masses = torch.cat([sums[:, :, None], tile_sums], dim=2).unbind(-1)
    peak = peaks.amax(-1, keepdim=True)
    mass = (masses * share_of_peak(peaks, peak, q[:, None])).sum(-1)
    sums[..., 0], sums[..., 1] = peak[..., 0], mass


@Operator
def qnorm_backward(
    gradient: Annotated[Tensor, Spec("B D", written=True)],
    log_loss: Samples,
    q: Powers,
    sums: Annotated[Tensor, Spec("B Q 2", torch.float64)],
    upstream: Annotated[Tensor, Spec("B Q")],
) -> None:
    """The gradient of log Z_q for any chunk of the samples in `sums`, summed over q."""
    peak, mass = sums[..., None].to(log_loss.dtype).unbind(-2)
    shares = share_of_peak(log_loss[:, None], peak, q.to(log_loss.dtype)[:, None])
    total = (shares * upstream[..., None] / mass).sum(1)
    gradient.copy_(torch.where(log_loss > -math.inf, total, 0))


class RunningQNorm:
    """The q-norms of a stream of chunks, in constant memory."""

    def __init__(
        self, backend: Backend, examples: int, q: Sequence[float], device: torch.device
    ) -> None:
        self.backend, self.q = backend, torch.tensor(q, dtype=torch.float64, device=device)
        self.count = self.q.new_zeros(())
        self._tile_sums = self.q.new_empty(examples, len(q), 1, 2)
        self.sums = self.q.new_zeros(examples, len(q), 2)
        self.sums[..., 0] = -math.inf

    def add(self, log_loss: Tensor) -> None:
        """Takes (B, n) log-losses."""
        if (tiles := tiles_of(log_loss.shape[1])) != self._tile_sums.shape[2]:
            self._tile_sums = self.sums.new_empty(*self.sums.shape[:2], tiles, 2)
        qnorm_accumulate(self.backend, log_loss.contiguous(), self.q, self.sums, self._tile_sums)
        self.count.add_(log_loss.shape[1])

    @property
    def mass(self) -> Tensor:
        """(B, Q): the sum of (loss / largest loss)^q."""
        return self.sums[..., 1]

    @property
    def log_value(self) -> Tensor:
        """(B, Q), in float64."""
        return self.sums[..., 0] + (self.mass / self.count).log() / self.q


class LogQNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_loss: Tensor, q: Sequence[float], backend: Backend) -> Tensor:
        ctx.norm = RunningQNorm(backend, len(log_loss), q, log_loss.device)
        ctx.norm.add(log_loss)
        ctx.save_for_backward(log_loss)
        return ctx.norm.log_value.to(log_loss.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        norm, log_loss = ctx.norm, ctx.saved_tensors[0].contiguous()
        gradient = torch.empty_like(log_loss)
        qnorm_backward(norm.backend, gradient, log_loss, norm.q, norm.sums, upstream.contiguous())
        return gradient, None, None


def log_qnorm(backend: Backend, log_loss: Tensor, q: Sequence[float]) -> Tensor:
    """The differentiable form: (B, n) log-losses to (B, len(q))."""
    return LogQNorm.apply(log_loss, q, backend)
