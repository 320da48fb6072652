"""The standard normal distribution and the unit sphere, with their tilts.

A tilt shifts the normal's mean. With `on_sphere` a point is the direction of such a draw, which is
close to the sphere's exponential tilt (von Mises-Fisher) and far easier to draw. Only coordinates
where `free` is 1 take part, and `dimensions` counts them. Each operator keeps the meaning of its
counterpart in tilt.py or anneal.py. csrc/math/normal.h explains the numerics.
"""

from typing import Annotated

import torch
from torch import Tensor

from .anneal import judge_and_turn
from .operator import Operator
from .random import on_lattice, random_words, to_uniform
from .signature import (
    Counters,
    CountsOut,
    Edge,
    PerRow,
    PerRowOut,
    PerTileOut,
    Rows,
    RowsOut,
    Spec,
    Sums,
)
from .tilt import Choices, Components

PerExample = Annotated[Tensor, Spec("B")]

LENGTH_NODES, NODES_BELOW_PEAK = 48, 32
LONGEST_SHIFT = 1  # what a step may add to the tilt, in standard deviations; see bench/noises.py


def dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(-1, keepdim=True, dtype=torch.float64)


def set_rows(by_tile: Tensor, values: Tensor) -> None:
    by_tile.zero_()[..., :1] = values


def noise_from(words: Tensor, free: Tensor) -> Tensor:
    return free[:, None] * torch.special.ndtri(to_uniform(words, free.dtype))


def as_point(drawn: Tensor, on_sphere: int) -> Tensor:
    return drawn * dot(drawn, drawn).clamp_min(1e-30).rsqrt().to(drawn) if on_sphere else drawn


def pull_of(gradient: Tensor, power: Tensor | float = 1) -> Tensor:
    return (power * gradient.nan_to_num(0, 0, 0)).clamp(-1e15, 1e15)


def likeliest_length(along: Tensor, n: Tensor) -> Tensor:
    """Of a draw whose direction has this product with its tilt."""
    return n.sqrt() * (along / (2 * n.sqrt())).asinh().exp()


def length_spread(peak: Tensor, n: Tensor) -> Tensor:
    width = 0.5 / (n + peak**2).sqrt()
    x = (torch.arange(LENGTH_NODES, device=peak.device) - NODES_BELOW_PEAK) * width
    return width * (n * (x - x.expm1()) - (peak * x.expm1()) ** 2 / 2).exp().sum(-1, keepdim=True)


def shifted_log_density(tilt: Tensor, position: Tensor, n: Tensor, on_sphere: int) -> Tensor:
    """On the sphere, the draw's length is integrated out."""
    along, square = dot(tilt, position), dot(tilt, tilt)
    if not on_sphere:
        return along - square / 2
    along = along / dot(position, position).clamp_min(1e-30).sqrt()
    peak, plain = likeliest_length(along, n), n.sqrt()
    spread = length_spread(peak, n) / length_spread(plain, n)
    return (peak * along - square) / 2 + n * (peak / plain).log() + spread.log()


@Operator
def normal_plain(
    position: RowsOut,
    sums: Sums,
    free: Edge,
    dimensions: PerExample,
    counter: Counters,
    on_sphere: int,
) -> None:
    """Draws each row with no tilt."""
    position.copy_(as_point(noise_from(random_words(counter, free.shape[1]), free), on_sphere))


@Operator
def normal_draw(
    position: RowsOut,
    sums: Sums,
    tilts: Components,
    component: Choices,
    free: Edge,
    dimensions: PerExample,
    counter: Counters,
    point: Choices,
    points: int,
    on_sphere: int,
) -> None:
    """As `tilt_draw`."""
    chosen = tilts.take_along_dim(component.clamp(0, tilts.shape[1] - 1)[..., None], dim=1)
    words = on_lattice(random_words(counter, free.shape[1]), point[..., None], points)
    position.copy_(as_point(chosen + noise_from(words, free), on_sphere))


@Operator
def normal_log_density(
    tilts: Components,
    position: Rows,
    free: Edge,
    dimensions: PerExample,
    log_density: Annotated[Tensor, Spec("B M K T", torch.float64, written=True)],
    sums: Annotated[Tensor, Spec("B M K T 7", torch.float64, written=True, is_workspace=True)],
    on_sphere: int,
) -> None:
    """As `tilt_log_density`."""
    n = dimensions.double()[:, None, None]
    for component, tilt in enumerate(tilts.split(1, dim=1)):
        set_rows(log_density[:, component], shifted_log_density(tilt, position, n, on_sphere))


