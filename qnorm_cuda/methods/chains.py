"""The paper's Markov chains on loss^temperature, K for each example: HMC, and a random walk."""

import math

import torch
from torch import Tensor

from ..model.problem import Problem
from ..model.state import Scratch
from ..ops.hmc import Trajectory
from ..ops.random import advance
from ..ops.tiles import per_tile
from ..ops.walk import Walk, walk_step


class Hmc:
    """Chains that start from plain draws, one for each step size. A transition is `steps` passes.

    Its last kernel also starts the next trajectory, so `next_temperature` is set before it.
    """

    moves = 1  # Metropolis tests in a transition

    def __init__(self, problem: Problem, step_sizes: list[float], steps: int) -> None:
        self.problem, self.steps, self.scratch = problem, steps, Scratch()
        counter = problem.streams.take(len(step_sizes))
        start = problem.region.draw(counter)
        zeros = start.new_zeros(start.shape[:2])
        # With no loss to compare with, the first turn accepts the plain draw.
        chain = start, *start.new_zeros(3, *start.shape), zeros + math.nan, zeros.long()
        pace = zeros + zeros.new_tensor(step_sizes), zeros, zeros.clone(), counter
        self.state = state = Trajectory._make([*chain, per_tile(start), per_tile(start), *pace])
        self.position, self.next_temperature = state.position, state.next_temperature
        self._turn()

    def transition(self) -> None:
        problem, state = self.problem, self.state
        for _ in range(self.steps - 1):
            gradient = problem(state.proposal, self.scratch, gradient=True).gradient
            pace = {"step_size": state.step_size, "temperature": state.temperature}
            problem.region.hmc_leapfrog(state.proposal, state.momentum, gradient, **pace)
        self._turn()

    def _turn(self) -> None:
        found = self.problem(self.state.proposal, self.scratch, gradient=True)
        advance(self.state.counter)
        self.problem.region.hmc_turn(self.state, found.gradient, found.log_loss)


def new_walk(cube: Tensor, log_loss: Tensor, counter: Tensor) -> Walk:
    """From points whose losses are known, at a temperature and with steps of 0."""
    zeros, state = torch.zeros_like(log_loss), (cube.clone(), cube.clone(), torch.zeros_like(cube))
    return Walk(log_loss.clone(), *state, zeros.long(), zeros, counter)


class PublishedWalk:
    """`count` chains that start from plain draws, and make `moves` moves in each transition."""

    def __init__(self, problem: Problem, count: int, moves: int) -> None:
        self.problem, self.moves, self.scratch = problem, moves, Scratch()
        start = problem.region.draw(counter := problem.streams.take(count))
        self.state = state = new_walk(start, problem(start).log_loss, counter)
        state.step_size.copy_(start.new_tensor(problem.region.published_steps))
        self.position, self.next_temperature = state.cube, state.temperature.clone()
        walk_step(problem.backend, state, state.log_loss + math.nan)  # which only proposes

    def transition(self) -> None:
        for _ in range(self.moves):
            found = self.problem(self.state.proposal, self.scratch)
            walk_step(self.problem.backend, self.state, found.log_loss)
