"""The one scorer: freeze what the search found, and weigh fresh draws from it.

Nothing that tunes a draw may depend on that draw. So the weights are unbiased, however badly the
search did.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..model.problem import Problem
from ..model.record import share
from ..ops.records import LEAST_SPREAD, STEP_POWER
from ..questions.qnorm import QNorm
from ..questions.question import Outcome
from ..questions.tails import Failure, TailQuestion
from .annealing import PERSISTENCE, Chains
from .method import by_case
from .plan import chains_for, clip, fewness
from .proposals import Mixture
from .search import Candidates

LEAST_WEIGHT = 1e-3  # of the largest. A component costs time at every draw
STAGES = 3  # of a chain's path, each with its own step size
SLACK = 12  # nats that a steep chain's moves may err by in all, for each nat of spread


class Frozen(NamedTuple):
    """A mixture's components, the weightiest first, and their (B, M) weights."""

    found: Candidates
    weights: Tensor

    def of(self, examples: Tensor) -> "Frozen":
        if len(examples) == len(self.weights):
            return self
        return Frozen(self.found.of(examples), self.weights[examples])

    def mixture(self, problem: Problem) -> Mixture:
        return Mixture(problem.region, self.found.proposal, self.weights)


def freeze(found: Candidates, weights: Tensor, plain_weight: Tensor | float) -> Frozen:
    """The perturbation itself joins as the last component, in case every fit went astray."""
    weights, order = weights.nan_to_num(0).sort(dim=1, descending=True, stable=True)
    weights[:, 0].clamp_(min=1e-300)
    is_kept = weights >= LEAST_WEIGHT * weights[:, :1]
    # The mixture has one of few sizes, so that a CUDA graph can serve again.
    count = 4 ** math.ceil(math.log(1 + int(is_kept.sum(1).max()), 4)) - 1
    weights = pad((weights * is_kept)[:, :count], (0, 1))
    weights = weights / weights.sum(1, keepdim=True) * (1 - plain_weight)
    found = found.at(torch.cat([order[:, :count], order[:, :1]], dim=1))
    found.proposal[:, -1], weights[:, -1:] = 0, plain_weight
    return Frozen(found, weights)


def score(
    problem: Problem, question: QNorm | TailQuestion, frozen: Frozen, passes: float, is_hard: Tensor
) -> Outcome:
    """By importance sampling, or by annealing for the examples that their tilts fit badly."""

    def weighed(part: Problem, rows: Tensor) -> Outcome:
        mixture = frozen.of(rows).mixture(part)
        draw = mixture.blocks if isinstance(question, QNorm) else mixture.stratified
        return question.weigh(part, draw(part, int(2 * passes)))

    def annealed(part: Problem, rows: Tensor) -> Outcome:
        assert isinstance(question, QNorm | Failure)
        return anneal(part, question, frozen.of(rows), passes)

    if not chains_for(passes, problem.region.coordinates):
        is_hard = torch.zeros_like(is_hard)
    return with_acceptance(by_case(problem, (~is_hard, weighed), (is_hard, annealed)))


def with_acceptance(outcome: Outcome) -> Outcome:
    """Every batch reports one, so it is NaN where no chain ran."""
    blank = torch.full_like(outcome.log_value, math.nan, dtype=torch.float)
    outcome.diagnostics.setdefault("acceptance", blank)
    return outcome


def covered(size: int) -> float:
    """From 1 to 0: how well a few hundred plain draws cover so many coordinates."""
    return fewness(size**2, 4**2)


def fits_badly(found: Candidates, passes: float) -> Tensor:
    """(B,): whether chains would do better than weighted draws from the best tilt.

    Those need about e to the power of the target's divergence from the tilt (Chatterjee and
    Diaconis, 2018). That is worked out from the spread, as if the target were a narrower Gaussian.
    """
    size = found.proposal.shape[2]
    # Short chains gain little, and with few coordinates draws also cover modes that chains miss.
    most = (3 + 500 / passes + 8 * covered(size)) * 2 / size
    # The divergence of a coordinate is (w + exp(-w) - 1) / 2, for a log ratio of precisions w.
    w = most + math.sqrt(2 * most)
    for _ in range(8):  # Newton's method
        w += (w + math.expm1(-w) - most) / math.expm1(-w)
    return found.spread[:, 0] > math.expm1(min(w, 700)) * math.sqrt(size / 2)