@Operator
def normal_update(
    tilt: RowsOut,
    position: RowsOut,
    log_density: PerTileOut,
    step_squares: PerTileOut,
    tilt_squares: PerTileOut,
    gain: PerTileOut,
    divergence: PerTileOut,
    sums: Sums,
    gradient: Rows,
    free: Edge,
    dimensions: PerExample,
    power: PerRow,
    rate: PerRow,
    counter: Counters,
    on_sphere: int,
) -> None:
    """As `tilt_update`. What moves towards the pull is the slope of the tilt's log-density.

    On the sphere that is the tilt times a draw's usual length, and `gain` and `divergence` are
    right to about one part in `dimensions`.
    """
    n, pull = dimensions.double()[:, None, None], pull_of(gradient, power[..., None])
    square, pull_tilt, pull_pull = dot(tilt, tilt), dot(pull, tilt), dot(pull, pull)
    length = (n + square).sqrt() if on_sphere else 1
    slope_slope, pull_slope = length**2 * square, length * pull_tilt
    steps = (pull_pull - 2 * pull_slope + slope_slope).clamp_min(0)
    longest = LONGEST_SHIFT * (n if on_sphere else n.sqrt()) + slope_slope.sqrt()
    share = (longest / steps.sqrt()).fmin(rate[..., None])
    rest = 1 - share
    moved = (rest**2 * slope_slope + 2 * rest * share * pull_slope + share**2 * pull_pull).relu()
    after = ((n + (n**2 + 4 * moved).sqrt()) / 2).sqrt() if on_sphere else torch.ones_like(n)
    keep, take = rest * length / after, share / after

    set_rows(log_density, shifted_log_density(tilt, position, n, on_sphere))
    set_rows(step_squares, steps)
    set_rows(tilt_squares, square)
    set_rows(gain, (keep * pull_tilt + take * pull_pull) / after - dot(pull, position))
    set_rows(divergence, n / 2 * (after**2 / n).log() if on_sphere else moved / 2)
    tilt.mul_(keep.to(tilt)).add_(take.to(tilt) * pull)
    noise = noise_from(random_words(counter, free.shape[1]), free)
    position.copy_(as_point(tilt + noise, on_sphere))


@Operator
def normal_turn(
    position: RowsOut,
    slope: RowsOut,
    proposal: RowsOut,
    proposal_momentum: RowsOut,
    latent: RowsOut,
    momentum: RowsOut,
    force: RowsOut,
    residual: PerRowOut,
    accepted: CountsOut,
    kinetic: PerTileOut,
    energy_change: PerTileOut,
    sums: Sums,
    gradient: Rows,
    proposal_residual: PerRow,
    tilt: Rows,
    free: Edge,
    dimensions: PerExample,
    power: PerRow,
    step_size: PerRow,
    temperature: PerRow,
    next_step_size: PerRow,
    next_temperature: PerRow,
    persistence: PerRow,
    counter: Counters,
    on_sphere: int,
) -> None:
    """As `anneal_turn`, where `position` is made from tilt + `proposal`.

    `slope` is left holding the force on the proposal that was judged.
    """
    uphill, drawn = pull_of(gradient), tilt + proposal
    if on_sphere:
        square, along = dot(drawn, drawn).clamp_min(1e-30), dot(tilt, drawn)
        shrink, n = square.rsqrt(), dimensions.double()[:, None, None]
        of_tilt = likeliest_length(along * shrink, n) * shrink / power[..., None]
        outward = (shrink * dot(uphill, drawn) - of_tilt * along) / square
        slope.copy_(shrink * uphill - of_tilt * tilt - outward * drawn)
    else:
        slope.copy_(uphill - tilt / power[..., None])
    judge_and_turn(
        (latent, momentum, force, residual),
        (proposal, proposal_momentum, slope.nan_to_num_(0, 0, 0), proposal_residual),
        (accepted, kinetic, energy_change),
        (step_size, temperature, next_step_size, next_temperature, persistence),
        counter,
        noise_from(random_words(counter, free.shape[1]), free),
    )
    position.copy_(as_point(tilt + proposal, on_sphere))
