"""From the search to unbiased estimates: fresh draws from patches around the highest points."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...model.problem import Problem
from ...ops import Backend
from ...ops.box import lots
from ...ops.elite import patch_log_density
from ...ops.qnorm import nan_to_lowest, share_of_peak
from ...questions.qnorm import QNorm
from ...questions.question import Outcome
from ..method import Draws
from .search import ELITE, MOVES, Elite, FirstLook, climb, log_losses, sobol_blocks

GENTLE_Q = 5  # up to here a search costs more than it finds
LEAST_FORWARDS = 64  # and so it does with fewer forwards than this
STEEP_Q = 30  # past this, the climb gets the larger share of the forwards
CLIMB_SHARE, STEEP_CLIMB_SHARE = 0.5, 0.7
CHAINS, FEW_CHAINS, FORWARDS_FOR_CHAINS = 16, 4, 400
FIRST_LOOK_SHARE = 0.3
FIRST_LOOK_WEIGHT = 0.05  # fixed in advance, which keeps the sum of the two estimates unbiased
LEAST_UNIFORM_SHARE = 0.1
NARROWEST_Q = 1e6  # patches narrow no further, or their widths would round to nothing
POOLING_WEIGHT, CLIMB_WEIGHT = 2.5, 4  # of the signs in the headroom


def answer(problem: Problem, questions: Sequence[QNorm], forwards: int) -> Iterator[Outcome]:
    """For questions in rising order, each with "headroom" among its diagnostics.

    They all share the first look, and each starts its search from the elite of the one before.
    """
    powers = tuple(question.temperature for question in questions)
    searched = [is_worth_a_search(q, forwards) for q in powers]
    elite, share = Elite(problem), FIRST_LOOK_SHARE if all(searched) else 1
    first = FirstLook(problem, powers, int(share * forwards), elite if any(searched) else None)
    left = forwards - min(first.draws, int(FIRST_LOOK_SHARE * forwards))
    for question, is_searched in zip(questions, searched, strict=True):
        if is_searched:
            yield Climbed.of(problem, question, first, elite, left).score(problem, first)
        else:
            yield judged(problem, question, first.estimates(question.temperature))


def search(
    problem: Problem,
    question: QNorm,
    passes: int,
    spare: int,
    earlier: "Climbed | Unsearched | None",
) -> "Climbed | Unsearched":
    """A round of a tolerance, which goes on from the elite of the round before."""
    q, forwards = question.temperature, 2 * passes
    if not is_worth_a_search(q, forwards):
        return Unsearched(question, forwards)
    elite = earlier.elite if isinstance(earlier, Climbed) else Elite(problem)
    first = FirstLook(problem, (q,), int(FIRST_LOOK_SHARE * forwards), elite)
    return Climbed.of(problem, question, first, elite, forwards - first.draws)


def is_worth_a_search(q: float, forwards: int) -> bool:
    return q > GENTLE_Q and forwards >= LEAST_FORWARDS


@dataclass(frozen=True)
class Unsearched:
    """No proposal but the perturbation's own distribution."""

    question: QNorm
    forwards: int

    def score(self, problem: Problem) -> Outcome:
        q = self.question.temperature
        look = FirstLook(problem, (q,), self.forwards, None)
        return judged(problem, self.question, look.estimates(q))

    trial = score


