"""How a budget is spent. A plan depends on no example, so batching cannot change a result.

Every count is a smooth function of the budget, q and the number of coordinates, rounded. The
benchmarks named in docs/benchmarks.md chose the numbers.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

HALVING = 3  # one candidate in so many goes on to the next round
FIRST_SHARE = 0.4  # of a search, for its first round
HALF_Q = 4  # at this q the search gets half of what it gets at a steep one
MOST_HELD = 2**17  # coordinates of an example's candidates in memory at once
MOVES = 2  # that a walk makes between two choices of where to go on from


class Round(NamedTuple):
    """So many candidates take so many steps each, having had `age` steps before."""

    candidates: int
    steps: int
    age: int = 0
    is_last: bool = False


class Plan(NamedTuple):
    """The rounds of a search, and what it leaves."""

    rounds: tuple[Round, ...]
    width: int  # how many candidates are held at once
    scoring: float = 0  # the passes that are left to score with
    blended: int = 0  # how many of the best candidates are blended in pairs, at a forward a pair
    leader_first: bool = False  # the first start goes alone, since the rest may then not be needed

    @property
    def starts(self) -> int:
        return self.rounds[0].candidates

    @property
    def cost(self) -> int:
        return cost_of(self.rounds)

    def groups(self) -> Iterator[range]:
        if self.leader_first:
            yield range(1)
        for first in range(self.leader_first, self.starts, self.width):
            yield range(first, min(first + self.width, self.starts))


def clip(value: float, least: int, most: float) -> int:
    return max(least, int(min(value, most)))


def fewness(count: float, half: float) -> float:
    """From 1 for a count of 0, through a half at `half`, to 0."""
    return half / (half + count)


def cost_of(rounds: Sequence[Round]) -> int:
    return sum(each.candidates * each.steps for each in rounds)


def width_for(size: int) -> int:
    return clip(MOST_HELD / size, HALVING**2, 256)


def halving(passes: float, first_steps: int, size: int, finalists: int = 1) -> Plan:
    """It costs at most `passes`. Later rounds cost alike, but the last costs twice as much."""
    first = Round(clip(FIRST_SHARE * passes / first_steps, 1, math.inf), first_steps)
    counts = [min(first.candidates, HALVING * width_for(size))]
    while (count := round(counts[-1] / HALVING)) > finalists:
        counts.append(count)
    rounds = [first]
    for later, count in enumerate([*counts[1:], finalists]):
        is_last = later == len(counts) - 1
        share = 1 if is_last else 1 / (len(counts) - later + 1)
        if (steps := int(share * (passes - cost_of(rounds)) / count)) > 0:
            rounds.append(Round(count, steps, rounds[-1].age + rounds[-1].steps, is_last))
    return Plan(tuple(rounds), width_for(size))


def scouts_for(passes: float, size: int) -> int:
    """How many plain draws rank the classes. On a large input they are all alike."""
    return clip(passes / 12, 2, 4 + 20 * fewness(size, 4000))


def tilt_plan(passes: float, size: int, aims: int, q: float | None = None) -> Plan:
    """For Z_q, or with no q for a tail. `aims` is how many classes there are to aim at."""
    # A fit's needs grow slowly. On a large input no tilt comes close, and chains gain more.
    fitting = 7 * passes**0.5 * fewness(size, 1e4) ** 0.15
    # The fewer the coordinates, the more a start is worth.
    starting = 0.2 * passes * fewness(size, 400)
    searching = max(1, min(fitting + starting, 0.88 * passes / (1 + HALF_Q / (q or math.inf))))
    # Many classes share the first round by taking fewer steps each.
    first_steps = searching / 27 / (2 - fewness(aims**2, 40**2))
    finalists = clip(searching / 120, 1, HALVING)
    plan = halving(searching, clip(first_steps + 0.5, 1, 2 + size**0.2), size, finalists)
    most_blended = min(16, plan.starts, math.isqrt(2 * plan.width)) if q else 0
    blended = min(most_blended, int(math.log2(passes) / 2 + passes / 90 - 0.2))
    scoring = passes - plan.cost - math.comb(blended, 2) / 2
    return plan._replace(scoring=scoring, blended=blended)


def chains_for(passes: float, size: int) -> int:
    """More coordinates need longer chains. Too short a chain does worse than weighted draws."""
    return clip(1.65 * passes**0.15 * fewness(size, 1e4) ** 0.4, 1, math.inf) * (passes >= 40)


def steepness(q: float) -> float:
    """From 0, where plain draws are the best buy, to 1, where only a search finds the mass."""
    return 1 / (1 + (HALF_Q / max(q, 1e-3)) ** 3)


class WalkPlan(NamedTuple):
    """For Z_q with no gradient. With no rounds, the first look gets every forward."""

    starts: int
    walkers: int = 0
    rounds: tuple[int, ...] = ()  # how many of the best points each one's walkers start from
    scoring: float = 0


def walk_plan(forwards: int, q: float) -> WalkPlan:
    after_starts = int(0.7 * steepness(q) * forwards * (1 - fewness(forwards**2, 20**2)))
    walking = after_starts * (1 if q == math.inf else 0.7 - 0.2 * fewness(q * q, 30**2))
    count = walkers = 2 ** clip(math.log2(1 + walking / 32), 2, 4)
    if (total := int(walking / (MOVES * walkers))) < 4:
        return WalkPlan(forwards)
    rounds: list[int] = []
    while left := total - len(rounds):
        rounds += [count] * (left if count == 2 else math.ceil(left / HALVING))
        count //= 2
    scoring = (after_starts - total * MOVES * walkers) / 2
    return WalkPlan(forwards - after_starts, walkers, tuple(rounds), scoring)


def splitting_plan(forwards: int, has_starts: bool) -> Plan:
    """For a tail with no gradient. Copies of the better half replace the rest in each round."""
    searching = int(FIRST_SHARE * forwards)
    count = clip(searching / (4 * MOVES), 2, max(24, searching // 100))
    starts = count if has_starts else max(count, searching // 5)
    rounds = [Round(count, MOVES)] * max(1, (searching - starts) // (MOVES * count))
    return Plan((Round(starts, 0), *rounds), count, (forwards - starts - cost_of(rounds)) / 2)


def class_plan(budget: int, classes: int, size: int) -> Plan:
    """For the attack: a short climb for each near class, then fresh, longer ones for the best."""
    steps = clip(FIRST_SHARE * budget / min(classes, HALVING**2), 3, 8)
    count = min(classes, max(clip(FIRST_SHARE * budget / steps, 1, HALVING**2), budget // 40))
    rounds, survivors = [Round(count, steps)], min(HALVING, count)
    if (steps := min(25, (budget - cost_of(rounds)) // (2 * survivors))) > 8:
        rounds.append(Round(survivors, steps))
    if steps := min(100, budget - cost_of(rounds)):
        rounds.append(Round(1, steps, is_last=True))
    return Plan(tuple(rounds), width_for(size), leader_first=True)
