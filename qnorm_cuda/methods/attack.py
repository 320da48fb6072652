"""`Attack`: search the classes, then the inside of the ball, then the examples that came close."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..messages import MOST_STEPS, UsageError, require_count
from ..model.backward import NoGradient
from ..model.goal import Goal
from ..model.problem import Problem
from ..model.record import Worst
from ..questions.question import Outcome
from .method import OVERHEAD, Method
from .plan import HALVING, Plan, Round, class_plan, cost_of, fewness, halving
from .rules.climb import Ascending, Climbing, Hopping, Restarting, Smoothing
from .rules.pursuit import SURVEY_COST, Approach, Pursuit
from .rules.windows import flip_windows
from .search import Candidates, search

LEAST_BUDGET = 5
CLOSE = 0.15  # a call is close if this much more of its climb would have broken it
WIDE_STEPS = 40  # of a first ascent under wide noise
STRETCHES = 1, 1.001, 1.01, 1.1, 1.5  # of a nearest input's offset, until a fresh call confirms it


@dataclass(frozen=True)
class Attack(Method[Any]):
    """Looks for a wrong class, or for each example's `target`.

    `budget` is the most steps that any one example gets, and a step is `repeats` passes.
    """

    budget: int
    target: Tensor | None = None
    repeats: int = 1

    def __post_init__(self) -> None:
        require_count("budget", self.budget, LEAST_BUDGET, MOST_STEPS)
        require_count("repeats", self.repeats, 1)

    def passes(self, questions: int, uses_gradient: bool) -> float:
        return self.budget * self.repeats

    def run(self, problem: Problem, questions: Sequence[Any]) -> list[Outcome]:
        if problem.classes is None:
            raise UsageError(
                "an attack looks for a wrong class, so the model must return class scores and y "
                "must hold classes. For the largest value of another loss, use pgd"
            )
        target, classes = self.target, problem.task.width
        if target is not None and ((target < 0) | (target >= classes)).any():
            raise UsageError(f"target must hold the model's classes, which are 0 to {classes - 1}")
        problem = problem.for_ascent()
        own = None if target is None else target[problem.examples].to(problem.device)
        goal = Goal(problem, own, self.repeats)
        return [self.answer(problem, goal)]

    def answer(self, problem: Problem, goal: Goal) -> Outcome:
        region = problem.region
        goal.region = region.inside_bounds(problem.model.input_dtype)
        with goal.searching():
            hunt(pursuit := Pursuit(goal), self.budget - OVERHEAD)
            flags, point = {"no_gradient": pursuit.lacks_gradient()}, goal.worst.point
        # The walls were rounded, and so will be a sum of squares that checks the result.
        radii = ((point.double() - goal.x) / region.stride(1)).nan_to_num(0, 0, 0)
        size = radii.norm(region.norm, dim=1, keepdim=True) * (1 + 1e-6 / region.norm)
        margins, logits = verdict(problem, goal, moved(problem, point, 1 / size.clamp_min(1)))
        accuracy = (margins <= 0).double().mean(0)
        diagnostics = {"robust": accuracy > 0.5, "margin": margins.mean(0)}
        diagnostics |= {"predicted": logits.argmax(1), "passes": pursuit.passes()}
        diagnostics |= {"accuracy": accuracy} if self.repeats > 1 else {}
        return Outcome(problem.worst.log_loss.clone(), None, flags, diagnostics)


class MinDistance(Attack):
    """Looks for the nearest such input. The perturbation is only the ball that it starts from."""

    def advice(self) -> dict[str, str]:
        return {"not_found": "showed no such class at any distance, so their value is infinite"}

    def answer(self, problem: Problem, goal: Goal) -> Outcome:
        goal.region = problem.region.inside_bounds(goal.x.dtype)
        stretches = STRETCHES[: self.budget // LEAST_BUDGET]
        with goal.searching():
            hunt(approach := Approach(goal), self.budget - OVERHEAD - len(stretches) // 2)
            is_masked = approach.lacks_gradient()
        point, is_found = goal.x, torch.zeros_like(is_masked)
        for stretch in stretches:
            point = point.where(is_found[:, None], moved(problem, approach.nearest, stretch))
            is_found |= (verdict(problem, goal, point)[0] > 0).double().mean(0) >= 0.5
            if (is_found | approach.distance.isinf()).all():
                break
        distance = (point.double() - goal.x).norm(problem.region.norm, dim=1)
        log_distance = distance.where(is_found, math.inf).log()
        flags = {"not_found": ~is_found, "no_gradient": is_masked}
        return Outcome(log_distance, None, flags, {"passes": approach.passes()})


def moved(problem: Problem, point: Tensor, share: Tensor | float) -> Tensor:
    """That share of the way from x to `point`, rounded towards x in the model's own dtype."""
    bounds, dtype = problem.region.outermost(), problem.model.input_dtype
    x = problem.x.clamp(*bounds).double()
    exact = (x + share * (point - x)).clamp(*bounds)
    near = exact.to(dtype)
    near = near.where((near - x).abs() <= (exact - x).abs(), near.nextafter(x.to(dtype)))
    return near.to(point).where(point != problem.x, point)


