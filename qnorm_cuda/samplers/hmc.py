"""Hamiltonian Monte Carlo in a box, with reflecting walls."""

import math

import torch
from torch import Tensor

from ..ops.hmc import hmc_leapfrog, hmc_turn
from ..ops.random import advance
from ..ops.tiles import per_tile
from ..perturbations.box import Box
from ..target.target import Target


class BoxHmc:
    """K chains an example on loss^temperature, started from the uniform distribution.

    A transition costs `steps` passes. Its last kernel also starts the next trajectory, so it needs
    the next temperature.
    """

    moves = 1  # Metropolis tests in a transition

    def __init__(
        self,
        target: Target,
        box: Box,
        counter: Tensor,
        step_size: float,
        steps: int,
        temperature: float = 0.0,
    ) -> None:
        self.target, self.box, self.counter, self.steps = target, box, counter, steps
        self.proposal = box.draw(counter)
        self.momentum, self.position, self.gradient = (
            torch.zeros_like(self.proposal) for _ in range(3)
        )
        self.kinetic, self.energy_change = per_tile(self.proposal), per_tile(self.proposal)
        # With no state yet, the first turn accepts the uniform draw.
        self.log_loss = self.proposal.new_full(counter.shape[:2], math.nan)
        self.step_size = torch.full_like(self.log_loss, step_size)
        self.temperature = torch.zeros_like(self.log_loss)
        self.next_temperature = torch.zeros_like(self.log_loss)
        self.accepted = torch.zeros_like(self.log_loss, dtype=torch.int64)
        self._turn(temperature)
        self.accepted.zero_()

    def transition(self, next_temperature: float) -> None:
        for _ in range(self.steps - 1):
            hmc_leapfrog(
                self.box.backend,
                self.proposal,
                self.momentum,
                self.target.with_gradient(self.proposal).gradient,
                self.box.lower,
                self.box.upper,
                self.step_size,
                self.temperature,
            )
        self._turn(next_temperature)

    def _turn(self, next_temperature: float) -> None:
        proposed = self.target.with_gradient(self.proposal)
        advance(self.counter)
        hmc_turn(
            self.box.backend,
            self.proposal,
            self.momentum,
            self.position,
            self.gradient,
            self.log_loss,
            self.accepted,
            self.kinetic,
            self.energy_change,
            proposed.gradient,
            proposed.log_loss,
            self.box.lower,
            self.box.upper,
            self.step_size,
            self.temperature,
            self.next_temperature.fill_(next_temperature),
            self.counter,
        )
        self.temperature.copy_(self.next_temperature)
