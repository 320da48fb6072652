"""The projected ascent step where an ℓ2 ball and the box [lower, upper] overlap."""

from typing import Annotated

import torch
from torch import Tensor

from .normal import dot
from .operator import Operator
from .signature import Edge, Rows, RowsOut, Spec, Sums

PROJECTION_ROUNDS = 4  # of Newton's method; csrc/math/ball.h says why none leaves the ball


@Operator
def ball_step(
    position: RowsOut,
    sums: Sums,
    gradient: Rows,
    centre: Edge,
    radius: Edge,
    lower: Edge,
    upper: Edge,
    stride: Annotated[Tensor, Spec("S D")],
) -> None:
    """Moves `stride` along the gradient's direction, and then to the nearest allowed point.

    Lengths are measured with each coordinate in units of its `radius`, and one with none stays at
    the centre. A coordinate that presses on a wall takes no share of the step. `stride` has a row
    for each example, or one for them all.
    """
    stride = stride[torch.arange(len(position), device=stride.device).clamp_max(len(stride) - 1)]
    centre, radius, lower, upper = (edge[:, None] for edge in (centre, radius, lower, upper))
    slope = gradient.nan_to_num(0, 0, 0)
    has_room = torch.where(slope > 0, position < upper, position > lower)
    heading = slope.where(has_room, 0).double() * radius
    position.add_(stride[:, None] * (heading / dot(heading, heading).clamp_min(1e-300).sqrt()))
    project_to_ball(position, centre, radius, lower, upper)


def project_to_ball(
    position: Tensor, centre: Tensor, radius: Tensor, lower: Tensor, upper: Tensor
) -> None:
    offset = (position - centre).where(radius > 0, 0)
    room = torch.where(offset > 0, upper - centre, centre - lower).clamp_min(0)
    shrink = torch.zeros_like(position[..., :1])
    for _ in range(PROJECTION_ROUNDS):
        is_stopped = shrink * offset.abs() >= room
        stopped = (room / radius).where(is_stopped & (radius > 0), 0)
        moving = (offset / radius).where(~is_stopped & (radius > 0), 0)
        ratio = (1 - dot(stopped, stopped)).clamp_min(0) / dot(moving, moving)
        shrink = ratio.nan_to_num(1).clamp_max(1).sqrt().to(position)
    position.copy_((centre + shrink * offset).clamp(lower, upper))
