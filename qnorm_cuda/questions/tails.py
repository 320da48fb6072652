"""Questions about the worst few perturbations: how likely a failure is, and how bad they are."""

import abc
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar

import torch
from torch import Tensor

from ..messages import UsageError
from ..model.problem import Problem, Scores
from ..model.record import share
from ..ops.qnorm import RunningQNorm, nan_to_lowest
from .qnorm import FEW_DRAWS, relative_error
from .question import Block, Outcome, Question, Tally

MOST_STDERR = 1 / 3  # past this a chance is often half as large again as its estimate
MOST_KEPT = 10**7  # plain draws that `Cvar` may hold for a batch


class TailQuestion(Question):
    """It concerns the draws whose score lies above some level."""

    def scored(self, problem: Problem) -> Problem:
        """The problem whose log-loss is the score."""
        return problem

    @abc.abstractmethod
    def level(self, scores: Tensor) -> Tensor:
        """(B, 1): where the tail begins, as far as (B, K) plain draws can tell."""

    @abc.abstractmethod
    def next_level(self, last: Tensor, offered: Tensor, log_chance: Tensor) -> Tensor:
        """For a population that climbs, and has this chance of passing its `last` level."""

    @abc.abstractmethod
    def shortfall(self, power: Tensor, mean: Tensor, divergence: Tensor) -> Tensor:
        """How many nats more a tilt towards exp(power × score) must lean to reach the tail.

        `mean` is the score's under that tilt, and `divergence` the tilt's from the perturbation.
        """

    @abc.abstractmethod
    def weigh(self, problem: Problem, blocks: Iterable[Block]) -> Outcome:
        """From draws of a proposal, each weighted by the perturbation's density over that."""


@dataclass(frozen=True)
class Failure(TailQuestion):
    """The chance of a wrong class, or of a loss above `threshold`."""

    threshold: float | None = None

    is_loss = False
    temperature: ClassVar[float] = 1  # its estimates are unbiased as they are

    @property
    def boundary(self) -> float:
        return 0.0 if self.threshold is None else math.log(self.threshold)

    def scored(self, problem: Problem) -> Problem:
        if self.threshold is not None:
            return problem
        if problem.classes is None:
            raise UsageError(
                "a failure is a wrong class, so the model must return class scores and y must hold "
                "classes. For another task, give the loss that counts as a failure as threshold="
            )
        return problem.by_margin()

    def fails(self, scores: Tensor) -> Tensor:
        """A NaN is a failure."""
        return ~(scores <= self.boundary)

    def level(self, scores: Tensor) -> Tensor:
        return torch.full_like(scores[:, :1], self.boundary)

    def next_level(self, last: Tensor, offered: Tensor, log_chance: Tensor) -> Tensor:
        return offered.clamp_max(self.boundary)

    def shortfall(self, power: Tensor, mean: Tensor, divergence: Tensor) -> Tensor:
        return power * (self.boundary - mean)

    def weigh(self, problem: Problem, blocks: Iterable[Block]) -> Outcome:
        sums, draws = RunningQNorm(problem.backend, len(problem), [1, 2], problem.device), 0
        for score, log_density in blocks:
            sums.add(log_density.neg().masked_fill_(score <= self.boundary, -math.inf).flatten(1))
            draws += score[0].numel()
        mean, root_mean_square = sums.log_value(draws).unbind(1)
        return doubted(from_moments(mean, 2 * root_mean_square, draws))

    def pool(self, problem: Problem, replicates: Tensor) -> Outcome:
        """From the (B, n) logs of a few independent, unbiased estimates."""
        return doubted(mean_of(replicates))

    def tally(self, problem: Problem, questions: Sequence[Question], draws: int) -> Tally:
        return FailureCount(problem, self)


