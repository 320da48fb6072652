"""The step rule for a tail with no gradient: subset simulation (Au and Beck, 2001).

A candidate is a standard normal point, which the region maps to its own. Each round drops those
under a rising level, and moves the rest about above it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from ...model.problem import Problem
from ...ops.box import lots, pgd_step
from ...questions.tails import Failure, TailQuestion
from ..plan import MOVES, Plan, Round, clip
from ..proposals import Patches, scores_at
from ..search import Candidates, Rule, best_of
from .climb import stride_at

ACCEPTANCE = 0.35  # the share of the moves that the step's length is steered to


class Levels(NamedTuple):
    """Each is (B, rounds)."""

    level: Tensor
    log_chance: Tensor  # of passing it
    angle: Tensor  # the length of step that suits it


class Splitting(Rule):
    """Once the candidates are in the tail they stay at that level, and only spread out."""

    keeps_dropped = False

    def __init__(
        self, problem: Problem, question: TailQuestion, plan: Plan, starts: Candidates | None
    ) -> None:
        self.problem, self.question, self.starts = problem, question, starts
        ones = problem.x.new_ones(len(problem), 1)
        kept = math.log(plan.width / plan.starts)
        self._passed = [Levels(-math.inf * ones, kept * ones.double(), 0.6 * ones)]

    def start(self, numbers: range, plan: Plan) -> Candidates:
        if self.starts is None:
            return fresh(self.problem, len(numbers))
        places = torch.arange(len(numbers), device=self.problem.device) % self.starts.value.shape[1]
        starts = self.starts.at(places.expand(len(self.problem), -1))
        latent = ndtri(starts.proposal).to(self.problem.region.new_points(0))
        return starts._replace(proposal=latent, value=score_of(self.problem, latent))

    def select(self, field: Candidates, this: Round) -> tuple[Candidates, Candidates]:
        """It raises the level to the median."""
        (last, log_chance, angle), scores = self._passed[-1], field.value
        middle = scores[:, scores.shape[1] // 2, None]
        level = self.question.next_level(last, middle, log_chance)
        level = level.where(scores[:, :1] > level, last)  # a plateau would leave none above it
        passes = scores > level
        log_share = passes.double().mean(1, keepdim=True).log()
        self._passed.append(Levels(level, log_chance + log_share, angle))
        return best_of(field, passes, this.candidates)

    def improve(self, field: Candidates, this: Round) -> Candidates:
        level, log_chance, angle = self._passed[-1]
        for _ in range(this.steps):
            field, accepted = moved(self.problem, field, level, angle)
            angle = (angle * (2 * (accepted - ACCEPTANCE)).exp()).clamp(1e-6, math.pi / 2)
        self._passed[-1] = Levels(level, log_chance, angle)
        return field

    def levels(self) -> Levels:
        return Levels(*(torch.cat(each, dim=1) for each in zip(*self._passed[1:], strict=True)))


class CubeAscending(Rule):
    """A candidate is the highest point of its ascent, in the cube that the region maps from."""

    def __init__(self, problem: Problem, aims: Tensor) -> None:
        self.problem, self.aims = problem, aims

    def start(self, numbers: range, plan: Plan) -> Candidates:
        problem = self.problem
        turns = torch.arange(numbers.start, numbers.stop, device=problem.device)
        cube = lots(problem.backend, problem.streams.take(len(numbers)), problem.region.coordinates)
        target = self.aims[:, turns % self.aims.shape[1]]
        return self.improve(Candidates.new(cube.view(*target.shape, -1), target), plan.rounds[0])

    def improve(self, field: Candidates, this: Round) -> Candidates:
        problem, cube = self.problem, field.proposal.clone()
        wall = torch.full_like(cube[:, 0], 1e-7)
        targets = field.target.long().contiguous() if self.aims.shape[1] > 1 else None
        for age in range(this.age, this.age + this.steps):
            found = problem(problem.region.from_uniform(cube), gradient=True, rivals=targets)
            is_higher = found.objective > field.value
            field = field._replace(
                proposal=cube.where(is_higher[..., None], field.proposal),
                value=field.value.fmax(found.objective),
            )
            stride = torch.full_like(wall, stride_at(age) / 2)
            pgd_step(problem.backend, cube, found.gradient.double(), wall, 1 - wall, stride)
        return field


def patches_around(field: Candidates, levels: Levels) -> Patches:
    """Boxes of one, three and nine steps around the last candidates, and the whole cube."""
    latent, step = field.proposal.double(), levels.angle[:, -1:, None].double()
    whole = torch.full_like(latent[:, :1], math.inf)
    lower = torch.cat([*(latent - 3**size * step for size in range(3)), -whole], dim=1)
    upper = torch.cat([*(latent + 3**size * step for size in range(3)), whole], dim=1)
    lower, upper = ndtr(lower.clamp_max(7)), ndtr(upper.clamp_min(-7))
    weights = torch.full_like(lower[..., 0], 0.8 / (lower.shape[1] - 1))
    weights[:, -1] = 0.2
    return Patches((lower + upper) / 2, (upper - lower) / 2, weights)


def through_levels(problem: Problem, question: Failure, way: Levels, forwards: int) -> Tensor:
    """(B, 1): the log of an unbiased estimate, by splitting at levels that were fixed before."""
    stages = clip(way.level.shape[1] / 2, 1, forwards // (2 * MOVES) - 1)
    count = max(1, forwards // (1 + stages * MOVES))
    # As many of the search's levels as there are stages, evenly spaced in log-chance.
    shares = torch.arange(1, stages + 1, device=problem.device) / stages
    places = torch.searchsorted(-way.log_chance, -way.log_chance[:, -1:] * shares)
    crowd, log_chance = fresh(problem, count), torch.zeros_like(way.log_chance[:, :1])
    for place in places.clamp_max(way.level.shape[1] - 1).split(1, dim=1):
        level, angle = way.level.gather(1, place), way.angle.gather(1, place)
        # Copies of those above the level, by systematic resampling.
        totals = (crowd.value > level).cumsum(1).double()
        lot = lots(problem.backend, problem.streams.take(1))
        quantiles = (torch.arange(count, device=lot.device) + lot) / count
        crowd = crowd.at(
            torch.searchsorted(totals, quantiles * totals[:, -1:]).clamp_max(count - 1)
        )
        log_chance = log_chance + (totals[:, -1:] / count).log()
        for _ in range(MOVES):
            crowd, _ = moved(problem, crowd, level, angle)
    return log_chance + question.fails(crowd.value).double().mean(1, keepdim=True).log()


def normals(problem: Problem, count: int) -> Tensor:
    like = problem.region.new_points(0)
    uniform = lots(problem.backend, problem.streams.take(count), like.shape[2])
    return ndtri(uniform.view(len(problem), count, -1).to(like))


def score_of(problem: Problem, latent: Tensor) -> Tensor:
    """NaN is the highest, as it is a failure. None is -inf, which is the level that all pass."""
    return scores_at(problem, problem.region.from_normal(latent)).nan_to_num(math.inf, math.inf)


def fresh(problem: Problem, count: int) -> Candidates:
    score = score_of(problem, latent := normals(problem, count))
    return Candidates.new(latent, score)._replace(value=score)


def moved(
    problem: Problem, field: Candidates, level: Tensor, angle: Tensor
) -> tuple[Candidates, Tensor]:
    """A turn towards fresh noise, which keeps the normal. Also the (B, 1) share that was taken."""
    latent, turn = field.proposal, angle[..., None].to(field.proposal)
    tried = latent * turn.cos() + normals(problem, latent.shape[1]) * turn.sin()
    stays = (score := score_of(problem, tried)) > level
    latent, score = tried.where(stays[..., None], latent), score.where(stays, field.value)
    return field._replace(proposal=latent, value=score), stays.to(angle).mean(1, keepdim=True)
