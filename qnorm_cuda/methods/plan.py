"""How a budget is spent. A plan depends on no example, so batching cannot change a result.

Every count is a smooth function of the budget, q and the number of coordinates, rounded.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

HALVING = 3  # one candidate in so many goes on to the next round
SEARCH_SCALE = 7  # fitting gets this many times the root of the passes
WIDE_SHARE = 0.2  # and starts get this share of them besides, where the coordinates are few
FIRST_SHARE = 0.4  # of the search, for its first round
HALF_Q = 4  # at this q, a small budget is split about evenly between searching and scoring
MOST_HELD = 2**17  # coordinates of an example's candidates in memory at once


class Round(NamedTuple):
    """So many candidates take so many steps each, having had `age` steps before."""

    count: int
    steps: int
    age: int = 0
    is_last: bool = False


class Plan(NamedTuple):
    """Attributes:
    width: How many candidates are held at once.
    blended: How many of the best candidates are blended in pairs, at one forward a pair.
    scoring: The passes that the search leaves.
    chains: How many anneal, for an example that is too rough for importance sampling.
    """

    rounds: tuple[Round, ...]
    width: int
    blended: int = 0
    scoring: float = 0
    chains: int = 0
    leader_first: bool = False

    @property
    def starts(self) -> int:
        return self.rounds[0].count

    def groups(self) -> Iterator[range]:
        if self.leader_first:
            yield range(1)
        for first in range(self.leader_first, self.starts, self.width):
            yield range(first, min(first + self.width, self.starts))


def clip(value: float, least: int, most: float) -> int:
    return max(least, int(min(value, most)))


def fewness(size: int, half: float) -> float:
    """From 1 for no coordinates, through a half at `half` of them, to 0."""
    return half / (half + size)


def width_for(size: int) -> int:
    return clip(MOST_HELD / size, HALVING**2, 256)


def halving(passes: float, first_steps: int, finalists: int = 1) -> tuple[Round, ...]:
    """Rounds that cost at most `passes`. The later ones cost alike, but the last twice as much."""
    first = Round(clip(FIRST_SHARE * passes / first_steps, 1, math.inf), first_steps)
    counts = [first.count]
    while (count := round(counts[-1] / DIV)) > finalists:
        counts.append(count)
    rounds, left = [first], passes - first.count * first.steps
    for later, count in enumerate(counts[1:]):
        if steps := int(left / (len(counts) - later - 1 + LAST) / count):
            rounds.append(Round(count, steps, rounds[-1].age + rounds[-1].steps))
            left -= count * steps
    if steps := int(left / finalists):
        rounds.append(Round(finalists, steps, rounds[-1].age + rounds[-1].steps, is_last=True))
    return tuple(rounds)


def cost_of(rounds: tuple[Round, ...]) -> int:
    return sum(each.count * each.steps for each in rounds)


def scouts_for(budget: int, size: int) -> int:
    """How many plain draws rank the classes. On a large input they are all alike."""
    return clip(budget / 12, 2, 4 + 20 * fewness(size, 4000))


def make_plan(passes: float, size: int, aims: int, q: float = math.inf, blends: bool = False) -> Plan:
    """For tilts. A tail counts as an infinite q."""
    # On a large input no tilt comes close, and a long chain gains more from a pass.
    fitting = SEARCH_SCALE * passes**0.5 * fewness(size, 1e4) ** 0.15
    starting = WIDE_SHARE * passes * fewness(size, 400)
    most = 0.88 * passes / (1 + HALF_Q / q)
    searching = max(1, min(most, fitting + starting))
    first_steps = clip(searching / STEPS0 / (2 - fewness(aims**2, 40**2)) + 0.5, 1, 2 + size**0.2)
    rounds = halving(searching, first_steps, clip(searching / FINAL, 1, HALVING))
    blended = clip(passes / 60, 1, min(16, math.isqrt(2 * width_for(size)))) * blends
    scoring = passes - cost_of(rounds) - math.comb(blended, 2) / 2
    return Plan(rounds, width_for(size), blended, scoring, chains_for(scoring, size))


def chains_for(passes: float, size: int) -> int:
    """More coordinates need longer chains. Too short a chain does worse than plain draws."""
    return clip(CHAIN * passes**0.25 * fewness(size, 1e4) ** 0.4, 1, 64) * (passes >= 40)


CHAIN = 1.05
FINAL=120
STEPS0=27
LAST=2
DIV=3


def steepness(q: float) -> float:
    """From 0, where plain draws are the best buy, to 1, where only a search finds the mass."""
    return 1 / (1 + (HALF_Q / q) ** 3)

WALK = 3
CH=32
def walk_plan(forwards: int, q: float) -> Plan:
    """For walks, whose steps are single forwards. With no chains, the first look gets them all."""
    rest = int(0.7 * steepness(q) * forwards * (1 - fewness(forwards**2, 20**2)))
    climbing = rest * (1 if q == math.inf else 0.7 - 0.2 * fewness(q**2, 30**2))
    chains = 2 ** clip(math.log2(1 + climbing / CH), 2, 4)
    restarts, rounds = int(climbing / (2 * chains)), []
    if restarts < 2:
        return Plan((Round(forwards, 0),), forwards)
    for count in [chains >> halved for halved in range(4) if chains >> halved >= 2]:
        taken = restarts if count == 2 else round(restarts / WALK)
        rounds += [Round(count, 2 * chains * taken // count)] * (taken > 0)
        restarts -= taken
    rounds = (Round(forwards - rest, 0), *rounds)
    return Plan(rounds, forwards, 0, (rest - cost_of(rounds)) / 2, chains)


def splitting_plan(forwards: int, has_starts: bool = False) -> Plan:
    """Its population keeps its size, since copies of the better half replace the rest."""
    searching = int(FIRST_SHARE * forwards)
    count = clip(searching / 8, 2, max(24, searching // 100))
    first = Round(count if has_starts else max(count, searching // 5), 0)
    rounds = [Round(count, 2)] * max(1, (searching - first.count) // (2 * count))
    return Plan((first, *rounds), count, scoring=(forwards - first.count - cost_of(rounds)) / 2)


def class_plan(budget: int, classes: int, size: int) -> Plan:
    """For the attack: a short climb for each near class, and then fresh, longer ones for the best."""
    steps = clip(FIRST_SHARE * budget / min(classes, HALVING**2), 3, 8)
    count = min(classes, max(clip(FIRST_SHARE * budget / steps, 1, HALVING**2), budget // 40))
    rounds, left = [Round(count, steps)], budget - count * steps
    if (steps := min(25, left // (2 * min(HALVING, count)))) > 8:
        rounds.append(Round(min(HALVING, count), steps))
    rounds.append(Round(1, min(100, budget - cost_of(rounds))))
    return Plan(tuple(each for each in rounds if each.steps), width_for(size))
