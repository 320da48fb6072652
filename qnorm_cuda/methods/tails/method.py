"""`RareEvents`: plain draws, then a frozen proposal that reaches the tail, then fresh draws."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...messages import require_count
from ...model.backward import NoGradient
from ...model.problem import Problem, Scores
from ...questions.question import Outcome
from ...questions.tails import Failure, TailQuestion, mean_of, with_plain_draws
from ..adaptive.plan import clip
from ..method import Method, by_case
from .anneal import anneal
from .lean import Proposal, propose
from .splitting import without_gradients

LEAST_BUDGET = 20
OVERHEAD = 2  # passes: the check of the model, and the last look at the worst input
PLAIN_SHARE, MOST_PLAIN_DRAWS = 0.075, 3000
FIT_SCALE, MOST_FIT_SHARE = 8, 0.35  # the fit gets FIT_SCALE × √passes, up to that share of them
MOST_ROUGHNESS = 2.0  # nats. Past it a few draws would carry all the weight, so chains do better
LEAST_ANNEALING = 400  # passes
MOST_STDERR = 0.5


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
        return {"few_draws": f"rest on a few draws or chains, so they may be far off: {remedy}"}

    def run(self, problem: Problem, questions: Sequence[TailQuestion]) -> list[Outcome]:
        (question,) = questions
        scored = question.scored(problem)
        draws = clip(2 * PLAIN_SHARE * self.budget, 8, MOST_PLAIN_DRAWS)
        plain = plain_draws(scored, draws)
        passes = int(self.budget - OVERHEAD - draws / 2)
        if problem.uses_gradient:
            outcome = by_gradients(scored, question, plain, passes)
            outcome.flags["no_gradient"] = scored.lacks_gradient()
        else:
            outcome = without_gradients(scored, question, 2 * passes)
        if isinstance(question, Failure):
            was_seen = question.fails(scored.worst.log_loss)
            with_plain_draws(outcome, question.fails(plain.log_loss).sum(1), draws, was_seen)
        if scored is not problem:
            problem.adopt_worst(scored)
        return [outcome]


def plain_draws(problem: Problem, draws: int) -> Scores:
    stacks = problem.streams.take(draws).split(problem.stacks(draws), dim=1)
    found = [problem(problem.region.draw(stack.contiguous())) for stack in stacks]
    return Scores(*(torch.cat(parts, dim=1) for parts in zip(*found, strict=True)))


def by_gradients(problem: Problem, question: TailQuestion, plain: Scores, passes: int) -> Outcome:
    """Each example's way of scoring is chosen before any scored draw, so it stays unbiased."""
    fitting = int(min(FIT_SCALE * passes**0.5, MOST_FIT_SHARE * passes))
    # Where plain draws reach the tail, they are the safest proposal.
    reached = (~(plain.log_loss <= question.level(plain.log_loss))).double().mean(1, keepdim=True)
    try:
        with problem.searching():
            proposal = propose(problem, question, plain, fitting, (10 * reached).clamp(0.01, 0.5))
    except NoGradient:
        problem.gradients.give_up()
        return without_gradients(problem, question, 2 * (passes - fitting))
    passes -= fitting

    def weighed(part: Problem, own: Proposal) -> Outcome:
        return question.answer(*weighted_draws(part, own, 2 * passes))

    def annealed(part: Problem, own: Proposal) -> Outcome:
        assert isinstance(question, Failure)
        outcome = mean_of(anneal(part, question, own, passes))
        assert outcome.stderr is not None
        outcome.flags["few_draws"] = ~(outcome.stderr <= MOST_STDERR)
        return outcome

    def split(part: Problem, own: Proposal) -> Outcome:
        return without_gradients(part, question, 2 * passes)

    is_blind = problem.gradients.were_unusable
    is_rough = (proposal.roughness[:, 0] > MOST_ROUGHNESS) & (reached[:, 0] == 0) & ~is_blind
    is_rough &= isinstance(question, Failure) and passes >= LEAST_ANNEALING
    cases = (~is_rough & ~is_blind, weighed), (is_rough, annealed), (is_blind, split)
    outcome = by_case(problem, proposal, *cases)
    outcome.diagnostics["roughness"] = proposal.roughness[:, 0]
    return outcome


def weighted_draws(problem: Problem, proposal: Proposal, draws: int) -> tuple[Tensor, Tensor]:
    """The (B, draws) scores and log-weights. The components get their shares almost exactly."""
    mixture, turns = proposal.mixture(problem), torch.arange(draws, device=problem.device)
    component = mixture.allot(problem.streams.take(1), turns, draws)
    counter, alone = problem.streams.take(draws), torch.zeros_like(component)
    scores, log_density = mixture.score(problem, component, counter, alone, 1)
    return scores, -log_density
