"""The attack's step: follow the running mean of the gradients, through noise that fades.

A row's counter picks its (rate, sharpness, noise) from the schedule. Its `momentum` moves towards
the gradient at that rate, and is then scaled so that its mean size is the sharpness.
"""

import math
from typing import Annotated

import torch
from torch import Tensor

from .ball import Ball, project_to_ball
from .operator import Operator
from .random import LOW, advance, uniforms
from .signature import CountersOut, Edge, PerRow, PerRowOut, Rows, RowsOut, Spec, Sums
from .tilt import Tilt

MOST_GROWTH, MOST_RADIUS = 4, 1e12  # of a ball in which nothing has been found yet

Schedule = Annotated[Tensor, Spec("S 3")]
Each = Annotated[Tensor, Spec("B")]
EachOut = Annotated[Tensor, Spec("B", written=True)]


def follow(
    momentum: Tensor, gradient: Tensor, width: Tensor, schedule: Tensor, counter: Tensor
) -> tuple[Tensor, ...]:
    """Moves the momentum, and the counter. Returns the first scaled, the noise, and uniforms."""
    rate, sharpness, noise = schedule[(counter[..., 2] & LOW) % len(schedule)].split(1, dim=-1)
    momentum.add_(rate * (gradient.nan_to_num(0, 0, 0) * width[:, None] - momentum))
    moving = (momentum != 0).sum(-1, keepdim=True).clamp_min(1)
    unit = (momentum.abs().double().sum(-1, keepdim=True) / moving).to(momentum).clamp_min(1e-30)
    uniform = uniforms(counter, momentum.shape[-1], momentum.dtype)
    advance(counter)
    return sharpness * (momentum / unit), noise, uniform


@Operator
def box_attack(
    momentum: RowsOut,
    position: RowsOut,
    sums: Sums,
    gradient: Rows,
    lower: Edge,
    upper: Edge,
    schedule: Schedule,
    counter: CountersOut,
) -> None:
    """Draws from the scaled momentum as a tilt, and keeps `noise` of the distance from its mean."""
    scaled, noise, uniform = follow(momentum, gradient, upper - lower, schedule, counter)
    tilt = Tilt(scaled, lower[:, None], upper[:, None])
    drawn = tilt.quantile(uniform, 1 - uniform)[0]
    mean = tilt.lower.where(scaled < 0, tilt.upper) - tilt.sign * tilt.mean_depth() * tilt.half
    position.copy_((mean + noise * (drawn - mean)).clamp(tilt.lower, tilt.upper))


@Operator
def ball_attack(
    momentum: RowsOut,
    position: RowsOut,
    sums: Sums,
    gradient: Rows,
    ball: Ball,
    schedule: Schedule,
    counter: CountersOut,
) -> None:
    """Goes as far as the ball and the box allow along the scaled momentum plus uniform noise."""
    scaled, noise, uniform = follow(momentum, gradient, ball.radius, schedule, counter)
    far = ball.centre[:, None] + ball.radius[:, None] * (scaled + noise * (2 * uniform - 1))
    project_to_ball(position.copy_(far), ball)


@Operator
def steer_ascent(
    momentum: RowsOut,
    stride: Annotated[Tensor, Spec("B D", written=True)],
    peak: PerRowOut,
    gradient: Rows,
    objective: PerRow,
    pace: Annotated[Tensor, Spec("2")],
) -> None:
    """Before a projected step. `pace` is the momentum's rate, and the stride's decay."""
    momentum.lerp_(gradient.nan_to_num(0, 0, 0), pace[0])
    stride.mul_(pace[1])
    torch.fmax(peak, objective, out=peak)


@Operator
def scatter_probe(
    probe: RowsOut,
    counter: CountersOut,
    position: Rows,
    width: PerRow,
    stride: Edge,
    lower: Edge,
    upper: Edge,
) -> None:
    """A uniform point within `width` strides of each position, clamped to the box."""
    uniform = uniforms(counter, probe.shape[-1], probe.dtype)
    noise = width[..., None] * stride[:, None] * (2 * uniform - 1)
    probe.copy_((position + noise).clamp(lower[:, None], upper[:, None]))
    advance(counter)


@Operator
def resize_ball(
    next_radius: EachOut, nearest: EachOut, gap: EachOut, distance: Each, margin: Each, clean: Each
) -> None:
    """After a search that reached this `margin` at this `distance`, from the `clean` one at 0.

    The radius is the share `gap` short of the `nearest` success. Until there is one, it grows.
    """
    nearest.copy_(nearest.fmin(distance.where(margin > 0, math.inf)))
    # The share of the radius at which the margin would be 0, if it were linear.
    secant = (clean / (clean - margin)).nan_to_num(0)
    gap.copy_((1 - secant.clamp(0.5, 1)).where(margin > 0, 0.4 * gap))
    wider = next_radius * secant.where(secant > 0, MOST_GROWTH).clamp(1.2, MOST_GROWTH)
    next_radius.copy_(wider.clamp_max(MOST_RADIUS).where(nearest.isinf(), nearest * (1 - gap)))
