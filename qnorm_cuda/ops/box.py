"""Uniform draws and the projected PGD step in the box [lower, upper]."""

from typing import Annotated

import torch
from torch import Tensor

from .operator import Backend, Operator
from .random import uniforms
from .signature import Counters, Edge, Rows, RowsOut, Spec

Strides = Annotated[Tensor, Spec("S D")]  # a row for each example, or one for them all


@Operator
def box_uniform(position: RowsOut, lower: Edge, upper: Edge, counter: Counters) -> None:
    """Draws each row uniformly from its example's box."""
    lower, upper = lower[:, None], upper[:, None]
    fraction = uniforms(counter, position.shape[-1], position.dtype)
    position.copy_((lower + fraction * (upper - lower)).minimum(upper))


def lots(backend: Backend, counter: Tensor, count: int = 1) -> Tensor:
    """(B, K × count) float64 uniforms from (B, K, 3) counters."""
    drawn = counter.new_empty(*counter.shape[:2], count, dtype=torch.float64)
    zero = drawn.new_zeros(len(drawn), count)
    box_uniform(backend, drawn, zero, zero + 1, counter)
    return drawn.flatten(1)


def by_example(stride: Tensor, position: Tensor) -> Tensor:
    return stride[
        torch.arange(len(position), device=stride.device).clamp_max(len(stride) - 1), None
    ]


@Operator
def pgd_step(position: RowsOut, gradient: Rows, lower: Edge, upper: Edge, stride: Strides) -> None:
    """Moves each coordinate by its stride along the gradient's sign, and projects onto the box."""
    position.add_(by_example(stride, position) * gradient.nan_to_num().sign())
    position.clamp_(lower[:, None], upper[:, None])
