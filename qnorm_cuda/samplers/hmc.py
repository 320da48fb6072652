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

    A transition costs `steps` passes. Its last kernel also starts the next trajectory, so
    `next_temperature` is set before it.
    """

    moves = 1  # Metropolis tests in a transition

    def __init__(
        self, target: Target, box: Box, counter: Tensor, step_sizes: list[float], steps: int
    ) -> None:
        self.box, self.counter, self.steps = box, counter, steps
        self.evaluate = target.evaluator(counter.shape[1], differentiate=True)
        self.proposal = box.draw(counter)
        self.momentum, self.position, self.gradient = (
            torch.zeros_like(self.proposal) for _ in range(3)
        )
        self.kinetic, self.energy_change = per_tile(self.proposal), per_tile(self.proposal)
        # With no state yet, the first turn accepts the uniform draw.
        self.log_loss = self.proposal.new_full(counter.shape[:2], math.nan)
        self.step_size = self.log_loss.new_tensor(step_sizes).repeat(len(counter), 1)
        self.temperature = torch.zeros_like(self.log_loss)
        self.next_temperature = torch.zeros_like(self.log_loss)
        self.accepted = torch.zeros_like(self.log_loss, dtype=torch.int64)
        self._turn()
        self.accepted.zero_()

    def transition(self) -> None:
        for _ in range(self.steps - 1):
            hmc_leapfrog(
                self.box.backend,
                self.proposal,
                self.momentum,
                self.evaluate(self.proposal).gradient,
                self.box.lower,
                self.box.upper,
                self.step_size,
                self.temperature,
            )
        self._turn()

    def _turn(self) -> None:
        proposed = self.evaluate(self.proposal)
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
            self.next_temperature,
            self.counter,
        )
        self.temperature.copy_(self.next_temperature)
