"""HMC chains on the path from a mixture of tilts to loss^q."""

import math

import torch
from torch import Tensor

from ..ops.anneal import anneal_turn
from ..ops.random import advance
from ..ops.tiles import per_tile
from ..target.state import Scratch
from ..target.target import Target
from .mixture import Mixture

PERSISTENCE = 0.8
QUARTER_TURN = math.pi / 2  # at this step size, with no force, a move is an independent draw


class TiltedHmc:
    """K chains an example. At beta, a chain's density is its tilt's times exp(beta · q · residual).

    The residual is log-loss - log(mixture's density) / q, so that at beta = 1 the components share
    loss^q out among themselves. It is held above `floor`, or a chain that started where the loss is
    zero would weigh nothing for good; `shortfall` is what that hides.
    """

    def __init__(
        self,
        target: Target,
        mixture: Mixture,
        component: Tensor,
        q: float,
        floor: Tensor,
        counter: Tensor,
    ) -> None:
        self.mixture, self.q, self.floor, self.counter = mixture, q, floor, counter
        self.evaluate = target.evaluator(counter.shape[1], differentiate=True)
        self.scratch = Scratch()
        self.tilt = mixture.tilts.take_along_dim(component[..., None], dim=1)
        self.position, self.slope, self.proposal, self.proposal_momentum = (
            torch.zeros_like(self.tilt) for _ in range(4)
        )
        self.latent, self.momentum, self.force = (torch.zeros_like(self.tilt) for _ in range(3))
        self.kinetic, self.energy_change = per_tile(self.tilt), per_tile(self.tilt)
        self.residual, self.shortfall, self.persistence, self.step_size, self.temperature = (
            self.tilt.new_zeros(component.shape) for _ in range(5)
        )
        self.next_step_size = torch.full_like(self.residual, QUARTER_TURN)
        self.next_temperature = torch.zeros_like(self.residual)
        self.power = torch.full_like(self.residual, q)
        self.accepted = torch.zeros_like(component)

        # From rest at the origin, a quarter turn proposes an exact draw from the tilt.
        self._turn(torch.zeros_like(self.tilt), torch.full_like(self.residual, math.nan))
        self.residual.fill_(math.nan)
        self.accepted.zero_()

    def step(self) -> None:
        """Accepts or rejects the waiting proposal, and makes the next. The first is accepted.

        `next_step_size` and `next_temperature`, which is beta · q, are set before it.
        """
        found, scratch = self.evaluate(self.position), self.scratch
        density = self.mixture.log_density(self.position, scratch).div_(self.q)
        residual = torch.sub(found.log_loss, density, out=scratch("residual", self.residual))
        residual.nan_to_num_(-math.inf, math.inf, -math.inf)
        floored = torch.maximum(residual, self.floor, out=scratch("floored", residual))
        before = scratch("before", self.accepted).copy_(self.accepted)
        self._turn(found.gradient, floored)
        moved = torch.gt(self.accepted, before, out=scratch("moved", before, dtype=torch.bool))
        hidden = floored.sub_(residual).nan_to_num_(0, math.inf)
        torch.where(moved, hidden, self.shortfall, out=self.shortfall)
        self.persistence.fill_(PERSISTENCE)

    def acceptance_chance(self) -> Tensor:
        """(B, K), of the last proposal judged, in a workspace."""
        change = self.scratch("change", self.residual, dtype=torch.float64)
        torch.sum(self.energy_change, -1, out=change).neg_().clamp_max_(0).exp_().nan_to_num_(0)
        return self.scratch("chance", self.residual).copy_(change)

    def _turn(self, gradient: Tensor, residual: Tensor) -> None:
        box = self.mixture.box
        advance(self.counter)
        anneal_turn(
            box.backend,
            self.position,
            self.slope,
            self.proposal,
            self.proposal_momentum,
            self.latent,
            self.momentum,
            self.force,
            self.residual,
            self.accepted,
            self.kinetic,
            self.energy_change,
            gradient,
            residual,
            self.tilt,
            box.lower,
            box.upper,
            self.power,
            self.step_size,
            self.temperature,
            self.next_step_size,
            self.next_temperature,
            self.persistence,
            self.counter,
        )
        self.step_size.copy_(self.next_step_size)
        self.temperature.copy_(self.next_temperature)
