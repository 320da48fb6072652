"""The standard normal distribution and the unit sphere, with their tilts.

A tilt multiplies the normal's density by exp(tilt · z), which shifts its mean. Where `hinge` is 1
or -1 it leaves out the negative or the positive z: for an input that lies on a bound those are
clamped away, and a shift would pay for moving them. With `on_sphere` a point is the direction of
such a draw, which is close to the sphere's own exponential tilt and far easier to draw.

Each operator keeps the meaning of its counterpart in tilt.py or anneal.py. csrc/math/normal.h
explains the numerics.
"""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from .anneal import Chain, below, judge_and_turn
from .operator import Operator
from .random import on_lattice, random_words, to_uniform, uniforms
from .signature import Counters, Edge, Rows, RowsOut, Spec, Sums
from .tiles import tile_sums
from .tilt import Choices, Components, Fit

LENGTH_NODES, NODES_BELOW_PEAK = 48, 32
LONGEST_SHIFT = 0.2  # what a step may add to the tilt, in standard deviations; see bench/noises.py
LEAST_HINGED_TILT = -6  # towards the clamp; a steeper one would underflow
FARTHEST_LATENT = 8


class Base(NamedTuple):
    """Points are standard normal where `free` is 1, and 0 elsewhere."""

    free: Edge
    hinge: Edge  # 1 or -1 where only that sign of a coordinate matters, and else 0
    dimensions: Annotated[Tensor, Spec("B")]  # how many are free


