"""What is read from a classifier's logits: the log of the cross-entropy, and margins."""

import math
from typing import Annotated, Any

import torch
from torch import Tensor

from .operator import Backend, Operator
from .qnorm import share_of_peak
from .signature import Spec


def log_loss_at(margin: Tensor) -> tuple[Tensor, Tensor]:
    """log(softplus(margin)) and its slope, accurate long after the loss has rounded to zero."""
    loss, is_tiny = margin.logaddexp(torch.zeros_like(margin)), margin < -40
    return margin.where(is_tiny, loss.log()), torch.where(is_tiny, 1, margin.sigmoid() / loss)


def lead_of(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The best wrong class's margin, positive exactly where the model errs, and that class.

    So a NaN gives inf, and a tie that argmax gives to a wrong class gives the least normal number.
    """
    limits = torch.finfo(logits.dtype)
    ranks = logits.nan_to_num(math.inf, math.inf, limits.min).scatter(1, labels[:, None], -math.inf)
    leader = ranks.argmax(1)
    best, true = logits.gather(1, torch.stack([leader, labels], dim=1)).unbind(1)
    gap = (best - true).nan_to_num(math.inf, math.inf, -math.inf)
    return gap.masked_fill((gap == 0) & (leader < labels), limits.tiny), leader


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
    value, slope = log_loss_at(margin)
    log_loss.copy_(value[:, 0])
    gradient.copy_(torch.where(is_label, -slope, shares * slope / mass))


@Operator
def score_classes(
    kept: Annotated[Tensor, Spec("B C", written=True)],
    score: Annotated[Tensor, Spec("B", written=True)],
    objective: Annotated[Tensor, Spec("B", written=True)],
    slope: Annotated[Tensor, Spec("B C", written=True)],
    is_right: Annotated[Tensor, Spec("B", torch.int64, written=True)],
    logits: Annotated[Tensor, Spec("B C")],
    labels: Annotated[Tensor, Spec("S", torch.int64)],
    rivals: Annotated[Tensor, Spec("M", torch.int64)],
    first: int,
    draws: int,
    by_margin: int,
) -> None:
    """Keeps and scores the rows from `first` on, of a call that has `draws` for each label.

    `score` is the log-loss or, `by_margin`, the lead of the best wrong class. `objective` is that
    against the row's class in `rivals` alone, and `slope` is its gradient. A rival of -1 stands for
    all, and the last rival serves any later rows.
    """
    rows, classes = logits.shape
    every = torch.arange(classes, device=logits.device)
    place = torch.arange(first, first + rows, device=logits.device)
    label = labels[(place // draws).clamp_max(len(labels) - 1)].clamp(0, classes - 1)
    rival = rivals[place.clamp_max(len(rivals) - 1)].clamp_max(classes - 1)
    lead, leader = lead_of(logits, label)
    kept.copy_(logits)
    is_right.copy_(lead <= 0)

    aim = rival.where(rival >= 0, leader)
    aimed, true = logits.gather(1, torch.stack([aim, label], dim=1)).double().unbind(1)
    duel = (every == aim[:, None]).to(slope) - (every == label[:, None]).to(slope)
    if by_margin:
        for result, value in ((score, lead), (objective, aimed - true), (slope, duel)):
            result.copy_(value)
        return
    log_cross_entropy.twin(logits, label, score, slope)
    value, steepness = log_loss_at(aimed - true)
    objective.copy_(value.where(rival >= 0, score))
    slope.copy_((duel * steepness[:, None]).where(duel != 0, 0).where(rival[:, None] >= 0, slope))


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
