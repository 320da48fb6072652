"""Annealing from the tilts to a soft version of the failure, for scores too rough to weigh."""

import math

import torch
from torch import Tensor

from ...model.problem import Problem, Scores
from ...ops.records import soften_failure
from ...questions.tails import Failure
from ..adaptive.plan import clip
from ..annealing import TiltedHmc
from .lean import Proposal

CHAINS = 8
SOFTNESS = 4  # nats. A sharp wall would need short steps, and a soft one wastes draws
HARVEST_SHARE = 0.2  # of the steps, which are taken at the soft target and look for failures


class SoftFailure(TiltedHmc):
    """Chains whose target rises twice as fast as their tilt up to the boundary, then flattens.

    So they gather at the boundary even where the tilt's power was wrong.
    """

    def __init__(
        self, problem: Problem, question: Failure, proposal: Proposal, count: int, roughness: Tensor
    ) -> None:
        super().__init__(problem, proposal.mixture(problem), 1, count, roughness)
        self.power = proposal.powers.gather(1, self.component).to(problem.x)
        self.boundary = torch.full_like(self.power, question.boundary)
        self.potential, self.pull, self.to_failure = self.power.new_zeros(3, *self.power.shape)
        self.total: Tensor | None = None

    def target(self, found: Scores) -> tuple[Tensor, Tensor, Tensor]:
        results = self.potential, self.pull, self.to_failure
        soften_failure(
            self.problem.backend, *results, found.log_loss, self.boundary, self.power, SOFTNESS
        )
        return self.potential, found.gradient.mul_(self.pull[..., None]), self.to_failure

    def step(self) -> None:
        super().step()
        if self.total is not None:
            torch.logaddexp(self.total, self.last_weight, out=self.total)

    def harvest(self, steps: int) -> Tensor:
        """At the soft target every state of a chain has the chain's weight, so they all count."""
        self.total = torch.full_like(self.estimates, -math.inf)
        self.follow([(1, 0, 0)], steps)
        return self.estimates + self.total - math.log(steps)


def anneal(problem: Problem, question: Failure, proposal: Proposal, passes: int) -> Tensor:
    """(B, CHAINS) logs of independent, unbiased estimates."""
    pilot_steps = clip(passes / 20, 8, 60)
    steps = (passes - pilot_steps) // CHAINS
    harvested = int(HARVEST_SHARE * steps)
    pilot = SoftFailure(problem, question, proposal, 1, proposal.roughness.clamp_min(1))
    chains = SoftFailure(problem, question, proposal, CHAINS, pilot.tune(pilot_steps))
    chains.anneal(steps - harvested)
    return chains.harvest(harvested)
