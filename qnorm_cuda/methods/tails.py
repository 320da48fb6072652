"""`RareEvents`, the default method for a tail: plain draws, the search, and fresh draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..messages import require_count
from ..model.backward import NoGradient
from ..model.problem import Problem
from ..questions.qnorm import FEW_DRAWS
from ..questions.question import Block, Outcome
from ..questions.tails import Failure, TailQuestion, mean_of, with_plain_draws
from .method import OVERHEAD, Method, by_case
from .plan import Plan, clip, cost_of, halving, make_plan, splitting_plan, width_for
from .rules.norm import NormTilting
from .rules.splitting import CubeAscending, Levels, Splitting, patches_around, through_levels
from .rules.starts import Scouts
from .rules.tail import TailTilting
from .score import Frozen, fits_badly, freeze, score
from .search import Candidates, search, unseen

LEAST_BUDGET = 20
PLAIN_SHARE, MOST_PLAIN_DRAWS = 0.075, 3000
FEW_PARAMETERS = 16  # up to here, patches can cover what a search with no gradient found
MOST_UNSEEN = 1 / 3  # if so much is missing, the truth is half as large again
LAB = {}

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
            "unseen": f"have more ways to fail than the search found, so they may read low: {remedy}",
        }

    def run(self, problem: Problem, questions: Sequence[TailQuestion]) -> list[Outcome]:
        (question,) = questions
        scored, draws = question.scored(problem), clip(2 * PLAIN_SHARE * self.budget, 8, MOST_PLAIN_DRAWS)
        scouts, passes = Scouts(scored, draws, by_spread=True), int(self.budget - OVERHEAD - draws / 2)
        if problem.uses_gradient:
            outcome = by_tilts(scouts, question, passes)
            outcome.flags["no_gradient"] = scored.lacks_gradient()
        else:
            outcome = by_splitting(scored, question, passes)
        if isinstance(question, Failure):
            was_seen = question.fails(scored.worst.log_loss)
            with_plain_draws(outcome, question.fails(scouts.scores).sum(1), draws, was_seen)
        if scored is not problem:
            problem.adopt_worst(scored)
        return [outcome]


PILOT = 0.07
EVEN = 3
def by_tilts(scouts: Scouts, question: TailQuestion, passes: int) -> Outcome:
    """An example whose gradients were of no use goes on with forwards alone."""
    problem, size, spare = scouts.problem, scouts.problem.region.size, int(PILOT * passes) + 1
    plan, rule = make_plan(passes - spare, size, scouts.aims.shape[1]), TailTilting(problem, scouts, question)
    try:
        with problem.searching():
            last, *dropped = search(rule, plan)
            found = rule.pooled(last, dropped)
            # Where plain draws reach the tail, they are the safest proposal.
            reached = (~(scouts.scores <= rule.level)).double().mean(1, keepdim=True)
            is_rare = reached[:, 0] * scouts.scores.shape[1] < 3
            plain_weight = (10 * reached).clamp(0.01, 0.5 if size < 16 else 0.2)
            if isinstance(question, Failure):
                found, weights, effective = tried(problem, question, found, 2 * spare)
                frozen = freeze(found, weights, plain_weight)
                usual = 2 * spare / (1 + last.level[:, 0].neg().mul(math.pi).sqrt()).clamp_max(30)
                is_rough = ((effective < usual / 4) | (effective < ESS) & fits_badly(last, plan.scoring)) & is_rare
            else:
                frozen = freeze(found, (found.level / 1.5).softmax(1), plain_weight)
                frozen, is_rough = with_far_losses(scouts, frozen, spare), reached[:, 0] < 0
    except NoGradient:
        problem.gradients.give_up()
        return by_splitting(problem, question, int(plan.scoring))
    LAB.update(found=found, last=last, dropped=dropped, plan=plan, effective=effective if isinstance(question, Failure) else 0)
    is_blind = problem.gradients.were_unusable
    LAB['rough']=is_rough
    is_narrow = is_rough & ~is_blind & (size <= FEW_PARAMETERS) & (LAB['hits'] < HITS)
    outcome = by_case(
        problem,
        (~is_blind & ~is_narrow, lambda part, rows: score(part, question, frozen.of(rows), plan, is_rough[rows])),
        (is_narrow, lambda part, rows: by_splitting(part, question, int(plan.scoring), scouts.aims[rows])),
        (is_blind, lambda part, rows: by_splitting(part, question, int(plan.scoring))),
    )
    missed = unseen(found).where(is_rare & ~is_blind & ~is_narrow & (outcome.log_value > -math.inf), 0)
    outcome.flags["unseen"], outcome.diagnostics["unseen"] = missed > MOST_UNSEEN, missed
    return outcome

ESS = 8
HITS=.1
def tried(
    problem: Problem, question: Failure, found: Candidates, draws: int
) -> tuple[Candidates, Tensor, Tensor]:
    """Unscored draws measure each mode's chance, which a forecast can get badly wrong.

    This is a step of population Monte Carlo (Cappé et al., 2008). Returns the candidates with what
    they proved as their level, their mixture weights, and the (B,) effective draws that failed.
    """
    behind = (found.level - found.level[:, :1]) / EVEN
    frozen = freeze(found, behind.clamp_min(-EVEN).exp().where(behind > -2 * EVEN, 0).where(behind == behind, 1), 0.01)
    log_weights, claims = [], []
    for scores, parts in frozen.mixture(problem).parts(problem, draws):
        log_density = parts.logsumexp(1)
        log_weights.append(log_density.neg().where(question.fails(scores), -math.inf))
        claims.append((parts + (log_weights[-1] - log_density)[:, None]).logsumexp(2))
    effective = mean_of(torch.cat(log_weights, dim=1)).diagnostics["effective_draws"]
    LAB['hits']=torch.cat(log_weights,1).isfinite().double().mean(1)
    measured = torch.stack(claims).logsumexp(0)[:, :-1]
    found = frozen.found.first(-1)
    trust = (effective / (effective + FEW_DRAWS))[:, None]
    weights = torch.lerp((found.level / 1.5).softmax(1).nan_to_num(0) * (frozen.weights[:, :-1] > 0), (measured / 1.5).softmax(1).nan_to_num(0), trust)
    return found._replace(level=measured.where(trust > 0.5, found.level)), weights + 1e-300, effective


def with_far_losses(scouts: Scouts, frozen: Frozen, passes: int) -> Frozen:
    """A steep loss has most of its mean far beyond the quantile, where the tilt for Z_1 lies."""
    plan = Plan(halving(passes, clip(passes / 10, 1, 3)), width_for(scouts.problem.region.size))
    far = search(NormTilting(scouts.problem, scouts, 1), plan)[0].first(1)
    is_beyond = far.proposal.norm(dim=2) > frozen.found.proposal[:, :1].norm(dim=2)
    weight = is_beyond.double() / 3
    weights = torch.cat([frozen.weights * (1 - weight), weight], dim=1)
    return Frozen(frozen.found.joined(far), weights)

ASC = 0.55
def by_splitting(
    problem: Problem, question: TailQuestion, passes: int, aims: Tensor | None = None
) -> Outcome:
    """With `aims`, it starts from where gradient ascent on those classes ends."""
    starts = None
    with problem.searching():
        if aims is not None:
            ascents = Plan(halving(ASC * passes, 4), width_for(problem.region.size))
            last, *dropped = search(CubeAscending(problem, aims), ascents)
            starts, passes = last.joined(*dropped).best(), passes - cost_of(ascents.rounds)
        plan = splitting_plan(2 * passes, has_starts=aims is not None)
        rule, forwards = Splitting(problem, question, plan, starts), int(2 * plan.scoring)
        (field,) = search(rule, plan)
    levels = rule.levels()
    if problem.region.size <= FEW_PARAMETERS:
        return question.weigh(problem, patches_around(field, levels).blocks(problem, forwards))

    def plain(part: Problem, rows: Tensor) -> Outcome:
        scores = (part(part.draw(n)).log_loss[:, None] for n in part.stacks(forwards))
        blocks = (Block(each, torch.zeros_like(each, dtype=torch.float64)) for each in scores)
        return question.weigh(part, blocks)

    def split(part: Problem, rows: Tensor) -> Outcome:
        assert isinstance(question, Failure)
        own = Levels(*(each[rows] for each in levels))
        runs = [through_levels(part, question, own, forwards // 4) for _ in range(4)]
        return question.pool(part, torch.cat(runs, dim=1))

    # Where plain draws expect a handful of hits, they beat the levels.
    is_rare = (levels.log_chance[:, -1] < math.log(8 / forwards)) & isinstance(question, Failure)
    return by_case(problem, (~is_rare, plain), (is_rare, split))
