"""The log of the cross-entropy, accurate at any margin."""

import math
from typing import Annotated, Any

import torch
from torch import Tensor

from .operator import Backend, Operator
from .qnorm import share_of_peak
from .signature import Spec


@Operator
def log_cross_entropy(
    logits: Annotated[Tensor, Spec("B C")],
    labels: Annotated[Tensor, Spec("B", torch.int64)],
    log_loss: Annotated[Tensor, Spec("B", written=True)],
    gradient: Annotated[Tensor, Spec("B C", written=True)],
) -> None:
    """log(cross_entropy(logits, labels)) and its gradient. A label out of range gives NaN."""
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    peak = logits.masked_fill(is_label | logits.isnan(), -math.inf).amax(1, keepdim=True)
    shares = share_of_peak(logits, peak).masked_fill(is_label, 0)
    mass = shares.sum(1, keepdim=True, dtype=torch.float64)
    true = logits.masked_fill(~is_label, 0).sum(1, keepdim=True)
    margin = peak.double() - true.masked_fill(~is_label.any(1, keepdim=True), math.nan) + mass.log()
    loss = margin.logaddexp(torch.zeros_like(margin))
    slope = torch.where(margin < -40, 1, margin.sigmoid() / loss)
    log_loss.copy_(torch.where(margin < -40, margin, loss.log())[:, 0])
    gradient.copy_(torch.where(is_label, -slope, shares * slope / mass))


class LogCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, backend: Backend) -> Tensor:
        logits = logits.contiguous()
        log_loss, gradient = logits.new_empty(len(logits)), torch.empty_like(logits)
        log_cross_entropy(backend, logits, labels, log_loss, gradient)
        ctx.save_for_backward(gradient)
        return log_loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream[:, None] * ctx.saved_tensors[0], None, None


def log_ce(backend: Backend, logits: Tensor, labels: Tensor) -> Tensor:
    """The differentiable form: (B, C) logits and (B,) labels to (B,)."""
    return LogCrossEntropy.apply(logits, labels, backend)
