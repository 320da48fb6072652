"""How a budget is spent. A plan depends on no example, so batching cannot change a result."""

import math
from dataclasses import dataclass, replace

from ...model.probe import CLEAN_PASSES

GENTLE_Q = 3  # up to here the weights vary little, and forwards alone are the best buy
MILD_Q = 30  # up to here the leading classes are the obvious ones, and the weights need the passes
STEEP_Q = 500  # from here, a few dozen nats are little in log Z_q
FIELD, SEMIFINALISTS = 9, 3  # candidates that are fitted side by side
FEW_DIMENSIONS = 8  # up to here plain draws cover the region
LARGE_INPUT = 4096  # past this many coordinates the climb is long
LEAST_ANNEALING, LEAST_MILD_ANNEALING, LEAST_LARGE_ANNEALING = 60, 400, 40  # in passes
LAST_SCORING = 110  # the least that an example gets once it has met a tolerance
CHAINS, LONG_CHAIN = (
    4,
    300,
)  # on a large input, one chain grows to so many steps before it has company
# On a large input, quick first steps overshoot tenfold, and then swing. Older tilts step gently.
GENTLE_AGES = (30, 15, 10)
CROWD_BUDGET, CROWD, MOST_BLENDED = 500, 16, 2**17  # the last counts the blends' coordinates


@dataclass(frozen=True)
class Plan:
    """Counts of candidates, and of the fitting steps that each gets in each round.

    Attributes:
        ages: How many steps a tilt counts as having had, as the heats, semifinal and final begin.
        blends: How many pairs of semifinalists get one draw each, to earn a share of the mixture.
        scoring: The passes that are left.
        chains: How many anneal. With none, the scoring is by importance sampling.
        is_steep: Whether the input and q are both so large that tilts miss by hundreds of nats.
    """

    heats: int
    field: int
    heat_steps: int
    semifinalists: int
    semifinal_steps: int
    finalists: int
    final_steps: int
    ages: tuple[int, int, int]
    scoring: float
    chains: int
    blends: int = 0
    is_steep: bool = False


def clip(value: float, least: int, most: int) -> int:
    return max(least, min(int(value), most))


def pilot_draws(budget: int, size: int = 0) -> int:
    """How many plain draws rank the classes and give the candidates their starts."""
    return clip(budget // 12, 2, 24 if size <= LARGE_INPUT else 4)  # there, all draws are alike


def make_plan(budget: int, q: float, rivals: int, size: int) -> Plan:
    passes = budget - CLEAN_PASSES - pilot_draws(budget, size) / 2
    if size > LARGE_INPUT and MILD_Q < q < math.inf:
        return large_plan(passes, q, rivals, size)
    plan = tournament(passes, q, rivals, size)
    if rivals > FIELD and budget >= CROWD_BUDGET and GENTLE_Q < q < math.inf:
        return with_blends(plan, q, rivals, size)
    return plan


def training_plan(budget: int, q: float, rivals: int, size: int) -> Plan:
    return tournament(budget - CLEAN_PASSES - pilot_draws(budget) / 2, q, rivals, size)


def tournament(passes: float, q: float, rivals: int, size: int) -> Plan:
    if q <= GENTLE_Q:
        steps = clip(passes * 0.08, 1, 100)
        return Plan(0, 1, 0, 1, 0, 1, steps, (0, 0, 0), passes - steps, 0)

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
        # The final's aim changes to the loss itself, so the steps before it count for less.
        (0, heat_steps, (heat_steps + semifinal_steps) * 2 // 3),
        scoring,
        chains_for(scoring, q, size),
    )


def large_plan(passes: float, q: float, rivals: int, size: int) -> Plan:
    """A short search, since a network's roughness leaves more to a long chain than to any tilt."""
    search = min(passes * 0.88, 4.7 * passes**0.5)
    heat_steps = clip(search / 20, 1 + (search > 15), 4)
    entrants = clip(search * 0.4 / heat_steps, 1, max(rivals, SEMIFINALISTS))
    heats = -(-entrants // FIELD)
    field = entrants // heats
    semifinalists = min(SEMIFINALISTS, field)
    semifinal_steps = clip(search * 0.25 / semifinalists, 0, 30)
    left = search - heats * field * heat_steps - semifinalists * semifinal_steps
    finalists = clip(left / 50, 1, semifinalists)
    final_steps = clip(left / finalists, 1, 150)
    scoring = passes - (search - left) - finalists * final_steps
    stages = heats, field, heat_steps, semifinalists, semifinal_steps, finalists, final_steps
    return Plan(*stages, GENTLE_AGES, scoring, chains_for(scoring, q, size), is_steep=q >= STEEP_Q)


def with_blends(plan: Plan, q: float, rivals: int, size: int) -> Plan:
    """A wider semifinal, whose pairs may join the mixture: near-equal rivals then add up."""
    crowd = min(CROWD, rivals, math.isqrt(2 * MOST_BLENDED // size), int(plan.scoring / 30))
    if crowd <= plan.semifinalists:
        return plan
    steps = max(4, plan.semifinalists * plan.semifinal_steps // crowd)
    blends = math.comb(crowd + 1, 2)
    scoring = plan.scoring + plan.semifinalists * plan.semifinal_steps - crowd * steps - blends / 2
    wider = replace(plan, semifinalists=crowd, semifinal_steps=steps, blends=blends)
    return replace(wider, scoring=scoring, chains=chains_for(scoring, q, size))


def chains_for(passes: float, q: float, size: int) -> int:
    """Short chains do worse than the plain draws that their passes would buy."""
    if q <= GENTLE_Q or size <= FEW_DIMENSIONS:
        return 0
    if q > MILD_Q and size > LARGE_INPUT:
        return clip(passes / LONG_CHAIN, 1, CHAINS) * (passes >= LEAST_LARGE_ANNEALING)
    return CHAINS * (passes >= (LEAST_MILD_ANNEALING if q <= MILD_Q else LEAST_ANNEALING))


def with_more_scoring(plan: Plan, spare: int, q: float, size: int) -> Plan:
    """For an example that stops after a small round, whose plan left little to score with."""
    if plan.scoring >= (passes := min(spare, LAST_SCORING)) or q == math.inf:
        return plan
    return replace(plan, scoring=passes, chains=chains_for(passes, q, size))
