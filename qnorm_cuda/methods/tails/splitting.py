"""The tail with forwards alone. An unscored population climbs level by level, to show the way.

Its particles are standard normal, and the region maps them to its points. Fresh draws are then
scored: around where it ended if there are few parameters, and otherwise through its levels.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from ...model.problem import Problem
from ...ops.box import lots
from ...questions.question import Outcome
from ...questions.tails import Failure, TailQuestion, mean_of
from ..adaptive.plan import clip
from ..gradient_free.score import Patches
from ..method import by_case

FEW_PARAMETERS = 16
PILOT_SHARE, FIRST_LOOK_SHARE = 0.4, 0.2  # of the forwards, and of the pilot's
PARTICLES, MOVES = 24, 2  # half of the particles pass each level, and then all move so often
TARGET_ACCEPTANCE, FIRST_ANGLE, LEAST_ANGLE = 0.35, 0.6, 1e-6
PATCH_SCALES, WHOLE_SHARE = (1, 3, 9), 0.2  # half-widths in steps of the pilot; the cube's share
LEAST_PLAIN_HITS = 8  # where plain draws expect this many, they beat the levels
REPLICATES, MOST_STDERR = 4, 0.5


class Population(NamedTuple):
    latent: Tensor  # (B, N, P)
    score: Tensor  # (B, N)

    def chosen(self, places: Tensor) -> "Population":
        latent = self.latent.take_along_dim(places[..., None], dim=1)
        return Population(latent, self.score.gather(1, places))


class Way(NamedTuple):
    """What the pilot found. The first three are (B, stages)."""

    levels: Tensor
    log_chances: Tensor  # of passing each
    angles: Tensor  # the length of step that suits each
    end: Population


def without_gradients(problem: Problem, question: TailQuestion, forwards: int) -> Outcome:
    with problem.searching():
        way = pilot(problem, question, int(PILOT_SHARE * forwards))
    forwards -= int(PILOT_SHARE * forwards)
    if way.end.latent.shape[2] <= FEW_PARAMETERS:
        return question.answer(*patch_draws(problem, way, forwards))

    def plain(part: Problem, own: Way) -> Outcome:
        scores = torch.cat([part(part.draw(n)).log_loss for n in part.stacks(forwards)], dim=1)
        return question.answer(scores, torch.zeros_like(scores, dtype=torch.float64))

    def split(part: Problem, own: Way) -> Outcome:
        assert isinstance(question, Failure)
        runs = [
            through_levels(part, question, own, forwards // REPLICATES) for _ in range(REPLICATES)
        ]
        outcome = mean_of(torch.stack(runs, dim=1))
        assert outcome.stderr is not None
        outcome.flags["few_draws"] = ~(outcome.stderr <= MOST_STDERR)
        return outcome

    is_rare = way.log_chances[:, -1] < math.log(LEAST_PLAIN_HITS / forwards)
    is_rare &= isinstance(question, Failure)
    return by_case(problem, way, (~is_rare, plain), (is_rare, split))


def pilot(problem: Problem, question: TailQuestion, forwards: int) -> Way:
    """Adaptive splitting. Once it is in the tail it stays at that level, and only spreads out."""
    count = clip(forwards / (4 * MOVES), 2, max(PARTICLES, forwards // 100))
    first = max(count, int(FIRST_LOOK_SHARE * forwards))
    crowd, stages = fresh(problem, count), []
    for more in problem.stacks(first - count):  # only the best are kept, so memory stays small
        both = Population(*map(joined, crowd, fresh(problem, more)))
        crowd = both.chosen(both.score.argsort(dim=1, descending=True, stable=True)[:, :count])
    log_chance = crowd.score.new_full(
        (len(problem), 1), math.log(count / first), dtype=torch.float64
    )
    angle, level = (
        torch.full_like(crowd.score[:, :1], FIRST_ANGLE),
        torch.full_like(crowd.score[:, :1], -math.inf),
    )
    for _ in range(max(1, (forwards - first) // (count * MOVES))):
        middle = crowd.score.sort(dim=1).values[:, (count - 1) // 2, None]
        # On a plateau the median would leave no particle above it.
        middle = middle.where((crowd.score > middle).any(1, keepdim=True), level)
        level = question.next_level(level, middle, log_chance)
        crowd, passed = resample(problem, crowd, level)
        log_chance = log_chance + passed
        for _ in range(MOVES):
            crowd, accepted = move(problem, crowd, level, angle)
            angle = (angle * (2 * (accepted - TARGET_ACCEPTANCE)).exp()).clamp(
                LEAST_ANGLE, math.pi / 2
            )
        stages.append((level, log_chance, angle))
    levels, log_chances, angles = (torch.cat(each, dim=1) for each in zip(*stages, strict=True))
    return Way(levels, log_chances, angles, crowd)


def through_levels(problem: Problem, question: Failure, way: Way, forwards: int) -> Tensor:
    """(B,): the log of an unbiased estimate, by splitting at levels that were fixed beforehand."""
    stages = clip(way.levels.shape[1] / 2, 1, max(1, forwards // (2 * MOVES) - 1))
    count = max(1, forwards // (1 + stages * MOVES))
    # As many of the pilot's levels as there are stages, evenly spaced in log-chance.
    shares = torch.arange(1, stages + 1, device=problem.device) / stages
    places = torch.searchsorted(-way.log_chances, -way.log_chances[:, -1:] * shares)
    places = places.clamp_max(way.levels.shape[1] - 1)
    crowd, log_chance = fresh(problem, count), torch.zeros_like(way.log_chances[:, :1])
    for place in places.split(1, dim=1):
        level, angle = way.levels.gather(1, place), way.angles.gather(1, place)
        crowd, passed = resample(problem, crowd, level)
        log_chance = log_chance + passed
        for _ in range(MOVES):
            crowd, _ = move(problem, crowd, level, angle)
    return (log_chance + question.fails(crowd.score).double().mean(1, keepdim=True).log())[:, 0]


def patch_draws(problem: Problem, way: Way, draws: int) -> tuple[Tensor, Tensor]:
    """Scores and log-weights, from boxes of several sizes around the pilot's last particles."""
    latent, step = way.end.latent.double(), way.angles[:, -1:, None].double()
    whole = torch.full_like(latent[:, :1], math.inf)
    lower = torch.cat([*(latent - scale * step for scale in PATCH_SCALES), -whole], dim=1)
    upper = torch.cat([*(latent + scale * step for scale in PATCH_SCALES), whole], dim=1)
    lower, upper = ndtr(lower.clamp_max(7)), ndtr(upper.clamp_min(-7))
    shares = torch.full_like(lower[..., 0], (1 - WHOLE_SHARE) / (lower.shape[1] - 1))
    shares[:, -1] = WHOLE_SHARE
    patches, found = Patches((lower + upper) / 2, (upper - lower) / 2, shares), []
    for stack in problem.stacks(draws):
        uniform = lots(problem.backend, problem.streams.take(stack), 1 + latent.shape[2])
        cube = patches.draw(uniform.view(len(problem), stack, -1))
        points = problem.region.from_normal(ndtri(cube).to(way.end.latent))
        found.append((problem(points).log_loss, -patches.log_density(problem.backend, cube)))
    scores, log_weights = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
    return scores, log_weights


