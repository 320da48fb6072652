"""The attack's step rules with gradients. A candidate's value is the largest margin it has met."""

import math
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ...model.problem import Problem
from ...model.state import Scratch
from ...ops.box import box_uniform
from ...ops.random import advance
from ..plan import Plan, Round, fewness
from ..search import Candidates, Rule
from .pursuit import Pursuit, State

# These were chosen on close calls of an adversarially trained MNIST network: bench/attack.py.
# Each row has a first and a last value, as a factor and the power of the steps that it multiplies.
SHARPNESS = (1.6, -0.25), (30, 0.7)
RATE = (3, -0.5), (2, -1.4)
SMOOTH_RATE = 0.2  # of a momentum that has to average over wide noise, or over a ridge's two sides
WIDTHS = 12, 6, 24  # of that noise, in units of one coordinate's share of the radius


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
        state = {"position": position, "momentum": torch.zeros_like(position)}
        peak = field.value.to(position, copy=True)
        return state | {"target": field.target.contiguous(), "peak": peak}

    def launched(self, field: Candidates, schedule: Tensor) -> State:
        """The state of fresh climbs, at their first draws."""
        state = self.state(field, torch.empty_like(field.proposal))
        counter = state["counter"] = self.goal.streams.take(field.target.shape[1])
        mover = Mover(self.goal, schedule, counter, state["position"])
        mover.move(state["momentum"], state["momentum"].clone())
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
        state = self.launched(field, schedule := make_schedule(this.steps, self.goal.x))
        climb = partial(Climb, schedule=schedule, watch=not this.is_last)
        self.pursuit.run(climb, state, this.steps)
        return field._replace(proposal=state["momentum"], value=state["peak"])


class Ascending(ByClass):
    """A candidate is a point, which takes ever shorter projected steps from a uniform start.

    A climb ends on the ball's walls. This finds what lies inside it, or on a ridge.
    """

    def prepared(self, fresh: Candidates, turns: Tensor) -> Candidates:
        return fresh._replace(proposal=self.goal.draw(len(turns)))

    def strides(self, this: Round) -> tuple[float, float]:
        """The first and the last, in radii."""
        return stride_at(this.age), stride_at(this.age + this.steps)

    def improve(self, field: Candidates, this: Round) -> Candidates:
        state, (first, last) = self.state(field, field.proposal.clone()), self.strides(this)
        state["stride"] = self.goal.region.stride(first).expand_as(self.goal.x).contiguous()
        decay = self.goal.x.new_full((), (last / first) ** (1 / max(1, this.steps)))
        rate = decay.new_full((), max(SMOOTH_RATE, fewness(this.steps, 12)))
        self.pursuit.run(partial(Ascent, decay=decay, rate=rate), state, this.steps)
        return field._replace(proposal=state["position"], value=state["peak"])


class Restarting(Ascending):
    """Its starts are where fresh climbs end, since only an ascent tells which basin has the top."""

    def improve(self, field: Candidates, this: Round) -> Candidates:
        if this.age:
            return super().improve(field, this)
        steps = int(this.steps * 0.5)
        state = self.launched(field, schedule := make_schedule(steps, self.goal.x))
        self.pursuit.run(partial(Climb, schedule=schedule), state, steps)
        field = field._replace(proposal=state["position"])
        return super().improve(field, this._replace(steps=this.steps - steps))

    def strides(self, this: Round) -> tuple[float, float]:
        return 1.5 / (this.steps + 4) ** 0.5, 0.5 / (this.steps + 4)


class Smoothing(Restarting):
    """Each round starts afresh, with gradients under noise that is wider than the ball.

    In an ℓ2 ball each coordinate moves too little to cross a network's thresholds, so the gradient
    there shows nothing of what a few large moves would do. A candidate's `spread` is its width.
    """

    def prepared(self, fresh: Candidates, turns: Tensor) -> Candidates:
        widths = fresh.spread.new_tensor(WIDTHS)[turns // self.targets.shape[1] % len(WIDTHS)]
        return fresh._replace(spread=fresh.spread * widths)

    def improve(self, field: Candidates, this: Round) -> Candidates:
        steps = math.ceil(this.steps * 0.75)
        schedule = make_schedule(steps, self.goal.x)
        schedule[:, 0].clamp_(SMOOTH_RATE / 2, SMOOTH_RATE)
        state = self.launched(field, schedule)
        state["width"] = field.spread[..., None].to(schedule) / self.goal.x.shape[1] ** 0.5
        decay = schedule.new_full((), 0.2 ** (1 / steps))
        self.pursuit.run(partial(WideClimb, schedule=schedule, decay=decay), state, steps)
        field = field._replace(proposal=state["position"])
        return Ascending.improve(self, field, this._replace(steps=this.steps - steps))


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


@dataclass(kw_only=True)
class Stepper:
    """What every step has. `watch` is whether its gradients count towards a masked one."""

    problem: Problem
    position: Tensor
    momentum: Tensor
    target: Tensor
    peak: Tensor
    watch: bool = False
    scratch: Scratch = field(default_factory=Scratch)

    def slope(self, at: Tensor, is_inside: bool = True) -> Tensor:
        call = partial(self.problem, gradient=True, remember=is_inside, watch=self.watch)
        found = call(at, self.scratch, rivals=self.target)
        if is_inside:
            torch.fmax(self.peak, found.objective, out=self.peak)
        return found.gradient


@dataclass(kw_only=True)
class Climb(Mover, Stepper):
    def step(self) -> None:
        self.move(self.momentum, self.slope(self.position))


@dataclass(kw_only=True)
class WideClimb(Climb):
    width: Tensor  # (B, K, 1) in radii
    decay: Tensor

    def __post_init__(self) -> None:
        radius = self.problem.region.stride(1).expand_as(self.position[:, 0]).contiguous()
        self.reach = -radius, radius

    def step(self) -> None:
        problem, probe = self.problem, self.scratch("probe", self.position)
        box_uniform(problem.backend, probe, *self.reach, self.counter)
        torch.addcmul(self.position, probe, self.width.mul_(self.decay), out=probe)
        probe.clamp_(*(side[:, None] for side in problem.region.outermost()))
        self.move(self.momentum, self.slope(probe, is_inside=False))


@dataclass(kw_only=True)
class Ascent(Stepper):
    """Projected steps along a momentum (Dong et al., 2018), which follows a ridge."""

    rate: Tensor
    stride: Tensor
    decay: Tensor

    def step(self) -> None:
        self.momentum.lerp_(self.slope(self.position), self.rate)
        state = {"position": self.position, "stride": self.stride.mul_(self.decay)}
        self.problem.region.ascent_step(**state, gradient=self.momentum)