@dataclass(frozen=True)
class Cvar(TailQuestion):
    """The mean loss over the worst share `alpha` of the perturbations."""

    alpha: float

    @property
    def depth(self) -> float:
        """The mean of that share of a standard normal."""
        normal = NormalDist()
        return normal.pdf(normal.inv_cdf(self.alpha)) / self.alpha

    def level(self, scores: Tensor) -> Tensor:
        finite = scores.double().where(scores.isfinite(), math.nan)
        mean = finite.nanmean(1, keepdim=True)
        return mean + self.depth * (finite - mean).square().nanmean(1, keepdim=True).sqrt()

    def next_level(self, last: Tensor, offered: Tensor, log_chance: Tensor) -> Tensor:
        return offered.where(log_chance > math.log(self.alpha / 2), last)

    def shortfall(self, power: Tensor, mean: Tensor, divergence: Tensor) -> Tensor:
        return self.depth**2 / 2 - divergence

    def weigh(self, problem: Problem, blocks: Iterable[Block]) -> Outcome:
        scores, log_density = (torch.cat(each, dim=2) for each in zip(*blocks, strict=True))
        return self.answer(scores.flatten(1), -log_density.flatten(1))

    def answer(self, scores: Tensor, log_weights: Tensor, draws: int | None = None) -> Outcome:
        """The quantile plus the mean excess over it, which an error in the quantile hardly moves.

        With `draws`, the scores are only the largest of so many.
        """
        draws = draws or scores.shape[1]
        scores, order = nan_to_lowest(scores).double().sort(dim=1, descending=True, stable=True)
        log_weights = log_weights.gather(1, order) - math.log(self.alpha)
        inside = (log_weights.exp().cumsum(1) < draws * (1 - 1e-12)).sum(1, keepdim=True)
        quantile = scores.gather(1, inside.clamp_max(scores.shape[1] - 1))
        excess = (scores + (-(quantile - scores).expm1()).log()).where(scores > quantile, -math.inf)
        above = mean_of(excess + log_weights, draws)
        log_value = above.log_value.logaddexp(quantile[:, 0])
        assert above.stderr is not None
        stderr = (above.stderr * (above.log_value - log_value).exp()).nan_to_num(0, math.inf)
        in_tail = mean_of(log_weights.where(scores >= quantile, -math.inf), draws)
        # The draws may all lie above the quantile, or none of them near it.
        is_off = in_tail.log_value < -math.log(2)
        flags = {"few_draws": in_tail.flags["few_draws"] | is_off}
        return Outcome(
            log_value, stderr, flags, in_tail.diagnostics | {"quantile": quantile[:, 0].exp()}
        )

    def tally(self, problem: Problem, questions: Sequence[Question], draws: int) -> Tally:
        return LargestLosses(problem, self, draws)


def mean_of(log_terms: Tensor, draws: int | None = None) -> Outcome:
    """Of (B, K) independent terms, and as many zeros as make up `draws`."""
    draws = draws or log_terms.shape[1]
    first, second = ((power * log_terms).logsumexp(1) - math.log(draws) for power in (1, 2))
    return from_moments(first, second, draws)


def from_moments(log_mean: Tensor, log_mean_square: Tensor, draws: int) -> Outcome:
    effective = draws * (2 * log_mean - log_mean_square).exp().nan_to_num(0)
    flags, diagnostics = {"few_draws": effective < FEW_DRAWS}, {"effective_draws": effective}
    return Outcome(log_mean, relative_error(effective, draws), flags, diagnostics)


def doubted(outcome: Outcome) -> Outcome:
    assert outcome.stderr is not None
    outcome.flags["few_draws"] = ~(outcome.stderr <= MOST_STDERR)
    return outcome


class FailureCount:
    def __init__(self, problem: Problem, question: Failure) -> None:
        question.scored(problem)  # which refuses a model that has no classes
        self.question = question
        self.count = problem.x.new_zeros(len(problem), dtype=torch.int64)

    def add(self, scores: Scores) -> None:
        if self.question.threshold is None:
            self.count += (1 - scores.is_right).sum(1)
        else:
            self.count += self.question.fails(scores.log_loss).sum(1)

    def outcomes(self, draws: int) -> list[Outcome]:
        count = self.count.double()
        outcome = Outcome(share(count, draws).log(), relative_error(count, draws))
        outcome.flags["few_draws"] = count < FEW_DRAWS
        return [with_plain_draws(outcome, self.count, draws, self.count > 0)]


def with_plain_draws(outcome: Outcome, failures: Tensor, draws: int, was_seen: Tensor) -> Outcome:
    """Adds what `upper_bound` needs, and tells no failure at all apart from too few."""
    outcome.flags["few_draws"] &= was_seen
    outcome.flags["no_failure"] = ~was_seen
    outcome.diagnostics["plain_failures"] = failures
    outcome.diagnostics["plain_draws"] = torch.full_like(failures, draws)
    return outcome


class LargestLosses:
    """Keeps the worst share of the draws, and one more."""

    def __init__(self, problem: Problem, question: Cvar, draws: int) -> None:
        kept = min(draws, math.ceil(question.alpha * draws) + 1)
        if kept * len(problem) > MOST_KEPT:
            raise UsageError(
                f"cvar by plain draws holds the worst {kept:,} of them for each of {len(problem)} "
                "examples, which is too many: use fewer draws, a smaller batch_size, or the "
                "default method, which needs far fewer"
            )
        self.question, self.largest = question, problem.x.new_full((len(problem), kept), -math.inf)

    def add(self, scores: Scores) -> None:
        both = torch.cat([self.largest, nan_to_lowest(scores.log_loss)], dim=1)
        self.largest.copy_(both.topk(self.largest.shape[1], sorted=False).values)

    def outcomes(self, draws: int) -> list[Outcome]:
        weights = torch.zeros_like(self.largest, dtype=torch.float64)
        return [self.question.answer(self.largest, weights, draws)]
