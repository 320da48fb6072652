"""`Attack`: search the classes, then the inside of the ball, then the examples that came close."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..messages import MOST_STEPS, UsageError, require_count
from ..model.backward import NoGradient
from ..model.problem import Problem
from ..questions.qnorm import QNorm
from ..questions.question import Outcome
from .method import OVERHEAD, Method
from .plan import HALVING, Plan, Round, class_plan, cost_of, fewness, halving
from .rules.climb import Ascending, Climbing, FirstClimbs
from .rules.pursuit import Pursuit
from .rules.windows import flip_windows
from .search import Candidates, search

LEAST_BUDGET = 5
CLOSE = 0.15  # a call is close if this much more of its climb would have broken it


@dataclass(frozen=True)
class Attack(Method[QNorm]):
    """Looks for a wrong class. `budget` is the most passes that any one example gets."""

    budget: int

    def __post_init__(self) -> None:
        require_count("budget", self.budget, LEAST_BUDGET, MOST_STEPS)

    def passes(self, questions: int, uses_gradient: bool) -> float:
        return self.budget

    def run(self, problem: Problem, questions: Sequence[QNorm]) -> list[Outcome]:
        if problem.classes is None:
            raise UsageError(
                "attack looks for a wrong class, so the model must return class scores and y must "
                "hold classes. For the largest value of another loss, use pgd"
            )
        problem = problem.for_ascent()
        margins = problem.by_margin()
        margins.region = problem.region.inside_bounds(problem.model.input_dtype)
        checked = problem.meter.passes
        with margins.searching():
            hunt(pursuit := Pursuit(margins), self.budget - OVERHEAD)
            is_masked = margins.lacks_gradient()
            # The verdict is the model's own, at full precision, on the input that is returned.
            found = problem.adopt_worst(margins)
        margin = margins.task.log_loss(None, found.logits[:, 0], margins.y)
        passes = pursuit.passes + checked + 0.5
        diagnostics = {"robust": margin <= 0, "margin": margin, "passes": passes}
        return [
            Outcome(problem.worst.log_loss.clone(), None, {"no_gradient": is_masked}, diagnostics)
        ]


def hunt(pursuit: Pursuit, budget: int) -> None:
    """An example whose gradients were of no use goes on with forwards alone."""
    margins, size = pursuit.margins, pursuit.margins.region.coordinates
    classes = pursuit.classes
    plan, counter = class_plan(budget, classes.shape[1], size), margins.streams.take(1)
    rule, hints = FirstClimbs(pursuit, classes), torch.zeros_like(margins.x[:, None])
    try:
        found = search(rule, plan)
    except NoGradient:
        margins.gradients.give_up()
        spent = 1
    else:
        leaders = found[0].joined(*found[1:]).best(HALVING)
        hints, spent = leaders.proposal[:, :1], cost_of(plan.rounds[:1])
        search_further(pursuit, leaders, budget - plan.cost)
        pursuit.pursued = rule.is_masked
    if pursuit.pursued.any():
        flip_windows(pursuit, counter, hints, 2 * (budget - spent))


def search_further(pursuit: Pursuit, leaders: Candidates, budget: int) -> None:
    """With few coordinates, starts are worth more than steps, however far the first ones fell."""
    size = pursuit.margins.region.coordinates
    targets = leaders.target.where(leaders.value > -math.inf, leaders.target[:, :1])
    if (passes := budget * fewness(size, 12) + min(budget / 4, 12)) >= 4:
        inside = halving(min(passes, budget), 4, size)
        search(Ascending(pursuit, targets), inside)
        budget -= inside.cost

    clean = pursuit.clean.gather(1, targets)
    is_close = ~(leaders.value < -CLOSE * (leaders.value - clean)) & (leaders.value > -math.inf)
    pursuit.pursued &= is_close.any(1)
    if not pursuit.pursued.any():
        return
    # Fresh starts find narrow basins, and one slow climb finds the top of the broadest.
    rule = Climbing(pursuit, targets.where(is_close, targets[:, :1]))
    if 0.7 * budget >= 150:
        restarts = halving(0.7 * budget, 30, size)
        search(rule, restarts)
        budget -= restarts.cost
    if budget:
        search(rule, Plan((Round(1, budget),), 1))