class Shift:
    """Tilts `a`, each mirrored so that what its hinge leaves out is the negative side.

    The density is then that of N(a, 1) over `mass`, but below a hinge that of N(0, 1) times
    `flat` over `mass`.
    """

    def __init__(self, a: Tensor, hinge: Tensor) -> None:
        self.is_hinged, self.sign = hinge[:, None] != 0, torch.where(hinge[:, None] < 0, -1, 1)
        self.a = a = torch.where(self.is_hinged, (self.sign * a).clamp_min(LEAST_HINGED_TILT), a)
        self.flat = (-a * a / 2).exp().where(self.is_hinged, 0)
        self.kept, self.cut = below(a).where(self.is_hinged, 1), below(-a).where(self.is_hinged, 0)
        self.mass, self.tilt = self.kept + self.flat / 2, self.sign * a

    def acts_at(self, position: Tensor) -> Tensor:
        return ~self.is_hinged | (self.sign * position > 0)

    def slope_at(self, position: Tensor) -> Tensor:
        """Of the log-density, before any scaling onto the sphere."""
        return self.tilt * self.acts_at(position)

    def log_normaliser(self) -> Tensor:
        return (self.a * self.a / 2 + self.mass.log()).sum(-1, keepdim=True, dtype=torch.float64)

    def mean(self) -> Tensor:
        """Of a draw, where those that a hinge leaves out count as 0."""
        return self.sign * (self.a * self.kept + self.flat / math.sqrt(2 * math.pi)) / self.mass

    def quantile(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """The draw with these two tails, and its slope in the lower over sqrt(2 pi)."""
        lower, upper = lower * self.mass, upper * self.mass
        is_flat = lower < self.flat / 2
        lower = torch.where(is_flat, lower / self.flat, lower - self.flat / 2 + self.cut)
        is_low = is_flat | (lower < upper)
        z = torch.special.ndtri(lower.where(is_low, upper).clamp_min(1e-30))
        z = z.where(is_low, -z)
        slope = (z * z / 2).exp() * self.mass / self.flat.where(is_flat, 1)
        return self.sign * z.where(is_flat, z + self.a), self.sign * slope

    def draw(self, words: Tensor, free: Tensor) -> Tensor:
        uniform = to_uniform(words, free.dtype)
        return free[:, None] * self.quantile(uniform, 1 - uniform)[0]


def dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(-1, keepdim=True, dtype=torch.float64)


def set_rows(by_tile: Tensor, values: Tensor) -> None:
    by_tile.zero_()[..., :1] = values


def noise_from(counter: Tensor, free: Tensor) -> Tensor:
    return free[:, None] * torch.special.ndtri(uniforms(counter, free.shape[1], free.dtype))


def shrinkage(drawn: Tensor, on_sphere: int) -> Tensor | float:
    return dot(drawn, drawn).clamp_min(1e-30).rsqrt().to(drawn) if on_sphere else 1


def as_point(drawn: Tensor, on_sphere: int) -> Tensor:
    return drawn * shrinkage(drawn, on_sphere)


def pull_of(gradient: Tensor, power: Tensor) -> Tensor:
    return (power[..., None] * gradient.nan_to_num(0, 0, 0)).clamp(-1e15, 1e15)


def likeliest_length(along: Tensor, n: Tensor) -> Tensor:
    """Of a draw whose direction has this product with its tilt."""
    return n.sqrt() * (along / (2 * n.sqrt())).asinh().exp()


def length_spread(peak: Tensor, n: Tensor) -> Tensor:
    width = 0.5 / (n + peak**2).sqrt()
    x = (torch.arange(LENGTH_NODES, device=peak.device) - NODES_BELOW_PEAK) * width
    return width * (n * (x - x.expm1()) - (peak * x.expm1()) ** 2 / 2).exp().sum(-1, keepdim=True)


def lean_of(shift: Shift, position: Tensor, on_sphere: int) -> Tensor:
    """tilt · position. A point that rounding took off the sphere is put back on it."""
    along = dot(shift.slope_at(position), position)
    return along / dot(position, position).clamp_min(1e-30).sqrt() if on_sphere else along


def log_density_of(shift: Shift, lean: Tensor, n: Tensor, on_sphere: int) -> Tensor:
    """On the sphere, the draw's length is integrated out."""
    if not on_sphere:
        return lean - shift.log_normaliser()
    peak, plain = likeliest_length(lean, n), n.sqrt()
    spread = length_spread(peak, n) / length_spread(plain, n)
    return peak * lean / 2 + n * (peak / plain).log() + spread.log() - shift.log_normaliser()


@Operator
def normal_plain(
    position: RowsOut, sums: Sums, base: Base, counter: Counters, on_sphere: int
) -> None:
    """Draws each row with no tilt."""
    position.copy_(as_point(noise_from(counter, base.free), on_sphere))


@Operator
def normal_draw(
    position: RowsOut,
    sums: Sums,
    tilts: Components,
    component: Choices,
    base: Base,
    counter: Counters,
    point: Choices,
    points: int,
    on_sphere: int,
) -> None:
    """As `tilt_draw`."""
    chosen = tilts.take_along_dim(component.clamp(0, tilts.shape[1] - 1)[..., None], dim=1)
    words = on_lattice(random_words(counter, position.shape[-1]), point[..., None], points)
    position.copy_(as_point(Shift(chosen, base.hinge).draw(words, base.free), on_sphere))


@Operator
def normal_log_density(
    tilts: Components,
    position: Rows,
    base: Base,
    log_density: Annotated[Tensor, Spec("B M K T", torch.float64, written=True)],
    sums: Annotated[Tensor, Spec("B M K T 10", torch.float64, written=True, is_workspace=True)],
    on_sphere: int,
) -> None:
    """As `tilt_log_density`."""
    n = base.dimensions.double()[:, None, None]
    for component, tilt in enumerate(tilts.split(1, dim=1)):
        shift = Shift(tilt, base.hinge)
        lean = lean_of(shift, position, on_sphere)
        set_rows(log_density[:, component], log_density_of(shift, lean, n, on_sphere))


@Operator
def normal_update(fit: Fit, sums: Sums, gradient: Rows, base: Base, on_sphere: int) -> None:
    """As `tilt_update`. On the sphere, the slope of the log-density is the tilt times the length.

    A draw that a hinge leaves out says nothing: its tilt stays, and stands in for its gradient in
    `gain`. On the sphere, `gain` and `divergence` are right to about one part in `dimensions`.
    """
    tilt, position, n = fit.tilt, fit.position, base.dimensions.double()[:, None, None]
    old, pull = Shift(tilt.clone(), base.hinge), pull_of(gradient, fit.power)
    lean, acts, square = lean_of(old, position, on_sphere), old.acts_at(position), dot(tilt, tilt)
    length = likeliest_length(lean, n) if on_sphere else torch.ones_like(lean)
    longest = (LONGEST_SHIFT * n.sqrt() + square.sqrt()) * length
    share = (longest / dot(pull, pull).sqrt()).fmin(fit.rate[..., None]).to(tilt)
    aim, chance = (pull / length.to(tilt)).where(acts, old.tilt), old.kept / old.mass
    step = (aim - old.tilt) / (chance + share * (1 - chance))
    new = Shift(old.tilt + share * step, base.hinge)
    along = dot(new.tilt, new.mean())
    after = (n + along).clamp_min(1).sqrt() if on_sphere else 1
    level = along / 2 + n / 2 * (after**2 / n).log() if on_sphere else along

    set_rows(fit.log_density, log_density_of(old, lean, n, on_sphere))
    fit.step_squares.copy_(tile_sums(step.square()))
    set_rows(fit.tilt_squares, square)
    set_rows(fit.gain, length * dot(aim, new.mean()) / after - dot(pull * acts, position))
    set_rows(fit.divergence, level - new.log_normaliser())
    tilt.copy_(new.tilt)
    words = random_words(fit.counter, tilt.shape[-1])
    position.copy_(as_point(new.draw(words, base.free), on_sphere))


@Operator
def normal_turn(chain: Chain, sums: Sums, gradient: Rows, base: Base, on_sphere: int) -> None:
    """As `anneal_turn`. On the sphere, `slope` holds the scaling onto it too."""
    shift, uphill = Shift(chain.tilt, base.hinge), pull_of(gradient, chain.pull)
    position, power = chain.position, chain.power[..., None]
    of_tilt, outward = 1 / power, torch.zeros_like(power)
    if on_sphere:
        lean, n = lean_of(shift, position, on_sphere), base.dimensions.double()[:, None, None]
        of_tilt = likeliest_length(lean, n) / power
        outward = dot(uphill, position) - of_tilt * lean
    across = uphill - of_tilt.to(power) * shift.slope_at(position) - outward.to(power) * position
    judge_and_turn(chain, across, noise_from(chain.counter, base.free))
    z = chain.proposal.clamp(-FARTHEST_LATENT, FARTHEST_LATENT)
    drawn, steepness = (base.free[:, None] * part for part in shift.quantile(below(z), below(-z)))
    shrink = shrinkage(drawn, on_sphere)
    position.copy_(drawn * shrink)
    chain.slope.copy_(steepness * (-z * z / 2).exp() * shrink)
