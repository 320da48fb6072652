"""The record of each example's largest loss, its input, and any unusable losses or gradients."""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from .operator import Operator
from .qnorm import nan_to_lowest
from .signature import PerRow, Rows, Spec

SAW_NAN, SAW_ZERO = 1, 2


class Record(NamedTuple):
    worst_input: Annotated[Tensor, Spec("B D", written=True)]
    worst_log_loss: Annotated[Tensor, Spec("B T", written=True, repeats_for_tiles=True)]
    faults: Annotated[Tensor, Spec("B", torch.int64, written=True)]


@Operator
def keep_worst(inputs: Rows, log_loss: PerRow, record: Record) -> None:
    """Updates the record from K draws."""
    worst_input, worst_log_loss, faults = record
    largest, draw = nan_to_lowest(log_loss).max(1, keepdim=True)
    beaten = largest > worst_log_loss[:, :1]
    chosen = inputs.take_along_dim(draw[..., None], dim=1)[:, 0]
    worst_input.copy_(torch.where(beaten, chosen, worst_input))
    worst_log_loss.copy_(torch.where(beaten, largest, worst_log_loss))
    faults |= SAW_NAN * log_loss.isnan().any(1) + SAW_ZERO * (log_loss == -math.inf).any(1)


@Operator
def watch_gradient(
    inputs: Rows,
    log_loss: PerRow,
    record: Record,
    gradient: Annotated[Tensor, Spec("B K P")],
    balance: Annotated[Tensor, Spec("B", written=True)],
    least: Annotated[Tensor, Spec("B", written=True)],
    sums: Annotated[Tensor, Spec("B T 10", torch.float64, written=True, is_workspace=True)],
    remember: int,
) -> None:
    """Adds 1 to an example's `balance`, or -1 if its gradients are all 0 or any is not finite.

    `least` is the least log-loss of its first row so far. To `remember`, it is `keep_worst` too.
    """
    if remember:
        keep_worst.twin(inputs, log_loss, record)
    size = gradient.abs().sum((1, 2), dtype=torch.float64)
    balance.add_(torch.where((size > 0) & size.isfinite(), 1, -1))
    least.copy_(least.fmin(log_loss[:, 0]))
