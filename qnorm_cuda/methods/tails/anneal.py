"""Annealing from the tilts to a soft version of the failure, for scores too rough to weigh."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...model.problem import Problem, Scores
from ...questions.tails import Failure
from ..adaptive.plan import clip
from ..annealing import Annealing, TiltedHmc, Tuning
from .lean import Proposal

CHAINS = 8
SOFTNESS = 4  # nats. A sharp wall would need short steps, and a soft one wastes draws
HARVEST_SHARE = 0.2  # of the steps, which are taken at the soft target and look for failures


class SoftFailure(TiltedHmc):
    """Chains whose target rises twice as fast as their tilt up to the boundary, then flattens.

    So they gather at the boundary even where the tilt's power was wrong.
    """

    def __init__(self, problem: Problem, question: Failure, proposal: Proposal, count: int) -> None:
        no_floor = torch.full_like(proposal.roughness[:, 0], -math.inf)
        super().__init__(problem, proposal.mixture(problem), no_floor, 1, count)
        self.power, self.question = (
            proposal.powers.gather(1, self.component).to(problem.x),
            question,
        )
        # The log-weight from the soft target to the failure, at the proposal and at the chain.
        self.tried, self.to_failure = (torch.zeros_like(self.shortfall) for _ in range(2))
        self.total = torch.full_like(self.shortfall, -math.inf, dtype=torch.float64)

    def target(self, found: Scores) -> tuple[Tensor, Tensor]:
        gap = self.question.boundary - found.log_loss
        behind = (self.power * gap / SOFTNESS).nan_to_num(-1e30).clamp_max(1e30)
        potential = -2 * SOFTNESS * softplus(behind)
        torch.neg(potential, out=self.tried).masked_fill_(gap >= 0, -math.inf)
        return potential, found.gradient * (2 * self.power * behind.sigmoid())[..., None]

    def accept(self, moved: Tensor) -> None:
        torch.where(moved, self.tried, self.to_failure, out=self.to_failure)


class Harvest:
    """At the soft target every state of a chain has the chain's weight, so all of them count."""

    def __init__(self, chains: SoftFailure, roughness: Tensor) -> None:
        self.chains, self.roughness, self.beta = chains, roughness, chains.total.new_ones(())

    def step(self) -> None:
        self.chains.step(self.beta, self.roughness)
        torch.logaddexp(self.chains.total, self.chains.to_failure, out=self.chains.total)


def anneal(problem: Problem, question: Failure, proposal: Proposal, passes: int) -> Tensor:
    """(B, CHAINS) logs of independent, unbiased estimates."""
    pilot_steps = clip(passes / 20, 8, 60)
    steps = (passes - pilot_steps) // CHAINS
    harvested = int(HARVEST_SHARE * steps)
    roughness = proposal.roughness.to(problem.x).clamp_min(1)
    pilot = SoftFailure(problem, question, proposal, 1)
    problem.repeat(Tuning.step, Tuning(pilot, roughness, pilot_steps), pilot_steps)

    chains = SoftFailure(problem, question, proposal, CHAINS)
    path = Annealing(chains, roughness, steps - harvested)
    problem.repeat(Annealing.step, path, steps - harvested)
    problem.repeat(Harvest.step, Harvest(chains, roughness), harvested)
    return path.estimates + chains.total - math.log(harvested)
