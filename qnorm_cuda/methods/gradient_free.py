"""Z_q with no gradient: look over the whole cube, walk uphill from the best, and weigh patches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..model.problem import Problem
from ..ops.box import lots
from ..ops.qnorm import RunningQNorm, nan_to_lowest, share_of_peak
from ..questions.qnorm import QNorm
from ..questions.question import Outcome
from .method import Draws
from .plan import MOVES, WalkPlan, fewness, steepness, walk_plan
from .proposals import Patches, replicates_for, scores_at, sobol_blocks
from .walks import Elite, Walks

POOLING_WEIGHT, CLIMB_WEIGHT = 2.5, 6.5  # of the signs in the headroom


def answer(problem: Problem, questions: Sequence[QNorm], passes: int) -> Iterator[Outcome]:
    """For questions in rising order. They share the first look, and each other's best points."""
    powers = tuple(question.temperature for question in questions)
    plans = [walk_plan(2 * passes, q) for q in powers]
    look = FirstLook(problem, powers, plans[0].starts, is_kept=plans[-1].walkers > 0)
    for question, plan in zip(questions, plans, strict=True):
        if plan.walkers:
            found = Walked.find(problem, question, plan, look)
            yield found.score(problem, found.scoring, look)
        else:
            yield judged(problem, question, look.estimates(question.temperature))


def walked(problem: Problem, question: QNorm, passes: int, earlier: "Walked | None") -> "Walked":
    """A round of a tolerance. Its first look is too small to be a result, so it only searches."""
    plan = walk_plan(2 * passes, question.temperature)
    draws = min(plan.starts, passes)
    plan = plan._replace(scoring=plan.scoring + (plan.starts - draws) / 2)
    look = FirstLook(problem, (question.temperature,), draws)
    if earlier:
        look.elite.add(earlier.centres, earlier.scores)
    return Walked.find(problem, question, plan, look)


class FirstLook:
    """Replicates of draws over the whole cube. They estimate Z_q, and are the starts."""

    def __init__(
        self, problem: Problem, powers: tuple[float, ...], most: int, is_kept: bool = True
    ) -> None:
        self.powers, self.replicates = [*powers, *(2 * q for q in powers)], replicates_for(most)
        self.elite, rows = Elite(problem), len(problem) * self.replicates
        norms = RunningQNorm(problem.backend, rows, self.powers, problem.device)
        count = most // self.replicates
        for cube in sobol_blocks(problem, self.replicates, count, problem.region.coordinates):
            log_loss = scores_at(problem, cube)
            norms.add(log_loss.view(rows, -1))
            if is_kept:
                self.elite.add(cube, log_loss)
        self._log_norms = norms.log_value(count).view(len(problem), self.replicates, -1)

    def estimates(self, q: float) -> Tensor:
        """(B, replicates) estimates of log Z_q, for one of the powers or its double."""
        return self._log_norms[..., self.powers.index(q)]

    def evenness(self, q: float) -> Tensor:
        """(B,) effective draws over all draws: 1 where the loss is flat."""
        single, double = ((power * self.estimates(power)).logsumexp(1) for power in (q, 2 * q))
        return ((2 * single - double).exp() / self.replicates).nan_to_num(0).clamp_max(1)


