"""`RareEvents`, the default method for a tail: plain draws, the search, and fresh draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..messages import require_count
from ..model.backward import NoGradient
from ..model.problem import Problem
from ..model.record import share
from ..ops.candidates import unseen
from ..questions.qnorm import FEW_DRAWS
from ..questions.question import Block, Outcome
from ..questions.tails import Failure, TailQuestion, mean_of, with_plain_draws
from .method import OVERHEAD, Method, by_case
from .plan import clip, halving, splitting_plan, tilt_plan
from .rules.norm import NormTilting
from .rules.splitting import CubeAscending, Levels, Splitting, patches_around, through_levels
from .rules.starts import Scouts
from .rules.tail import TailTilting
from .score import Frozen, freeze, score, with_acceptance
from .search import Candidates, search

LEAST_BUDGET = 20
PLAIN_SHARE, MOST_PLAIN_DRAWS = 0.075, 3000
TRIAL_SHARE = 0.07  # of the passes, to try the candidates out
TEMPER = 1.5  # mixture weights are the modes' chances to the power of 1 over this
FEW_PARAMETERS = 16  # up to here, patches can cover what a search found
MOST_UNSEEN = 1 / 3  # if so much is missing, the truth is half as large again


@dataclass(frozen=True)
class RareEvents(Method[TailQuestion]):
    """What `Adaptive(budget)` stands for in a question about a tail."""

    budget: int

    has_stderr = True

    def __post_init__(self) -> None:
        require_count("budget", self.budget, LEAST_BUDGET)

    def passes(self, questions: int, uses_gradient: bool) -> float:
        return self.budget

    def advice(self) -> dict[str, str]:
        remedy = f"raise the budget, as in Adaptive(budget={5 * self.budget})"
        return {
            "few_draws": f"rest on a few draws or chains, so they may be far off: {remedy}",
            "unseen": f"have more modes than the search found, so they may read low: {remedy}",
        }

    def run(self, problem: Problem, questions: Sequence[TailQuestion]) -> list[Outcome]:
        (question,) = questions
        scored = question.scored(problem)
        draws = clip(2 * PLAIN_SHARE * self.budget, 8, MOST_PLAIN_DRAWS)
        scouts = Scouts(scored, draws, for_tail=True)
        passes = int(self.budget - OVERHEAD - draws / 2)
        if problem.uses_gradient:
            outcome = by_tilts(scouts, question, passes)
            outcome.flags["no_gradient"] = scored.lacks_gradient()
        else:
            outcome = by_splitting(scored, question, passes)
        if isinstance(question, Failure):
            was_seen = question.fails(scored.worst.log_loss)
            with_plain_draws(outcome, question.fails(scouts.scores).sum(1), draws, was_seen)
            outcome.log_value = outcome.log_value.clamp_max(0)
        if scored is not problem:
            problem.adopt_worst(scored)
        return [outcome]


def by_tilts(scouts: Scouts, question: TailQuestion, passes: int) -> Outcome:
    """Each example's way of scoring is chosen before any scored draw, so it stays unbiased."""
    problem, spare = scouts.problem, int(TRIAL_SHARE * passes) + 1
    size = problem.region.coordinates
    plan = tilt_plan(passes - spare, size, scouts.aims.shape[1])
    rule, left = TailTilting(problem, scouts, question), int(plan.scoring)
    # Where plain draws reach the tail, they are the safest proposal.
    reached = (~(scouts.scores <= rule.level)).sum(1)
    often = share(reached[:, None], scouts.scores.shape[1])
    plain_weight = (10 * often).clamp(0.01, 0.3).maximum(often)
    is_rare = reached < 3
    try:
        with problem.searching():
            found = rule.pooled(*search(rule, plan))
            if isinstance(question, Failure):
                trial = Trial.of(problem, question, found, 2 * spare)
                found, frozen = trial.found, freeze(trial.found, trial.weights, plain_weight)
                # Chains beat only very uneven draws, but patches beat any that seldom fail.
                is_hard = is_rare & trial.went_badly(FEW_DRAWS / 2)
                is_narrow = is_rare & trial.went_badly(FEW_DRAWS) & (trial.hit_rate < 0.1)
                is_narrow &= size <= FEW_PARAMETERS and left >= 2 * LEAST_BUDGET
            else:
                frozen = freeze(found, tempered(found.level), plain_weight)
                frozen = with_far_losses(scouts, frozen, spare)
                is_hard = is_narrow = torch.zeros_like(is_rare)
    except NoGradient:
        problem.gradients.give_up()
        unspent = passes - plan.starts  # the first call of the starts was all that ran
        return with_unseen(by_splitting(problem, question, unspent), torch.zeros_like(reached))
    # With too few passes left to split, even tilts that found nothing give an unbiased answer.
    is_masked = problem.gradients.were_unusable & (left >= LEAST_BUDGET / 2)
    is_narrow, is_tilted = is_narrow & ~is_masked, ~(is_masked | is_narrow)
    outcome = by_case(
        problem,
        (is_tilted, lambda part, rows: score(part, question, frozen.of(rows), left, is_hard[rows])),
        (is_narrow, lambda part, rows: by_splitting(part, question, left, scouts.aims[rows])),
        (is_masked, lambda part, rows: by_splitting(part, question, left)),
    )
    rests_on_search = is_rare & is_tilted & (outcome.log_value > -math.inf)
    return with_unseen(outcome, unseen(found.level, found.finders) * rests_on_search)


