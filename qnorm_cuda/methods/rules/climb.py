"""The attack's step rules with gradients. A candidate's value is the largest margin it has met."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ...model.problem import Problem
from ...model.state import Scratch
from ...ops.attack import scatter_probe, steer_ascent
from ..plan import Plan, Round, fewness
from ..search import Candidates, Rule
from .pursuit import Pursuit, State

# These were chosen on close calls of an adversarially trained MNIST network: bench/attack.py.
# Each row has a first and a last value, as a factor and the power of the steps that it multiplies.
SHARPNESS = (1.6, -0.25), (30, 0.7)
RATE = (3, -0.5), (2, -1.4)
LEAST_RATE = 0.2  # of an ascent's momentum, which averages over noise or a ridge's two sides


class ByClass(Rule):
    """The starts take the (B, T) target classes in turn."""

    def __init__(self, pursuit: Pursuit, targets: Tensor) -> None:
        self.pursuit, self.goal, self.targets = pursuit, pursuit.goal, targets

    def start(self, numbers: range, plan: Plan) -> Candidates:
        turns = torch.arange(numbers.start, numbers.stop, device=self.targets.device)
        target = self.targets[:, turns % self.targets.shape[1]]
        fresh = Candidates.new(self.goal.region.new_points(len(numbers)), target)
        return self.improve(self.prepared(fresh, turns), plan.rounds[0])

    def prepared(self, fresh: Candidates, turns: Tensor) -> Candidates:
        return fresh

    def state(self, field: Candidates, position: Tensor) -> State:
        state = {"position": position.clone(), "momentum": torch.zeros_like(position)}
        peak = field.value.to(position, copy=True)
        return state | {"target": field.target.long().contiguous(), "peak": peak}

    def climbed(self, field: Candidates, steps: int, watch: bool = False) -> State:
        """The state that fresh climbs end in. With `watch`, their gradients may count as masked."""
        state, schedule = self.state(field, field.proposal), make_schedule(steps, self.goal.x)
        state["counter"] = self.goal.streams.take(field.target.shape[1])
        climb: Callable[..., Climb] = partial(Climb, schedule=schedule, watch=watch)
        climb(self.goal, **state).move(torch.zeros_like(state["position"]))  # to the first draws
        self.pursuit.run(climb, state, steps)
        return state


class Climbing(ByClass):
    """A candidate is the momentum of its margin's gradient, and its points are draws of that tilt.

    The tilt sharpens as it goes. Its early noise smooths the model, which carries the climb past
    the small bumps that stop PGD. Each round starts afresh. Once the starts have shown that an
    example's gradients are of no use, it is left out.
    """

    def start(self, numbers: range, plan: Plan) -> Candidates:
        found = super().start(numbers, plan)
        if numbers.stop == plan.starts:
            self.pursuit.set_aside_masked()
        return found

    def improve(self, field: Candidates, this: Round) -> Candidates:
        state = self.climbed(field, this.steps, watch=not this.is_last)
        return field._replace(proposal=state["momentum"], value=state["peak"])


class Ascending(ByClass):
    """A candidate is a point, which takes ever shorter projected steps from a uniform start.

    A climb ends on the ball's walls. This finds what lies inside it, or on a ridge.
    """

    def improve(self, field: Candidates, this: Round) -> Candidates:
        position = field.proposal if this.age else self.goal.draw(field.value.shape[1])
        state = self.state(field, position)
        self.ascend(state, this.steps, stride_at(this.age), stride_at(this.age + this.steps))
        return field._replace(proposal=state["position"], value=state["peak"])

    def ascend(self, state: State, steps: int, first: float, last: float) -> None:
        """The strides are in radii."""
        stride = self.goal.region.stride(first).expand_as(self.goal.x).contiguous()
        pace = max(LEAST_RATE, fewness(steps, 12)), (last / first) ** (1 / max(1, steps))
        ascent = partial(WideAscent if "width" in state else Ascent, pace=stride.new_tensor(pace))
        self.pursuit.run(ascent, state | {"stride": stride}, steps)

    def polished(self, field: Candidates, position: Tensor, steps: int) -> Candidates:
        state = self.state(field._replace(value=field.value - math.inf), position)
        self.ascend(state, steps, 1.5 / (steps + 4) ** 0.5, 0.3 / (steps + 4))
        return field._replace(proposal=state["position"], value=state["peak"])


class Restarting(Ascending):
    """Its starts are where fresh climbs end, since only an ascent tells which basin has the top."""

    def improve(self, field: Candidates, this: Round) -> Candidates:
        if this.age:
            return self.polished(field, field.proposal, this.steps)
        state = self.climbed(field, this.steps // 2)
        return self.polished(field, state["position"], this.steps - this.steps // 2)


class Smoothing(Ascending):
    """Each round starts afresh, with gradients under noise that is wider than the ball.

    In an ℓ2 ball each coordinate moves too little to cross a network's thresholds, so the gradient
    there shows nothing of what a few large moves would do. A candidate's `spread` is its width.
    """

    # The share of the steps under noise, their first and last strides, and the middle width.
    share, first, last, width = 0.75, 0.8, 0.15, 16

    def prepared(self, fresh: Candidates, turns: Tensor) -> Candidates:
        doublings = (turns // self.targets.shape[1] + 1) % 3 - 1
        return fresh._replace(spread=fresh.spread * self.width * 2.0**doublings)

    def origin(self) -> Tensor:
        return self.goal.x

    def improve(self, field: Candidates, this: Round) -> Candidates:
        goal, count = self.goal, field.value.shape[1]
        state = self.state(field, self.origin()[:, None].repeat(1, count, 1))
        width = field.spread.to(goal.x) / goal.x.shape[1] ** (1 / goal.region.norm)
        lower, upper = (side.expand_as(goal.x).contiguous() for side in goal.region.outermost())
        noise = {
            "width": width,
            "lower": lower,
            "upper": upper,
            "counter": goal.streams.take(count),
        }
        self.ascend(state | noise, steps := int(self.share * this.steps), self.first, self.last)
        return self.polished(field, state["position"], this.steps - steps)


class Hopping(Smoothing):
    """The same from the best input so far, to reach the basins beside it (Wales and Doye, 1997)."""

    share, first, last, width = 0.4, 0.2, 0.02, 5

    def origin(self) -> Tensor:
        return self.pursuit.best()


def stride_at(age: int) -> float:
    """Of an ascent, in radii."""
    return 0.6 / (1 + age / 4) ** 1.5


def make_schedule(steps: int, like: Tensor) -> Tensor:
    """(steps + 1, 3) rows for `attack_step`. The first only draws, since there is no gradient."""

    def sweep(first: tuple[float, float], last: tuple[float, float], most: float) -> Tensor:
        start, end = (min(most, factor * steps**power) for factor, power in (first, last))
        return start * (end / start) ** done

    taken = torch.arange(steps + 1, dtype=torch.float64, device="cpu")
    done = ((taken - 1) / max(1, steps - 2)).clamp(0, 1)
    rate = sweep(*RATE, most=0.5).maximum(1 / taken).where(taken > 0, 0)
    # The noise fades out in the second half, but a short climb gains from it to the end.
    noise = (2 - done / 0.4).clamp(steps < 50, 1)
    return torch.stack([rate, sweep(*SHARPNESS, most=2e4), noise], dim=1).to(like)


@dataclass
class Stepper:
    """What every step has: (B, K, D) points and momenta, and (B, K) classes and best margins."""

    problem: Problem
    position: Tensor
    momentum: Tensor
    target: Tensor
    peak: Tensor
    scratch: Scratch = field(default_factory=Scratch)


@dataclass(kw_only=True)
class Climb(Stepper):
    schedule: Tensor
    counter: Tensor
    watch: bool

    def step(self) -> None:
        found = self.problem(
            self.position, self.scratch, gradient=True, rivals=self.target, watch=self.watch
        )
        torch.fmax(self.peak, found.objective, out=self.peak)
        self.move(found.gradient)

    def move(self, gradient: Tensor) -> None:
        state = {"position": self.position, "schedule": self.schedule, "counter": self.counter}
        self.problem.region.attack_step(momentum=self.momentum, gradient=gradient, **state)


@dataclass(kw_only=True)
class Ascent(Stepper):
    """Projected steps along a momentum (Dong et al., 2018), which follows a ridge."""

    stride: Tensor
    pace: Tensor

    def step(self) -> None:
        self.follow(self.position, is_inside=True)

    def follow(self, at: Tensor, is_inside: bool) -> None:
        problem, momentum, stride = self.problem, self.momentum, self.stride
        found = problem(
            at, self.scratch, gradient=True, rivals=self.target, remember=is_inside, watch=False
        )
        steer_ascent(
            problem.backend, momentum, stride, self.peak, found.gradient, found.objective, self.pace
        )
        problem.region.ascent_step(position=self.position, gradient=momentum, stride=stride)


@dataclass(kw_only=True)
class WideAscent(Ascent):
    """Its gradients are taken under uniform noise, which may leave the ball but not the bounds."""

    width: Tensor
    lower: Tensor
    upper: Tensor
    counter: Tensor

    def step(self) -> None:
        probe, noise = self.scratch("probe", self.position), (self.width, self.stride)
        scatter_probe(
            self.problem.backend, probe, self.counter, self.position, *noise, self.lower, self.upper
        )
        self.follow(probe, is_inside=False)