def anneal(problem: Problem, question: QNorm | Failure, frozen: Frozen, passes: float) -> Outcome:
    """An unscored pilot chain sets the step sizes, and then fresh chains gather the weights."""
    mixture, leader, q = frozen.mixture(problem), frozen.found.first(1), question.temperature

    def new_chains(count: int) -> Chains:
        if isinstance(question, Failure):
            chains = Chains(problem, mixture, count, 1, question.boundary)
            chains.ledger.steepness[:] = frozen.found.power.gather(1, chains.component)
        else:  # its floor is far under any usual draw
            chains = Chains(problem, mixture, count, q)
            chains.ledger.floor[:] = (leader.level - 4 * leader.spread - 6) / q
        return chains

    count = chains_for(passes, problem.region.coordinates)
    pilot, pilot_steps = new_chains(1), clip(passes / 10, 8, min(60, 8 * count**2))
    pilot.ledger.spread[:] = leader.spread.clamp_min(LEAST_SPREAD)
    spreads, pilot_steps = tuned(pilot, pilot_steps)
    chains, steps = new_chains(count), (int(passes) - pilot_steps) // count
    if isinstance(question, Failure):
        climb(chains, spreads, steps - steps // 5, steep=0)
        outcome = question.pool(problem, chains.finish(steps // 5))
    else:
        steep = 1 - fewness(q * problem.region.coordinates, 2e7)
        own_error = climb(chains, spreads, steps, steep)
        outcome = question.pool(problem, chains.finish(0))
        if count == 1:
            outcome.stderr = own_error.where(outcome.log_value.isfinite(), math.inf)
    accepted = (chains.state.accepted - 1).sum(1)
    outcome.diagnostics["acceptance"] = share(accepted, count * (steps - 1)).float()
    return outcome


def tuned(pilot: Chains, steps: int) -> tuple[list[Tensor], int]:
    """The spread that suits each of a few stages, and the steps that it took to find them."""
    stages = clip(steps / 20, 1, STAGES)
    length, found = steps // stages, []
    if stages == 1:
        betas = [min(1, 2 * (step + 1) / steps) for step in range(steps)]
    else:  # at a smooth peak, no one spread suits every beta
        betas = [((step // length + 0.5) / stages) ** 1.5 for step in range(stages * length)]
    # The first move is always accepted, so it says nothing.
    rate = 1.5 if stages == 1 else 1
    path = [
        (beta, 0.0, rate / math.sqrt(at % length + 2) * (at > 0)) for at, beta in enumerate(betas)
    ]
    for _ in range(stages):
        pilot.follow(path, length)
        found.append(pilot.ledger.spread.clone())
    return found, len(betas)


def climb(chains: Chains, spreads: list[Tensor], steps: int, steep: float) -> Tensor:
    """Takes beta from 0 to 1. Returns the first chain's standard error, from its uneven climb.

    `steep` goes from 0 to 1 as the input and q grow. A steep chain lags by hundreds of nats, so a
    nat of error in each move is a small price for longer steps that are hardly ever refused.
    """
    ledger = chains.ledger
    betas = [(step / steps) ** (1.5 - steep / 2) for step in range(steps + 1)]
    path = [(end, end - start, 0.0) for start, end in itertools.pairwise(betas)]
    ledger.slack[:] = spreads[-1] * (steep * SLACK / max(steps, 60))
    # An ordinary move errs by about 0.4 nats, and that grows as the step cubed.
    longer = (1 + ledger.slack / 0.4) ** (1 / 3 / STEP_POWER)
    ends, slopes = [steps * stage // STAGES for stage in range(STAGES + 1)], []
    for stage, (start, end) in enumerate(itertools.pairwise(ends)):
        # Long steps are of less use at a low beta.
        shorter = betas[(start + end + 1) // 2] ** (-0.7 * steep)
        torch.mul(longer, spreads[stage * len(spreads) // STAGES] * shorter, out=ledger.spread)
        before = ledger.estimates[:, 0].clone()
        chains.follow(path, end - start, PERSISTENCE + (0.97 - PERSISTENCE) * steep)
        slopes.append((ledger.estimates[:, 0] - before) / (betas[end] - betas[start]))
    return (torch.stack(slopes).diff(n=2, dim=0).square().mean(0) / (6 * STAGES)).sqrt()
