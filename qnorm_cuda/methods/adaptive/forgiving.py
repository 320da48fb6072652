"""Chains that pay for their errors in weight, and so can take longer steps and keep going."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...model.problem import Problem
from ...ops.records import STEP_POWER, anneal_forgive
from ..annealing import TiltedHmc
from ..tilts import Mixture

PERSISTENCE = 0.95  # with hardly a move refused, the momentum is worth keeping
SLACK, FEWEST_STEPS = 12, 60  # in nats for each unit of roughness, shared among the steps
USUAL_ERROR = 0.4  # in nats: that of an ordinary chain's move, which grows as the step cubed
EVENNESS = 0.7  # at 0 each beta has the same error, and at 1 the same step


class ForgivingHmc(TiltedHmc):
    """A move whose energy error is e is accepted with probability min(1, exp(slack - e)).

    Where a chain lags by hundreds of nats, a nat of error in each move is a small price for speed.
    The slack grows with the roughness, so on a smooth target it is nearly an ordinary chain.

    Attributes:
        forgiven: (B, K) nats that the weights owe.
    """

    def __init__(
        self,
        problem: Problem,
        mixture: Mixture,
        q: float,
        count: int,
        roughness: Tensor,
        floor: Tensor,
        steps: int,
    ) -> None:
        super().__init__(problem, mixture, q, count, roughness, floor)
        self.slack = self.roughness * (SLACK / max(steps, FEWEST_STEPS))
        self.forgiven = torch.zeros_like(self.slack)
        stride = (1 + self.slack / USUAL_ERROR) ** (1 / 3)
        self._at_the_end = self.roughness * stride ** (1 / STEP_POWER)
        self._charged = torch.zeros_like(self.state.accepted)

    def stretch(self, path: Sequence[tuple[float, float, float]], steps: int, beta: float) -> None:
        """The next steps of `path`, around this beta. Long steps are of less use at a low one."""
        torch.mul(self._at_the_end, beta**-EVENNESS, out=self.roughness)
        self._path = self.estimates.new_tensor([(*row, PERSISTENCE) for row in path])
        self.problem.repeat(ForgivingHmc.step, self, steps)

    def step(self) -> None:
        super().step()
        anneal_forgive(
            self.problem.backend,
            forgiven=self.forgiven,
            kinetic=self.state.kinetic,
            counted=self._charged,
            accepted=self.state.accepted,
            energy_change=self.state.energy_change,
            slack=self.slack,
        )