def verdict(problem: Problem, goal: Goal, point: Tensor) -> tuple[Tensor, Tensor]:
    """Makes `point` the worst input. Fresh calls give its (repeats, B) margins and mean logits."""
    calls = [problem(point[:, None], remember=False) for _ in range(goal.repeats)]
    total = torch.stack([each.log_loss for each in calls]).logsumexp(0)
    vars(problem.worst).update(vars(Worst(problem.backend, point)))  # copies of a problem share it
    problem.worst.add(point[:, None], total - math.log(goal.repeats))
    logits = [each.logits[:, 0] for each in calls]
    return torch.stack([goal.margin_of(each) for each in logits]), torch.stack(logits).mean(0)


def hunt(pursuit: Pursuit, budget: int) -> None:
    """An example whose gradients were of no use goes on with forwards alone."""
    goal, rule = pursuit.goal, Climbing(pursuit, pursuit.classes)
    counter, hints = goal.streams.take(1), torch.zeros_like(goal.x[:, None])
    try:
        if budget > 5 * SURVEY_COST:
            budget -= SURVEY_COST
            pursuit.survey()
        if steps := min(budget // 4, pursuit.opening):
            search(rule, Plan((Round(1, steps),), 1))
            budget -= steps
        first = budget if goal.region.norm == math.inf else max(3, budget // 2)
        found = search(rule, plan := class_plan(first, rule.targets.shape[1], goal.x.shape[1]))
    except NoGradient:
        goal.gradients.give_up()
        spent = 1
    else:
        leaders = found[0].joined(*found[1:]).best(HALVING)
        hints, spent = leaders.proposal[:, :1], cost_of(plan.rounds[:1])
        search_further(pursuit, leaders, budget - plan.cost)
        pursuit.pursued = pursuit.is_masked.clone()
    if pursuit.pursued.any():
        flip_windows(pursuit, counter, hints, 2 * (budget - spent))


def search_further(pursuit: Pursuit, leaders: Candidates, budget: int) -> None:
    """With few coordinates, starts are worth more than steps, however far the first ones fell."""
    region, size = pursuit.goal.region, pursuit.goal.x.shape[1]
    targets = leaders.target.where(leaders.value > -math.inf, leaders.target[:, :1]).long()
    if (passes := budget * fewness(size, 12) + min(budget / 4, 12)) >= 4:
        search(Ascending(pursuit, targets), plan := halving(min(passes, budget), 4, size))
        budget -= plan.cost
    if region.norm == 2 and (passes := 0.8 * budget) >= WIDE_STEPS:
        rule = Smoothing(pursuit, pursuit.classes[:, :HALVING])
        search(rule, plan := halving(passes, WIDE_STEPS, size))
        budget -= plan.cost

    climbed = leaders.value - pursuit.clean.gather(1, targets)
    is_close = ~(leaders.value.abs() > CLOSE * climbed) & (leaders.value > -math.inf)
    pursuit.keep(is_close.any(1))
    if budget < 8 or not pursuit.pursued.any():
        return
    # Fresh starts find the best basin, and hops from its top the narrow ones near it.
    plan = halving(0.5 * budget, int(0.9 * budget**0.5), size)
    search(Restarting(pursuit, targets.where(is_close, targets[:, :1])), plan)
    budget -= plan.cost
    hops = max(1, round(budget**0.5 / 12))
    rounds = (Round(3, budget // (3 * hops)),) * hops
    search(Hopping(pursuit, torch.full_like(targets[:, :1], -1)), Plan(rounds, 3))