def joined(*columns: Tensor) -> Tensor:
    return torch.cat(columns, dim=1)


def normals(problem: Problem, count: int) -> Tensor:
    like = problem.region.new_points(0)
    uniform = lots(problem.backend, problem.streams.take(count), like.shape[2])
    return ndtri(uniform.view(len(problem), count, -1).to(like))


def score_of(problem: Problem, latent: Tensor) -> Tensor:
    """NaN is the highest, as it is a failure. None is -inf, which is the level that all pass."""
    scores = problem(problem.region.from_normal(latent)).log_loss
    return scores.nan_to_num(math.inf, math.inf)


def fresh(problem: Problem, count: int) -> Population:
    latent = normals(problem, count)
    return Population(latent, score_of(problem, latent))


def resample(problem: Problem, crowd: Population, level: Tensor) -> tuple[Population, Tensor]:
    """Copies of the particles above the level, and the (B, 1) log of their share."""
    passed, count = crowd.score > level, crowd.score.shape[1]
    totals = passed.cumsum(1).double()
    turns = torch.arange(count, device=level.device) + lots(
        problem.backend, problem.streams.take(1)
    )
    places = torch.searchsorted(totals, turns / count * totals[:, -1:]).clamp_max(count - 1)
    return crowd.chosen(places), (totals[:, -1:] / count).log()


def move(
    problem: Problem, crowd: Population, level: Tensor, angle: Tensor
) -> tuple[Population, Tensor]:
    """A turn towards fresh noise, which keeps the normal. Also the (B, 1) share that was taken."""
    turn = angle[..., None].to(crowd.latent)
    tried = crowd.latent * turn.cos() + normals(problem, crowd.score.shape[1]) * turn.sin()
    score = score_of(problem, tried)
    stays = score > level
    moved = Population(tried.where(stays[..., None], crowd.latent), score.where(stays, crowd.score))
    return moved, stays.to(angle).mean(1, keepdim=True)