@dataclass(frozen=True)
class Walked:
    """The highest points of a search, and the passes that are left to weigh them with."""

    question: QNorm
    centres: Tensor
    scores: Tensor
    rise: Tensor  # the sign that higher peaks remain
    evenness: Tensor
    scoring: float

    @classmethod
    def find(cls, problem: Problem, question: QNorm, plan: WalkPlan, look: FirstLook) -> "Walked":
        q, elite, start = question.temperature, look.elite, look.elite.score[:, 0].clone()
        if plan.walkers:
            # For the worst case any pass may be the result, so none is only a search.
            with problem.searching(question.is_mean):
                problem.repeat(Walks.step, Walks(problem, elite, q, plan), len(plan.rounds))
        # Peaks far above the first look are narrow, so a short search has missed others like them.
        forwards = plan.starts + len(plan.rounds) * MOVES * plan.walkers + 2 * plan.scoring
        weight = CLIMB_WEIGHT * (1 - fewness(q * q, 15**2)) / math.sqrt(forwards)
        rise = (weight * (elite.score[:, 0] - start)).nan_to_num(0, 0, 0)
        return cls(question, elite.cube, elite.score, rise, look.evenness(q), plan.scoring)

    def of(self, examples: Tensor) -> "Walked":
        own = ("centres", "scores", "rise", "evenness")
        return replace(self, **{name: vars(self)[name][examples] for name in own})

    def score(self, problem: Problem, passes: float, look: FirstLook | None = None) -> Outcome:
        """`look` adds its own estimates, which it may only if it had no say in when to stop."""
        question, q = self.question, self.question.temperature
        if not question.is_mean:
            outcome = question.pool(problem, self.scores)
            outcome.diagnostics["headroom"] = self.rise
            return outcome
        blocks = self._patches().blocks(problem, int(2 * passes), look.replicates if look else 0)
        estimates = question.replicates(problem, blocks)
        if look:
            weight = max(0.05, 1 - steepness(q))  # fixed in advance, which keeps the sum unbiased
            plain = q * look.estimates(q) + math.log(weight)
            estimates = plain.logaddexp(q * estimates + math.log1p(-weight)) / q
        outcome = judged(problem, question, estimates)
        outcome.diagnostics["headroom"] += self.rise
        return outcome

    def _patches(self) -> Patches:
        """Three on each of the elite, which narrow as q grows, and one over the whole cube."""
        q, centres, scores = self.question.temperature, self.centres, self.scores
        shrink = min(1, (10 / min(q, 1e6)) ** 0.3)  # any narrower would round to nothing
        sizes = (0.1 * shrink**2, 0.2 * shrink, 0.35 * shrink**0.5)
        half_widths = centres.new_tensor([size for size in sizes for _ in scores[0]] + [1])
        # Flatter than the target, since one of the elite may stand beside a higher point.
        weights = (min(0.3 * q, 100) * scores.double()).clamp(-1e300, 1e300).softmax(1)
        whole = self.evenness.clamp_min(0.1)[:, None]
        weights = torch.cat([weights.repeat(1, len(sizes)) * (1 - whole) / len(sizes), whole], 1)
        centres = torch.cat([centres] * len(sizes) + [centres[:, :1]], dim=1)
        return Patches(centres, half_widths[:, None], weights)


def judged(problem: Problem, question: QNorm, estimates: Tensor) -> Outcome:
    """If pooling added much, a few draws hold the weight, and more draws would add more."""
    outcome = question.pool(problem, estimates)
    added = outcome.log_value - estimates.mean(1)
    outcome.diagnostics["headroom"] = (POOLING_WEIGHT * added).nan_to_num(0, 0, 0).clamp_min(0)
    return outcome


def pick_by_loss(problem: Problem, question: QNorm, forwards: int) -> Draws:
    """For training: one of many plain draws, chosen in proportion to loss^q.

    Its value and expected gradient are Monte Carlo's on them all, for one backward.
    """
    cube = problem.draw(forwards)
    log_loss = nan_to_lowest(scores_at(problem, cube)).double()
    weights = share_of_peak(log_loss, log_loss.amax(1, keepdim=True), question.temperature)
    lot = lots(problem.backend, problem.streams.take(1)) * weights.sum(1, keepdim=True)
    chosen = torch.searchsorted(weights.cumsum(1), lot)
    inputs = problem.inputs_at(cube.take_along_dim(chosen[..., None], dim=1))
    density = weights.gather(1, chosen) / weights.mean(1, keepdim=True)
    return Draws(inputs, density.log().to(inputs))
