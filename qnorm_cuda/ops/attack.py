"""The attack's step: follow the running mean of the gradients, through noise that fades.

A row's counter picks its (rate, sharpness, noise) from the schedule. Its `momentum` moves towards
the gradient at that rate, and is then scaled so that its mean size is the sharpness.
"""

from typing import Annotated

from torch import Tensor

from .ball import project_to_ball
from .operator import Operator
from .random import LOW, uniforms
from .signature import Counters, Edge, Rows, RowsOut, Spec, Sums
from .tilt import Tilt

Schedule = Annotated[Tensor, Spec("S 3")]


def follow(
    momentum: Tensor, gradient: Tensor, width: Tensor, schedule: Tensor, counter: Tensor
) -> tuple[Tensor, Tensor]:
    """Moves the momentum. Returns it scaled, and the noise."""
    rate, sharpness, noise = schedule[(counter[..., 2] & LOW) % len(schedule)].split(1, dim=-1)
    momentum.add_(rate * (gradient.nan_to_num(0, 0, 0) * width - momentum))
    moving = (momentum != 0).sum(-1, keepdim=True).clamp_min(1)
    unit = (momentum.abs().double().sum(-1, keepdim=True) / moving).to(momentum).clamp_min(1e-30)
    return sharpness * (momentum / unit), noise


@Operator
def box_attack(
    momentum: RowsOut,
    position: RowsOut,
    sums: Sums,
    gradient: Rows,
    lower: Edge,
    upper: Edge,
    schedule: Schedule,
    counter: Counters,
) -> None:
    """Draws from the scaled momentum as a tilt, and keeps `noise` of the distance from its mean."""
    lower, upper = lower[:, None], upper[:, None]
    scaled, noise = follow(momentum, gradient, upper - lower, schedule, counter)
    tilt, uniform = (
        Tilt(scaled, lower, upper),
        uniforms(counter, momentum.shape[-1], momentum.dtype),
    )
    drawn = tilt.quantile(uniform, 1 - uniform)[0]
    mean = lower.where(scaled < 0, upper) - tilt.sign * tilt.mean_depth() * tilt.half
    position.copy_((mean + noise * (drawn - mean)).clamp(lower, upper))


@Operator
def ball_attack(
    momentum: RowsOut,
    position: RowsOut,
    sums: Sums,
    gradient: Rows,
    centre: Edge,
    radius: Edge,
    lower: Edge,
    upper: Edge,
    schedule: Schedule,
    counter: Counters,
) -> None:
    """Goes as far as the ball and the box allow along the scaled momentum plus uniform noise."""
    centre, radius, lower, upper = (edge[:, None] for edge in (centre, radius, lower, upper))
    scaled, noise = follow(momentum, gradient, radius, schedule, counter)
    uniform = uniforms(counter, momentum.shape[-1], momentum.dtype)
    position.copy_(centre + radius * (scaled + noise * (2 * uniform - 1)))
    project_to_ball(position, centre, radius, lower, upper)
