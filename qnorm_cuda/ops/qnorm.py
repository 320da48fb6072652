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
from .signature import PerRow, Spec, tiles_of


def share_of_peak(value: Tensor, peak: Tensor, power: Tensor | float = 1) -> Tensor:
    return torch.where(value == peak, 1, (power * (value - peak)).exp())


def nan_to_lowest(log_loss: Tensor) -> Tensor:
    return log_loss.nan_to_num(-math.inf, math.inf, -math.inf)


@Operator
def qnorm_accumulate(
    log_loss: Annotated[Tensor, Spec("B D")],
    q: Annotated[Tensor, Spec("Q", torch.float64)],
    sums: Annotated[Tensor, Spec("B Q 2", torch.float64, written=True)],
    tile_sums: Annotated[Tensor, Spec("B Q T 2", torch.float64, written=True, is_workspace=True)],
) -> None:
    """Adds D samples of each example to its (peak, mass) pairs."""
    samples, (before, mass) = nan_to_lowest(log_loss).double()[:, None], sums.unbind(-1)
    peak = before.maximum(samples.amax(-1))
    added = share_of_peak(samples, peak[..., None], q[:, None]).sum(-1)
    sums.copy_(torch.stack([peak, mass * share_of_peak(before, peak, q) + added], dim=-1))


@Operator
def jackknife_replicates(
    replicates: PerRow, pooled: Annotated[Tensor, Spec("2 B", written=True)], q: float
) -> None:
    """log Z_q and its standard error, from K independent estimates of it.

    Unlike the usual formula, a jackknife keeps growing with the spread when one replicate carries
    all the weight.
    """
    count, peak = replicates.shape[1], replicates.amax(1, keepdim=True).double()
    log_weights = (q * (replicates - peak)).where(replicates != peak, 0)
    pooled[0] = peak[:, 0] + (log_weights.logsumexp(1) - math.log(count)) / q
    itself = torch.eye(count, dtype=torch.bool, device=replicates.device)
    without = log_weights[:, None].masked_fill(itself, -math.inf).logsumexp(2) / q
    pooled[1] = (without.var(1, correction=0) * (count - 1)).sqrt().nan_to_num(math.inf, math.inf)


class RunningQNorm:
    """The q-norms of a stream of chunks, in constant memory."""

    def __init__(
        self, backend: Backend, examples: int, q: Sequence[float], device: torch.device
    ) -> None:
        self.backend, self.q = backend, torch.tensor(q, dtype=torch.float64, device=device)
        self.sums = self.q.new_tensor([-math.inf, 0]).repeat(examples, len(q), 1)
        self._tile_sums = self.q.new_empty(examples, len(q), 1, 2)

    def add(self, log_loss: Tensor) -> None:
        """Takes (B, n) log-losses."""
        if (tiles := tiles_of(log_loss.shape[1])) != self._tile_sums.shape[2]:
            self._tile_sums = self.sums.new_empty(*self.sums.shape[:2], tiles, 2)
        qnorm_accumulate(self.backend, log_loss.contiguous(), self.q, self.sums, self._tile_sums)

    @property
    def mass(self) -> Tensor:
        """(B, Q): the sum of (loss / largest loss)^q."""
        return self.sums[..., 1]

    def log_value(self, draws: int) -> Tensor:
        """(B, Q) in float64, once so many draws have been added."""
        return self.sums[..., 0].addcdiv(self.mass.log().sub_(math.log(draws)), self.q)


class LogQNorm(torch.autograd.Function):
    """From (B, n) log-losses to (B,). A draw's gradient is its share of the sum of loss^q."""

    @staticmethod
    def forward(ctx: Any, log_loss: Tensor, q: float) -> Tensor:
        samples = nan_to_lowest(log_loss).double()
        shares = share_of_peak(samples, peak := samples.amax(1, keepdim=True), q)
        mass = shares.sum(1, keepdim=True)
        ctx.save_for_backward((shares / mass).where(samples > -math.inf, 0).to(log_loss))
        return (peak + (mass.log() - math.log(samples.shape[1])) / q)[:, 0].to(log_loss)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream[:, None] * ctx.saved_tensors[0], None
