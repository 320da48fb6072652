"""How a budget is spent. A plan depends on no example, so batching cannot change a result."""

import math
from dataclasses import dataclass, replace

from ...model.probe import CLEAN_PASSES

GENTLE_Q = 3  # up to here the weights vary little, and forwards alone are the best buy
MILD_Q = 30  # up to here the leading classes are the obvious ones, and the weights need the passes
FIELD, SEMIFINALISTS = 9, 3  # candidates that are fitted side by side
FEW_DIMENSIONS = 8  # up to here plain draws cover the region
LARGE_INPUT = 4096  # past this many coordinates the climb is long
LEAST_ANNEALING, LEAST_MILD_ANNEALING = 60, 400  # in passes


@dataclass(frozen=True)
class Plan:
    """Counts of candidates, and of the fitting steps that each gets in each round."""

    heats: int
    field: int
    heat_steps: int
    semifinalists: int
    semifinal_steps: int
    finalists: int
    final_steps: int
    scoring: float  # the passes that are left
    anneal: bool


def clip(value: float, least: int, most: int) -> int:
    return max(least, min(int(value), most))


def pilot_draws(budget: int) -> int:
    """How many plain draws rank the classes and give the candidates their starts."""
    return clip(budget // 12, 2, 24)


def make_plan(budget: int, q: float, rivals: int, size: int) -> Plan:
    return training_plan(budget, q, rivals, size)


def training_plan(budget: int, q: float, rivals: int, size: int) -> Plan:
    passes = budget - CLEAN_PASSES - pilot_draws(budget) / 2
    if q <= GENTLE_Q:
        steps = clip(passes * 0.08, 1, 100)
        return Plan(0, 1, 0, 1, 0, 1, steps, passes - steps, anneal=False)

    # A small budget goes mostly on the search, whose needs then grow slowly.
    mild = q <= MILD_Q
    most = passes * (0.75 if mild else 0.88)
    search = min(most, 8 * passes**0.5)
    field = clip(min(search * (0.2 if mild else 0.4), max(2 * rivals, 4)), 1, FIELD)
    heats = clip(min(search / 45, -(-rivals // FIELD)), 1, 8)
    heat_steps = clip(search * 0.33 / (heats * FIELD), 1, 12)
    left = search - heats * field * heat_steps
    semifinalists = min(SEMIFINALISTS, field)
    semifinal_steps = clip(min(left * 0.45, 6 + left * 0.2) / semifinalists, 0, 30)
    left -= semifinalists * semifinal_steps
    # On large images the climb is long, and only long chains gain more from a pass than it does.
    stretch = 1 if mild or passes - search >= 250 else max(1, (size / LARGE_INPUT) ** 0.3)
    finalists = clip(1 + left / (40 * stretch), 1, semifinalists)
    extra = min(most, search * stretch) - search
    final_steps = clip((left + extra) / finalists, 1, int(150 * stretch))
    scoring = passes - (search - left) - finalists * final_steps
    return Plan(
        heats,
        field,
        heat_steps,
        semifinalists,
        semifinal_steps,
        finalists,
        final_steps,
        scoring,
        is_worth_annealing(scoring, q, size),
    )


def is_worth_annealing(passes: float, q: float, size: int) -> bool:
    """Short chains do worse than the plain draws that their passes would buy."""
    least = LEAST_MILD_ANNEALING if q <= MILD_Q else LEAST_ANNEALING
    return q > GENTLE_Q and passes >= least and size > FEW_DIMENSIONS


def with_more_scoring(plan: Plan, spare: int, q: float, size: int) -> Plan:
    """For an example that stops after a small round, whose plan left little to score with."""
    if plan.scoring >= (passes := min(spare, LEAST_ANNEALING)) or q == math.inf:
        return plan
    return replace(plan, scoring=passes, anneal=is_worth_annealing(passes, q, size))