def tempered(level: Tensor) -> Tensor:
    """Mixture weights from the modes' log-chances."""
    return (level / TEMPER).softmax(1).nan_to_num(0)


def with_unseen(outcome: Outcome, part: Tensor) -> Outcome:
    outcome.flags["unseen"], outcome.diagnostics["unseen"] = part > MOST_UNSEEN, part.double()
    return with_acceptance(outcome)


@dataclass(frozen=True)
class Trial:
    """Unscored draws that measure each mode's chance, which a forecast can get badly wrong.

    It is one step of population Monte Carlo (Cappé et al., 2008).
    """

    found: Candidates  # those that were tried, with what they proved as their level
    weights: Tensor  # (B, M) for their mixture
    hit_rate: Tensor  # (B,) the share of the draws that failed
    effective: Tensor  # (B,) how many would have carried their weight, if drawn from that mixture
    forecast: Tensor  # (B,) the leader's log-chance, as the search had it
    draws: int

    @classmethod
    def of(cls, problem: Problem, question: Failure, found: Candidates, draws: int) -> "Trial":
        # Any that is within 18 nats gets at least a twentieth of the leader's draws.
        behind = (found.level - found.level[:, :1]) / 3
        frozen = freeze(found, behind.clamp_min(-3).exp() * (behind > -6), plain_weight=0.01)
        scores, parts = frozen.mixture(problem).parts(problem, draws)
        log_density = parts.logsumexp(1)
        log_weights = log_density.neg().masked_fill_(~question.fails(scores), -math.inf)
        measured = (parts[:, :-1] + (log_weights - log_density)[:, None]).logsumexp(2)
        effective = mean_of(log_weights).diagnostics["effective_draws"]
        found, trust = frozen.found.first(-1), (effective / (effective + FEW_DRAWS))[:, None]
        forecast = found.level.where(frozen.weights[:, :-1] > 0, -math.inf)
        found = found._replace(level=measured.where(trust > 0.5, forecast))
        hit_rate = log_weights.isfinite().double().mean(1)
        weights = tempered(forecast).lerp(tempered(measured), trust)
        well_spent = weights.minimum(frozen.weights[:, :-1]).sum(1).clamp_min(0.25)
        effective = effective + (effective - 1).relu() * (1 / well_spent - 1)
        return cls(found, weights, hit_rate, effective, forecast[:, 0], draws)

    def went_badly(self, few: float) -> Tensor:
        """(B,): whether few draws counted, and far fewer than at a flat boundary as far away."""
        nats = -self.forecast.clamp(-300, 0)
        return self.effective < (self.draws / 4 / (1 + (math.pi * nats).sqrt())).clamp_max(few)


def with_far_losses(scouts: Scouts, frozen: Frozen, passes: int) -> Frozen:
    """A steep loss has most of its mean far beyond the quantile, where the tilt for Z_1 lies."""
    problem = scouts.problem
    plan = halving(passes, clip(passes / 10, 1, 3), problem.region.coordinates)
    far = search(NormTilting(problem, scouts, 1), plan)[0].first(1)
    is_beyond = far.proposal.norm(dim=2) > frozen.found.proposal[:, :1].norm(dim=2)
    weight = is_beyond.double() / 3
    return Frozen(frozen.found.joined(far), torch.cat([frozen.weights * (1 - weight), weight], 1))


def by_splitting(
    problem: Problem, question: TailQuestion, passes: int, aims: Tensor | None = None
) -> Outcome:
    """With forwards alone, or from where gradient ascent on the classes in `aims` ends."""
    starts, size = None, problem.region.coordinates
    with problem.searching():
        if aims is not None:
            ascents = halving(passes / 2, clip(passes / 4, 1, 4), size)
            last, *dropped = search(CubeAscending(problem, aims), ascents)
            starts, passes = last.joined(*dropped).best(), passes - ascents.cost
        plan = splitting_plan(2 * passes, has_starts=aims is not None)
        (field,) = search(rule := Splitting(problem, question, plan, starts), plan)
    levels, forwards = rule.levels(), int(2 * plan.scoring)
    if size <= FEW_PARAMETERS:
        return question.weigh(problem, patches_around(field, levels).blocks(problem, forwards))

    def plain(part: Problem, rows: Tensor) -> Outcome:
        scores = (part(part.draw(n)).log_loss[:, None] for n in part.stacks(forwards))
        blocks = (Block(each, torch.zeros_like(each, dtype=torch.float64)) for each in scores)
        return question.weigh(part, blocks)

    def split(part: Problem, rows: Tensor) -> Outcome:
        assert isinstance(question, Failure)
        own, runs = Levels(*(each[rows] for each in levels)), 4
        estimates = [through_levels(part, question, own, forwards // runs) for _ in range(runs)]
        return question.pool(part, torch.cat(estimates, dim=1))

    # Where plain draws expect a handful of failures, they beat the levels.
    is_rare = levels.log_chance[:, -1] < math.log(FEW_DRAWS / forwards)
    is_rare &= isinstance(question, Failure)
    return by_case(problem, (~is_rare, plain), (is_rare, split))
