"""The one scorer: freeze what the search found, and weigh fresh draws from it.

Nothing that tunes a draw may depend on that draw. So the weights are unbiased, however badly the
search did.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.problem import Problem
from ..model.record import share
from ..ops.records import LEAST_ROUGHNESS
from ..questions.qnorm import QNorm
from ..questions.question import Outcome
from ..questions.tails import Failure, TailQuestion
from .annealing import Chains, FailureChains
from .method import by_case
from .plan import Plan, clip, fewness
from .proposals import Mixture
from .search import Candidates

LEAST_TEMPER = 1.5  # mixture weights are evened out, since a mode's mass is known only roughly
LEAST_WEIGHT = 1e-3  # of the largest. A component costs time at every draw
MOST_DIVERGENCE = 3  # nats. Past it a few draws would carry all the weight, so chains do better
STAGES = 4
POWER = 1.5
SLACK = 12
EVEN = 0.7
STEEP = 2e7
STAGED=15

class Frozen(NamedTuple):
    """The candidates, with the best first and the perturbation itself last, and their weights."""

    found: Candidates
    weights: Tensor

    def of(self, examples: Tensor) -> "Frozen":
        return Frozen(self.found.of(examples), self.weights[examples])

    def mixture(self, problem: Problem) -> Mixture:
        return Mixture(problem.region, self.found.proposal, self.weights)


def freeze(found: Candidates, weights: Tensor, plain_weight: Tensor | float) -> Frozen:
    """The perturbation joins as one more tilt, in case every fit went astray."""
    weights, order = weights.nan_to_num(1).sort(dim=1, descending=True, stable=True)
    weights = weights.where(weights >= LEAST_WEIGHT * weights[:, :1], 0)
    # Few different sizes, so that a graph can serve again.
    count = 4 ** math.ceil(math.log(1 + int(weights.count_nonzero(1).max()), 4)) - 1
    found, weights = found.at(order[:, :count]), weights[:, :count]
    weights = weights / weights.sum(1, keepdim=True) * (1 - plain_weight)
    leader = found.first(1)
    found = found.joined(leader._replace(proposal=torch.zeros_like(leader.proposal)))
    return Frozen(found, torch.cat([weights, (1 - weights.sum(1, keepdim=True)).relu()], dim=1))


def score(
    problem: Problem, question: QNorm | TailQuestion, frozen: Frozen, plan: Plan, is_rough: Tensor
) -> Outcome:
    """By importance sampling, or by annealing for the examples that their tilts fit too badly."""

    def weighed(part: Problem, rows: Tensor) -> Outcome:
        return question.weigh(part, frozen.of(rows).mixture(part).blocks(part, int(2 * plan.scoring)))

    def annealed(part: Problem, rows: Tensor) -> Outcome:
        assert isinstance(question, QNorm | Failure)
        return anneal(part, question, frozen.of(rows), plan)

    is_rough = is_rough & (plan.chains > 0)
    outcome = by_case(problem, (~is_rough, weighed), (is_rough, annealed))
    outcome.diagnostics.setdefault("acceptance", torch.full_like(is_rough, math.nan, dtype=torch.float32))
    return outcome


def fits_badly(found: Candidates, passes: float) -> Tensor:
    size = found.proposal.shape[2]
    return divergence_at(found.spread[:, 0], size) > MOST_DIVERGENCE + 500 / passes + 8 * fewness(size**2, 16)


def divergence_at(spread: Tensor, size: int) -> Tensor:
    """Of the target from a tilt whose log weights have this spread, if it is a narrower Gaussian.

    Importance sampling needs about e to this power draws (Chatterjee and Diaconis, 2018).
    """
    narrowing = 1 + spread * math.sqrt(2 / size)
    return size / 2 * (narrowing.log() - 1 + 1 / narrowing)


def anneal(problem: Problem, question: QNorm | Failure, frozen: Frozen, plan: Plan) -> Outcome:
    """An unscored pilot chain sets the step sizes, and then fresh chains gather the weights."""
    mixture, leader, q = frozen.mixture(problem), frozen.found.first(1), question.temperature

    def new_chains(count: int) -> Chains:
        if isinstance(question, Failure):
            return FailureChains(problem, mixture, count, frozen.found.power, question.boundary)
        chains = Chains(problem, mixture, count, q)
        chains.floor[:] = (leader.level - 4 * leader.spread - 6) / q
        return chains

    pilot, pilot_steps = new_chains(1), clip(plan.scoring / 10, 8, min(60, 8 * plan.chains**2))
    pilot.spread[:] = leader.spread.clamp_min(LEAST_ROUGHNESS)
    spreads = tuned(pilot, pilot_steps)
    steps = (int(plan.scoring) - pilot_steps) // plan.chains
    staying = steps // 5 * isinstance(question, Failure)
    chains, rising = new_chains(plan.chains), steps - staying
    steep = 1 - fewness(q * mixture.tilts.shape[2], STEEP) if isinstance(question, QNorm) else 0
    betas = [(step / rising) ** (POWER - (POWER - 1) * steep) for step in range(rising + 1)]
    path = [(end, end - start, 0.0) for start, end in itertools.pairwise(betas)]
    ends = [rising * stage // STAGES for stage in range(STAGES + 1)]
    climbs = []
    for stage, (start, end) in enumerate(itertools.pairwise(ends)):
        spread = spreads[stage * len(spreads) // STAGES]
        chains.slack[:] = spread * (steep * SLACK / max(steps, 60))
        stride = (1 + chains.slack / 0.4) ** (1 / 3)
        chains.spread[:] = spread * stride**-1.25 * betas[(start + end + 1) // 2] ** (-EVEN * steep)
        before = chains.estimates.clone()
        chains.follow(path, end - start, 0.8 + 0.17 * steep)
        climbs.append((chains.estimates - before) / (betas[end] - betas[start]))
    outcome = question.pool(problem, chains.finish(staying))
    if plan.chains == 1:
        variance = torch.cat(climbs, dim=1).diff(n=2).square().mean(1) / 6
        outcome.stderr = (variance / STAGES).sqrt().where(outcome.log_value.isfinite(), math.inf)
    accepted = (chains.state.accepted - 1).sum(1)
    outcome.diagnostics["acceptance"] = share(accepted, plan.chains * (steps - 1)).float()
    return outcome


def tuned(pilot: Chains, steps: int) -> list[Tensor]:
    """The spread that suits each of a few stages. At a smooth peak, no one value suits them all."""
    stages, found = clip(steps / STAGED, 1, STAGES), []
    length = steps // stages
    path = [
        (min(1, 2 * (step + 1) / steps) if stages == 1 else ((stage + 0.5) / stages) ** POWER, 0.0, 1.5 / math.sqrt(step + 2))
        for stage in range(stages)
        for step in range(length)
    ]
    path[0] = (path[0][0], 0, 0)  # the first move is always accepted, so it says nothing
    for _ in range(stages):
        pilot.follow(path, length)
        found.append(pilot.spread.clone())
    return found
