"""The tilt: on each coordinate, scaled to u in [-1, 1], a density proportional to exp(a · u).

The formulas use the depth in [0, 2], the distance from the wall that `a` favours. Densities are
with respect to the uniform distribution. csrc/math/tilt.h explains the numerics.
"""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from .operator import Operator
from .random import on_lattice, random_words, to_uniform, uniforms
from .signature import Counters, CountersOut, Edge, PerRowOut, PerTileOut, Rows, RowsOut, Spec
from .tiles import tile_sums

Components = Annotated[Tensor, Spec("B M D")]
Choices = Annotated[Tensor, Spec("B K", torch.int64)]


class Fit(NamedTuple):
    """Tilts on their way towards loss^power, a draw of each, and the sums of their last step."""

    tilt: RowsOut
    position: RowsOut
    power: PerRowOut
    rate: PerRowOut
    counter: CountersOut
    log_density: PerTileOut  # of the old tilt, at the old draw
    step_squares: PerTileOut
    tilt_squares: PerTileOut
    gain: PerTileOut  # power times what a linear log-loss gains from there to the new tilt's mean
    divergence: PerTileOut  # Kullback and Leibler's, of the new tilt from the base distribution


class Tilt:
    """Tilts `a` on the intervals between `lower` and `upper`, which broadcast against them."""

    def __init__(self, a: Tensor, lower: Tensor, upper: Tensor) -> None:
        self.a, self.lower, self.upper, self.half = a, lower, upper, (upper - lower) / 2
        self.sign, self.rate = torch.where(a < 0, -1, 1), a.abs().clamp_min(1e-12)
        self.far, self.mass = (-2 * self.rate).exp(), -(-2 * self.rate).expm1()

    def depth_of(self, position: Tensor) -> Tensor:
        distance = torch.where(self.a < 0, position - self.lower, self.upper - position)
        return torch.where(self.half > 0, distance / self.half, 0)

    def log_density(self, depth: Tensor) -> Tensor:
        return (2 * self.rate / self.mass).log() - self.rate * depth

    def quantile(self, below: Tensor, above: Tensor) -> tuple[Tensor, Tensor]:
        """The position with these two tails, and the slope of its depth in the probability."""
        decay = (above + below * self.far).clamp_min(1e-30)
        depth = -torch.where(decay < 0.5, decay.log(), (-below * self.mass).log1p()) / self.rate
        position = torch.where(self.a < 0, self.lower, self.upper) - self.sign * depth * self.half
        return position.clamp(self.lower, self.upper), self.mass / (self.rate * decay)

    def mean_depth(self) -> Tensor:
        rate = self.rate
        series = 1 - rate / 3 + rate**3 / 45 - 2 * rate**5 / 945
        return torch.where(rate < 0.2, series, 1 / rate - 2 * self.far / self.mass)

    def stein_weight(self, depth: Tensor) -> Tensor:
        rate = self.rate
        kernel = depth - 2 * ((rate * (depth - 2)).exp() - self.far) / self.mass
        closed = kernel / (1 / rate - 4 * rate * self.far / self.mass**2)
        return torch.where(rate < 0.2, 1.5 * depth * (2 - depth), closed).clamp_min(0)

    def scaled(self, gradient: Tensor, power: Tensor) -> Tensor:
        return (power * gradient.nan_to_num(0, 0, 0) * self.half).clamp(-1e15, 1e15)


@Operator
def tilt_draw(
    position: RowsOut,
    tilts: Components,
    component: Choices,
    lower: Edge,
    upper: Edge,
    counter: Counters,
    point: Choices,
    points: int,
) -> None:
    """Draws each row from the tilt that `component` names.

    Rows that share a counter are numbered by `point` on one random lattice of `points`.
    """
    chosen = tilts.take_along_dim(component.clamp(0, tilts.shape[1] - 1)[..., None], dim=1)
    words = on_lattice(random_words(counter, position.shape[-1]), point[..., None], points)
    uniform = to_uniform(words, position.dtype)
    position.copy_(Tilt(chosen, lower[:, None], upper[:, None]).quantile(uniform, 1 - uniform)[0])


@Operator
def tilt_log_density(
    tilts: Components,
    position: Rows,
    lower: Edge,
    upper: Edge,
    log_density: Annotated[Tensor, Spec("B M K T", torch.float64, written=True)],
) -> None:
    """Each tilt's log-density at each draw, to be summed over the tiles."""
    for component, a in enumerate(tilts.split(1, dim=1)):
        tilt = Tilt(a, lower[:, None], upper[:, None])
        log_density[:, component] = tile_sums(tilt.log_density(tilt.depth_of(position)))


@Operator
def tilt_update(fit: Fit, gradient: Rows, lower: Edge, upper: Edge) -> None:
    """Moves each tilt by the gradient at its draw, and draws again. A long step is cut short."""
    size, rate = gradient.shape[-1], fit.rate[..., None]
    old = Tilt(fit.tilt.clone(), lower[:, None], upper[:, None])
    depth = old.depth_of(fit.position)
    pull, weight = old.scaled(gradient, fit.power[..., None]), old.stein_weight(depth)
    step = (pull - old.a) * weight / (1 + rate * (weight - 1))
    fit.log_density.copy_(tile_sums(old.log_density(depth)))
    step_rms = (fit.step_squares.copy_(tile_sums(step.square())).sum(-1, True) / size).sqrt()
    tilt_rms = (fit.tilt_squares.copy_(tile_sums(old.a.square())).sum(-1, True) / size).sqrt()

    fit.tilt.add_(((1 + tilt_rms).clamp_min(2.5) / step_rms).to(rate).minimum(rate) * step)
    new, uniform = Tilt(fit.tilt, old.lower, old.upper), uniforms(fit.counter, size, rate.dtype)
    fit.position.copy_(new.quantile(uniform, 1 - uniform)[0])
    fit.gain.copy_(tile_sums(pull * (new.sign * (1 - new.mean_depth()) - old.sign * (1 - depth))))
    fit.divergence.copy_(tile_sums(new.log_density(new.mean_depth())))