@dataclass(frozen=True)
class Climbed:
    """The highest points of a search, and the forwards that are left to weigh them with."""

    question: QNorm
    elite: Elite
    rise: Tensor  # the sign that higher peaks remain
    uniform_share: Tensor
    replicates: int
    forwards: int

    @classmethod
    def of(
        cls, problem: Problem, question: QNorm, first: FirstLook, elite: Elite, forwards: int
    ) -> "Climbed":
        q, chains = question.temperature, CHAINS if forwards >= FORWARDS_FOR_CHAINS else FEW_CHAINS
        share = 1 if not question.is_mean else STEEP_CLIMB_SHARE if q > STEEP_Q else CLIMB_SHARE
        rounds = int(share * forwards) // (chains * MOVES)
        start = elite.log_loss[:, 0].clone()
        # For the worst case any pass may be the result, so none is only a search.
        with problem.searching() if question.is_mean else contextlib.nullcontext():
            climb(problem, elite, q, chains, rounds)
        left = forwards - rounds * chains * MOVES
        # Peaks far above the first look are narrow, so a short search has missed others like them.
        weight = CLIMB_WEIGHT * min(1, q / STEEP_Q) / math.sqrt(forwards)
        rise = (weight * (elite.log_loss[:, 0] - start)).nan_to_num(0, 0, 0)
        uniform_share = first.evenness(q).clamp_min(LEAST_UNIFORM_SHARE)
        return cls(question, elite, rise, uniform_share, first.replicates, left)

    def score(self, problem: Problem, first: FirstLook | None = None) -> Outcome:
        """`first` adds its own estimates, which it may only if it had no say in when to stop."""
        question, q = self.question, self.question.temperature
        if not question.is_mean:
            outcome = question.pool(problem, self.elite.log_loss)
            outcome.diagnostics["headroom"] = self.rise
            return outcome
        estimates = self.weigh(problem)
        if first:
            plain = q * first.estimates(q) + math.log(FIRST_LOOK_WEIGHT)
            estimates = plain.logaddexp(q * estimates + math.log1p(-FIRST_LOOK_WEIGHT)) / q
        outcome = judged(problem, question, estimates)
        outcome.diagnostics["headroom"] += self.rise
        return outcome

    trial = score

    def weigh(self, problem: Problem) -> Tensor:
        """(B, replicates) estimates from patches around the elite."""
        question, replicates, size = self.question, self.replicates, self.elite.cube.shape[2]
        patches = around(self.elite, question.temperature, self.uniform_share)
        sums = question.sums(problem, replicates)
        for block in sobol_blocks(problem, replicates, self.forwards // replicates, 1 + size):
            log_loss = log_losses(problem, cube := patches.draw(block))
            residual = question.residual(log_loss, patches.log_density(problem.backend, cube))
            sums.add(residual.view(len(problem) * replicates, -1))
        return sums.log_value.view(-1, replicates)


def judged(problem: Problem, question: QNorm, estimates: Tensor) -> Outcome:
    """If pooling added much, a few draws hold the weight, and more draws would add more."""
    outcome = question.pool(problem, estimates)
    added = outcome.log_value - estimates.mean(1)
    outcome.diagnostics["headroom"] = (POOLING_WEIGHT * added).nan_to_num(0, 0, 0).clamp_min(0)
    return outcome


def around(elite: Elite, q: float, uniform_share: Tensor) -> "Patches":
    """Three patches on each of the elite, which narrow as q grows, and one over the whole cube."""
    shrink = min(1, (10 / min(q, NARROWEST_Q)) ** 0.3)
    sizes = (0.1 * shrink**2, 0.2 * shrink, 0.35 * shrink**0.5)
    half_widths = elite.cube.new_tensor([size for size in sizes for _ in range(ELITE)] + [1])
    # Flatter than the target, since one of the elite may stand beside a higher point.
    shares = (min(0.3 * q, 100) * elite.log_loss.double()).clamp(-1e300, 1e300).softmax(1)
    shares = shares.repeat(1, len(sizes)) * (1 - uniform_share[:, None]) / len(sizes)
    centres = torch.cat([elite.cube] * len(sizes) + [elite.cube[:, :1]], dim=1)
    shares = torch.cat([shares, uniform_share[:, None]], dim=1)
    return Patches(centres, half_widths[:, None], shares)


class Patches:
    """Boxes around (B, M, P) centres, cut to the cube, with (B, M) shares that sum to 1."""

    def __init__(self, centres: Tensor, half_widths: Tensor, shares: Tensor) -> None:
        self.lower = (centres - half_widths).clamp_min(0)
        self.upper = (centres + half_widths).clamp_max(1)
        self.log_heights = shares.log() - (self.upper - self.lower).log().sum(-1)
        self.edges = shares.cumsum(1)[:, :-1].contiguous()

    def draw(self, uniform: Tensor) -> Tensor:
        """From (B, K, 1 + P) uniforms, of which the first picks the patch."""
        patch = torch.searchsorted(self.edges, uniform[..., 0].contiguous())[..., None]
        fractions = uniform[..., 1:]
        lower, upper = (
            side.gather(1, patch.expand_as(fractions)) for side in (self.lower, self.upper)
        )
        return torch.lerp(lower, upper, fractions)

    def log_density(self, backend: Backend, cube: Tensor) -> Tensor:
        found = cube.new_empty(cube.shape[:2])
        patch_log_density(backend, found, cube, self.lower, self.upper, self.log_heights)
        return found


def pick_by_loss(problem: Problem, question: QNorm, forwards: int) -> Draws:
    """For training: one of many plain draws, chosen in proportion to loss^q.

    Its value and expected gradient are Monte Carlo's on them all, for one backward.
    """
    cube = problem.draw(forwards)
    log_loss = nan_to_lowest(log_losses(problem, cube)).double()
    weights = share_of_peak(log_loss, log_loss.amax(1, keepdim=True), question.temperature)
    lot = lots(problem.backend, problem.streams.take(1)) * weights.sum(1, keepdim=True)
    chosen = torch.searchsorted(weights.cumsum(1), lot)
    inputs = problem.inputs_at(cube.take_along_dim(chosen[..., None], dim=1))
    density = weights.gather(1, chosen) / weights.mean(1, keepdim=True)
    return Draws(inputs, density.log().to(inputs))
