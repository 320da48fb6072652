"""The attack's step in a box: follow the running mean of the gradients, through a tilt's noise."""

from typing import Annotated

import torch
from torch import Tensor

from .operator import Operator
from .random import LOW, uniforms
from .signature import Counters, Edge, PerTileOut, Rows, RowsOut, Spec
from .tiles import tile_sums
from .tilt import Tilt

Schedule = Annotated[Tensor, Spec("S 3")]


def schedule_now(schedule: Tensor, counter: Tensor) -> tuple[Tensor, ...]:
    """Each row's (rate, sharpness, noise), as (B, K, 1). A counter's step picks among them."""
    return schedule[(counter[..., 2] & LOW) % len(schedule)].split(1, dim=-1)


@Operator
def attack_step(
    trend: RowsOut,
    position: RowsOut,
    magnitude: PerTileOut,
    moving: PerTileOut,
    gradient: Rows,
    lower: Edge,
    upper: Edge,
    schedule: Schedule,
    counter: Counters,
) -> None:
    """Moves `trend` towards the gradient at the rate, and draws from the tilt that it points to.

    That tilt is the trend, scaled so that its mean size over the `moving` coordinates is the
    sharpness. Only a share, the noise, of the draw's distance from the tilt's mean is kept.
    """
    rate, sharpness, noise = schedule_now(schedule, counter)
    lower, upper = lower[:, None], upper[:, None]
    trend.add_(rate * (gradient.nan_to_num(0, 0, 0) * (upper - lower) - trend))
    magnitude.copy_(tile_sums(trend.abs()))
    moving.copy_(tile_sums((trend != 0).to(trend)))

    total, count = (sums.sum(-1, keepdim=True) for sums in (magnitude, moving))
    unit = (total / count.clamp_min(1)).to(trend).clamp_min(1e-30)
    tilt = Tilt(sharpness * (trend / unit), lower, upper)
    uniform = uniforms(counter, trend.shape[-1], trend.dtype)
    drawn = tilt.quantile(uniform, 1 - uniform)[0]
    mean = torch.where(trend < 0, lower, upper) - tilt.sign * tilt.mean_depth() * tilt.half
    position.copy_((mean + noise * (drawn - mean)).clamp(lower, upper))
