"""Climbing one rival's margin through a tilt's noise, which smooths the model as it fades."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...model.problem import Problem
from ...model.state import Scratch
from ...ops.random import advance

# These were chosen on close calls of an adversarially trained MNIST network: bench/attack.py.
# Each pair is a factor, and the power of the number of steps that it multiplies.
FIRST_SHARPNESS, LAST_SHARPNESS = (1.6, -0.25), (30, 0.7)
FIRST_RATE, LAST_RATE = (3, -0.5), (2, -1.4)
MOST_RATE, MOST_SHARPNESS = 0.5, 2e4
WARM_SHARPNESS, WARM_RATE = 20, (0.25, -0.5)  # to go on from an earlier climb, in its basin
FADE_START, FADE_END = 0.4, 0.8  # the shares of the steps between which the noise fades
LEAST_FADING_STEPS = 50  # a shorter climb gains from the noise to its end


class Climbers(NamedTuple):
    """K climbs an example. `trend` is the running mean of the gradient of its rival's margin."""

    rival: Tensor
    peak: Tensor  # the largest margin that it has met
    trend: Tensor

    def joined(self, others: "Climbers") -> "Climbers":
        return Climbers(*(torch.cat(pair, dim=1) for pair in zip(self, others, strict=True)))

    def best(self, count: int) -> "Climbers":
        chosen = self.peak.argsort(dim=1, descending=True, stable=True)[:, :count]
        trend = self.trend.take_along_dim(chosen[..., None], dim=1)
        return Climbers(self.rival.gather(1, chosen), self.peak.gather(1, chosen), trend)


def make_schedule(steps: int, is_warm: bool, like: Tensor) -> Tensor:
    """(steps + 1, 3) rows for `attack_step`. The first only draws, since there is no gradient."""

    def sweep(first: float, last: float) -> Tensor:
        return first * (last / first) ** done

    def scaled(factor: float, power: float) -> float:
        return factor * steps**power

    taken = torch.arange(steps + 1, dtype=torch.float64, device="cpu")
    done = ((taken - 1) / max(1, steps - 2)).clamp(0, 1)
    first_rate = min(MOST_RATE, scaled(*(WARM_RATE if is_warm else FIRST_RATE)))
    rate = sweep(first_rate, min(first_rate, scaled(*LAST_RATE)))
    rate = (rate if is_warm else rate.maximum(1 / taken)).where(taken > 0, 0)
    first_sharpness = WARM_SHARPNESS if is_warm else scaled(*FIRST_SHARPNESS)
    sharpness = sweep(first_sharpness, min(MOST_SHARPNESS, scaled(*LAST_SHARPNESS)))
    noise = ((FADE_END - done) / (FADE_END - FADE_START)).clamp(steps < LEAST_FADING_STEPS, 1)
    return torch.stack([rate, sharpness, noise], dim=1).to(like)


@dataclass
class Mover:
    """Turns gradients into trends, and trends into points of a region."""

    problem: Problem
    schedule: Tensor
    counter: Tensor
    position: Tensor
    scratch: Scratch = field(default_factory=Scratch)

    def move(self, trend: Tensor, gradient: Tensor) -> None:
        state = {"schedule": self.schedule, "counter": self.counter, "position": self.position}
        self.problem.region.attack_step(trend=trend, gradient=gradient, **state)
        advance(self.counter)


@dataclass
class Climb:
    """One pass a step for each of the climbers, which it changes in place."""

    mover: Mover
    climbers: Climbers

    def step(self) -> None:
        mover, (rival, peak, trend) = self.mover, self.climbers
        found = mover.problem(mover.position, mover.scratch, gradient=True, rivals=rival)
        torch.fmax(peak, found.objective, out=peak)
        mover.move(trend, found.gradient)
