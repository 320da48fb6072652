"""Noise that is scaled, added to an input and clamped to [lower, upper].

A point may have more coordinates than the input, which are ignored, or fewer, which count as 0.
"""

from typing import Annotated

from torch import Tensor
from torch.nn.functional import pad

from .operator import Operator
from .signature import Edge, Rows, RowsOut, Spec

Points = Annotated[Tensor, Spec("B K P")]


def resized(rows: Tensor, size: int) -> Tensor:
    return pad(rows, (0, size - rows.shape[-1]))


def unclamped(position: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
    return centre[:, None] + scale[:, None] * resized(position, centre.shape[1])


@Operator
def add_noise(
    inputs: RowsOut, position: Points, centre: Edge, scale: Edge, lower: Edge, upper: Edge
) -> None:
    """Writes clamp(centre + scale · position)."""
    inputs.copy_(unclamped(position, centre, scale).clamp(lower[:, None], upper[:, None]))


@Operator
def noise_gradient(
    pulled: Annotated[Tensor, Spec("B K P", written=True)],
    position: Points,
    gradient: Rows,
    centre: Edge,
    scale: Edge,
    lower: Edge,
    upper: Edge,
) -> None:
    """The backward of `add_noise`: none passes where the clamp bites or the scale is 0."""
    inputs, scale = unclamped(position, centre, scale), scale[:, None]
    passes = (inputs >= lower[:, None]) & (inputs <= upper[:, None]) & (scale != 0)
    pulled.copy_(resized((scale * gradient).where(passes, 0), pulled.shape[-1]))
