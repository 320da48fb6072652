"""HMC chains on the path from a mixture of tilts to loss^q."""

import math

import torch
from torch import Tensor

from ..ops.anneal import anneal_turn
from ..ops.qnorm import nan_to_lowest
from ..ops.random import advance
from ..ops.tiles import per_tile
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
        self.target, self.mixture, self.q = target, mixture, q
        self.floor, self.counter = floor, counter
        self.tilt = mixture.tilts.take_along_dim(component[..., None], dim=1)
        self.position, self.slope, self.proposal, self.proposal_momentum = (
            torch.zeros_like(self.tilt) for _ in range(4)
        )
        self.latent, self.momentum, self.force = (torch.zeros_like(self.tilt) for _ in range(3))
        self.kinetic, self.energy_change = per_tile(self.tilt), per_tile(self.tilt)
        self.residual, self.shortfall, self.persistence, self.step_size, self.temperature = (
            self.tilt.new_zeros(component.shape) for _ in range(5)
        )
        self.power = torch.full_like(self.residual, q)
        self.accepted = torch.zeros_like(component)

        # From rest at the origin, a quarter turn proposes an exact draw from the tilt.
        nothing = torch.full_like(self.residual, math.nan)
        self._turn(torch.zeros_like(self.tilt), nothing, 0, self.step_size + QUARTER_TURN)
        self.residual.fill_(math.nan)
        self.accepted.zero_()

    def step(self, next_beta: float, next_step_size: Tensor) -> None:
        """Accepts or rejects the waiting proposal, and makes the next. The first is accepted."""
        found = self.target.with_gradient(self.position)
        residual = nan_to_lowest(found.log_loss - self.mixture.log_density(self.position) / self.q)
        residual = residual.to(self.residual)
        floored, before = residual.maximum(self.floor), self.accepted.clone()
        self._turn(found.gradient, floored, next_beta, next_step_size)
        hidden = (floored - residual).nan_to_num(0, math.inf)
        self.shortfall = hidden.where(self.accepted > before, self.shortfall)
        self.persistence.fill_(PERSISTENCE)

    @property
    def acceptance_chance(self) -> Tensor:
        """(B, K), of the last proposal judged."""
        return (-self.energy_change.sum(-1)).clamp_max(0).exp().nan_to_num(0).to(self.residual)

    def _turn(self, gradient: Tensor, residual: Tensor, beta: float, step_size: Tensor) -> None:
        box, temperature = self.mixture.box, torch.full_like(self.residual, beta * self.q)
        step_size = step_size.expand_as(temperature).contiguous()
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
            step_size,
            temperature,
            self.persistence,
            self.counter,
        )
        self.step_size, self.temperature = step_size, temperature
