"""How a budget is spent. The plan depends on no example, so batching cannot change a result."""

from dataclasses import dataclass

from ...target.target import CLEAN_PASSES

GENTLE_Q = 3  # up to here the weights vary little, and forwards alone are the best buy
MILD_Q = 30  # up to here the leading classes are the obvious ones, and the weights need the passes
FEW_DIMENSIONS = 8  # up to here plain draws cover the box
FIELD = 9  # candidates fitted side by side
SEMIFINALISTS = 3
CHAINS = 4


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


def scouts_for(budget: int) -> int:
    """Uniform draws that rank the classes and give the candidates their starts."""
    return clip(budget // 12, 2, 24)


def make_plan(budget: int, q: float, rivals: int, size: int) -> Plan:
    passes = budget - CLEAN_PASSES - scouts_for(budget) / 2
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
    stretch = 1 if mild or passes - search >= 250 else max(1, (size / 4096) ** 0.3)
    finalists = clip(1 + left / (40 * stretch), 1, semifinalists)
    extra = min(most, search * stretch) - search
    final_steps = clip((left + extra) / finalists, 1, int(150 * stretch))
    scoring = passes - (search - left) - finalists * final_steps
    # Short chains do worse than the plain draws that their passes would buy.
    anneal = scoring >= (400 if mild else 60) and size > FEW_DIMENSIONS
    return Plan(
        heats,
        field,
        heat_steps,
        semifinalists,
        semifinal_steps,
        finalists,
        final_steps,
        scoring,
        anneal,
    )


def clip(value: float, least: int, most: int) -> int:
    return max(least, min(int(value), most))
