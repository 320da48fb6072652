"""Markov chains on loss^temperature, K of them for each example: HMC, and a random walk."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.problem import Problem
from ..model.state import Scratch
from ..ops.random import advance
from ..ops.tiles import per_tile


class HmcState(NamedTuple):
    """`hmc_turn` says what each is."""

    proposal: Tensor
    momentum: Tensor
    position: Tensor
    gradient: Tensor
    log_loss: Tensor
    accepted: Tensor
    kinetic: Tensor
    energy_change: Tensor
    step_size: Tensor
    temperature: Tensor
    next_temperature: Tensor
    counter: Tensor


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
        self.state = state = HmcState(
            proposal=start,
            momentum=torch.zeros_like(start),
            position=torch.zeros_like(start),
            gradient=torch.zeros_like(start),
            log_loss=zeros + math.nan,  # so that the first turn accepts the plain draw
            accepted=zeros.long(),
            kinetic=per_tile(start),
            energy_change=per_tile(start),
            step_size=zeros + zeros.new_tensor(step_sizes),
            temperature=zeros,
            next_temperature=zeros.clone(),
            counter=counter,
        )
        self.position, self.log_loss = state.position, state.log_loss
        self.accepted, self.next_temperature = state.accepted, state.next_temperature
        self._turn()
        self.accepted.zero_()

    def transition(self) -> None:
        problem, state = self.problem, self.state
        for _ in range(self.steps - 1):
            problem.region.hmc_leapfrog(
                proposal=state.proposal,
                momentum=state.momentum,
                proposal_gradient=problem(state.proposal, self.scratch, gradient=True).gradient,
                step_size=state.step_size,
                temperature=state.temperature,
            )
        self._turn()

    def _turn(self) -> None:
        state = self.state
        found = self.problem(state.proposal, self.scratch, gradient=True)
        advance(state.counter)
        self.problem.region.hmc_turn(
            **state._asdict(), proposal_gradient=found.gradient, proposal_log_loss=found.log_loss
        )
        state.temperature.copy_(state.next_temperature)


class WalkState(NamedTuple):
    """`walk_step` says what each is. The first three have a copy for each tile of the input."""

    log_loss: Tensor
    cube: Tensor
    proposal: Tensor
    accepted: Tensor
    temperature: Tensor
    step_size: Tensor
    counter: Tensor


class RandomWalk:
    """Metropolis-Hastings in the unit cube, from points whose losses are known.

    A step costs K forwards. The state's `temperature` and `step_size` may be changed between steps.
    """

    def __init__(
        self, problem: Problem, cube: Tensor, log_loss: Tensor, step_size: Tensor, counter: Tensor
    ) -> None:
        self.problem, self.scratch = problem, Scratch()
        copies = (*log_loss.shape, problem.region.chain_copies())
        self.state = WalkState(
            log_loss=log_loss.new_empty(copies),
            cube=cube.new_empty(*copies, cube.shape[2]),
            proposal=cube.new_empty(*copies, cube.shape[2]),
            accepted=log_loss.new_zeros(log_loss.shape, dtype=torch.int64),
            temperature=log_loss.new_zeros(log_loss.shape),
            step_size=step_size.expand_as(cube).contiguous(),
            counter=counter,
        )
        self.accepted = self.state.accepted
        self._inputs = log_loss.new_empty(*log_loss.shape, problem.x.shape[1])
        self._unjudged = log_loss.new_full(log_loss.shape, math.nan)
        for copied, value in zip(self.state[:3], (log_loss, cube, cube), strict=True):
            copied.copy_(value[:, :, None])

    @property
    def log_loss(self) -> Tensor:
        return self.state.log_loss[:, :, 0]

    @property
    def position(self) -> Tensor:
        return self.state.cube[:, :, 0]

    def propose(self) -> None:
        """The first proposal from where the chains have been put, at no cost in passes."""
        self.judge_and_propose(self._unjudged)

    def score(self) -> tuple[Tensor, Tensor]:
        """The waiting proposals, valid until they are judged, and their log-losses."""
        tried = self.state.proposal[:, :, 0].contiguous()
        return tried, self.problem(tried, self.scratch, inputs=self._inputs).log_loss

    def judge_and_propose(self, log_loss: Tensor) -> None:
        state = self.state
        advance(state.counter)
        self.problem.region.walk_step(self._inputs, **state._asdict(), proposal_log_loss=log_loss)


class PublishedWalk(RandomWalk):
    """`count` chains that start from plain draws, and make `moves` moves in each transition."""

    def __init__(self, problem: Problem, count: int, moves: int) -> None:
        counter = problem.streams.take(count)
        start = problem.region.draw(counter)
        step_size = start.new_tensor(problem.region.published_steps())
        super().__init__(problem, start, problem(start).log_loss, step_size, counter)
        self.moves, self.next_temperature = moves, self.state.temperature.clone()
        self.propose()

    def transition(self) -> None:
        for _ in range(self.moves):
            self.judge_and_propose(self.score()[1])
        self.state.temperature.copy_(self.next_temperature)
