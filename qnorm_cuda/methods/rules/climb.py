"""The attack's step rules with gradients. A candidate's value is the largest margin it has met."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...model.problem import Problem
from ...model.state import Scratch
from ...ops.random import advance
from ..plan import Plan, Round
from ..search import Candidates, Rule
from .pursuit import Pursuit

# These were chosen on close calls of an adversarially trained MNIST network: bench/attack.py.
# Each row has a first and a last value, as a factor and the power of the steps that it multiplies.
SHARPNESS = (1.6, -0.25), (30, 0.7)
RATE = (3, -0.5), (2, -1.4)
WARM_SHARPNESS, WARM_RATE = (20, 0), (0.25, -0.5)  # to go on from an earlier climb, in its basin


class ByClass(Rule):
    """The starts take the (B, T) target classes in turn."""

    def __init__(self, pursuit: Pursuit, targets: Tensor) -> None:
        self.pursuit, self.targets = pursuit, targets

    def start(self, numbers: range, plan: Plan) -> Candidates:
        turns = torch.arange(numbers.start, numbers.stop, device=self.targets.device)
        target = self.targets[:, turns % self.targets.shape[1]]
        blank = self.pursuit.margins.region.new_points(len(numbers)).zero_()
        fresh = Candidates.new(blank, target)._replace(value=blank[..., 0] - math.inf)
        return self.improve(fresh, plan.rounds[0])


class Climbing(ByClass):
    """A candidate is the momentum of its margin's gradient, and its points are draws of that tilt.

    The tilt sharpens as it goes. Its early noise smooths the model, which carries the climb past
    the small bumps that stop PGD. At age 0 a climb starts afresh.
    """

    def improve(self, field: Candidates, this: Round) -> Candidates:
        margins = self.pursuit.margins
        peak = field.value.to(margins.x, copy=True)
        momentum = field.proposal.clone() if this.age else torch.zeros_like(field.proposal)
        counter, position = margins.streams.take(peak.shape[1]), torch.empty_like(momentum)
        schedule = make_schedule(this.steps, this.age > 0, momentum)
        Mover(margins, schedule, counter, position).move(momentum, torch.zeros_like(momentum))
        state = counter, position, momentum, field.target.contiguous(), peak
        self.pursuit.run(lambda part, *own: Climb(part, schedule, *own), state, this.steps)
        return field._replace(proposal=momentum, value=peak)


class FirstClimbs(Climbing):
    """Once its starts have shown that an example's gradients are of no use, it leaves that out."""

    def start(self, numbers: range, plan: Plan) -> Candidates:
        found, pursuit = super().start(numbers, plan), self.pursuit
        if numbers.stop == plan.starts:
            self.is_masked = pursuit.pursued & pursuit.margins.gradients.were_unusable
            pursuit.pursued &= ~self.is_masked
        return found


def make_schedule(steps: int, is_warm: bool, like: Tensor) -> Tensor:
    """(steps + 1, 3) rows for `attack_step`. The first only draws, since there is no gradient."""

    def sweep(first: tuple[float, float], last: tuple[float, float], most: float) -> Tensor:
        start, end = (min(most, factor * steps**power) for factor, power in (first, last))
        return start * (end / start) ** done

    taken = torch.arange(steps + 1, dtype=torch.float64, device="cpu")
    done = ((taken - 1) / max(1, steps - 2)).clamp(0, 1)
    rate = sweep(WARM_RATE if is_warm else RATE[0], RATE[1], most=0.5)
    rate = (rate if is_warm else rate.maximum(1 / taken)).where(taken > 0, 0)
    sharpness = sweep(WARM_SHARPNESS if is_warm else SHARPNESS[0], SHARPNESS[1], most=2e4)
    # The noise fades out in the second half, but a short climb gains from it to the end.
    noise = (2 - done / 0.4).clamp(steps < 50, 1)
    return torch.stack([rate, sharpness, noise], dim=1).to(like)


@dataclass
class Mover:
    """Turns gradients into momentum, and momentum into points of a region."""

    problem: Problem
    schedule: Tensor
    counter: Tensor
    position: Tensor

    def move(self, momentum: Tensor, gradient: Tensor) -> None:
        state = {"schedule": self.schedule, "counter": self.counter, "position": self.position}
        self.problem.region.attack_step(momentum=momentum, gradient=gradient, **state)
        advance(self.counter)


@dataclass
class Climb(Mover):
    momentum: Tensor
    target: Tensor
    peak: Tensor
    scratch: Scratch = field(default_factory=Scratch)

    def step(self) -> None:
        found = self.problem(self.position, self.scratch, gradient=True, rivals=self.target)
        torch.fmax(self.peak, found.objective, out=self.peak)
        self.move(self.momentum, found.gradient)


class Ascending(ByClass):
    """A candidate is a point, which takes ever shorter projected steps from a uniform start.

    A climb ends on the ball's walls. This finds what lies inside it, or on a ridge.
    """

    def improve(self, field: Candidates, this: Round) -> Candidates:
        margins = self.pursuit.margins
        peak = field.value.to(margins.x, copy=True)
        position = field.proposal.clone() if this.age else margins.draw(peak.shape[1])
        first, last = stride_at(this.age), stride_at(this.age + this.steps)
        stride = margins.region.stride(first).expand_as(position[:, 0]).contiguous()
        decay = stride.new_full((len(stride), 1), (last / first) ** (1 / this.steps))
        self.pursuit.run(
            Ascent, (position, stride, decay, field.target.contiguous(), peak), this.steps
        )
        return field._replace(proposal=position, value=peak)


def stride_at(age: int) -> float:
    """Of an ascent, in radii."""
    return 0.6 / (1 + age / 4) ** 1.5


@dataclass
class Ascent:
    problem: Problem
    position: Tensor
    stride: Tensor
    decay: Tensor
    target: Tensor
    peak: Tensor
    scratch: Scratch = field(default_factory=Scratch)

    def step(self) -> None:
        found = self.problem(self.position, self.scratch, gradient=True, rivals=self.target)
        torch.fmax(self.peak, found.objective, out=self.peak)
        state = {"position": self.position, "stride": self.stride.mul_(self.decay)}
        self.problem.region.ascent_step(**state, gradient=found.gradient)
