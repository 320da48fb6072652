"""Uniform draws and the projected PGD step in the box [lower, upper]."""

from typing import Annotated

from torch import Tensor

from .operator import Operator
from .random import uniforms
from .signature import Counters, Edge, Rows, RowsOut, Spec


@Operator
def box_uniform(position: RowsOut, lower: Edge, upper: Edge, counter: Counters) -> None:
    """Draws each row uniformly from its example's box."""
    lower, upper = lower[:, None], upper[:, None]
    fraction = uniforms(counter, position.shape[-1], position.dtype)
    position.copy_((lower + fraction * (upper - lower)).minimum(upper))


@Operator
def pgd_step(
    position: RowsOut,
    gradient: Rows,
    lower: Edge,
    upper: Edge,
    stride: Annotated[Tensor, Spec("D")],
) -> None:
    """Moves each coordinate by its stride along the gradient's sign, and projects onto the box."""
    position.add_(stride * gradient.nan_to_num().sign()).clamp_(lower[:, None], upper[:, None])
