"""The projected ascent step where an ℓ2 ball and the box [lower, upper] overlap."""

from typing import NamedTuple

import torch
from torch import Tensor

from .box import Strides, by_example
from .normal import dot
from .operator import Operator
from .signature import Edge, Rows, RowsOut, Sums

PROJECTION_ROUNDS = 4  # of Newton's method; csrc/math/ball.h says why none leaves the ball


class Ball(NamedTuple):
    """Lengths are in units of each coordinate's `radius`. One with none stays at the centre."""

    centre: Edge
    radius: Edge
    lower: Edge
    upper: Edge


@Operator
def ball_step(position: RowsOut, sums: Sums, gradient: Rows, ball: Ball, stride: Strides) -> None:
    """Moves `stride` along the gradient's direction, and then to the nearest allowed point.

    A coordinate that presses on a wall takes no share of the step.
    """
    _, radius, lower, upper = (edge[:, None] for edge in ball)
    slope = gradient.nan_to_num(0, 0, 0)
    has_room = torch.where(slope > 0, position < upper, position > lower)
    heading = slope.where(has_room, 0).double() * radius
    position.add_(
        by_example(stride, position) * (heading / dot(heading, heading).clamp_min(1e-300).sqrt())
    )
    project_to_ball(position, ball)


def project_to_ball(position: Tensor, ball: Ball) -> None:
    centre, radius, lower, upper = (edge[:, None] for edge in ball)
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
