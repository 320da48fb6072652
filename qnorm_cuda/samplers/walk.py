"""Random-walk Metropolis-Hastings in the unit cube."""

import math

import torch
from torch import Tensor

from ..ops.random import advance
from ..perturbations.cube import CubeRegion


class RandomWalk:
    """K chains an example on loss^temperature. A step costs K forwards.

    `temperature` (B, K) and `step_size` (B, K, P) may be changed in place between steps.
    """

    def __init__(
        self, region: CubeRegion, cube: Tensor, log_loss: Tensor, step_size: Tensor, counter: Tensor
    ) -> None:
        self.region, self.counter = region, counter
        self.step_size = step_size.expand_as(cube).contiguous()
        self.temperature = torch.zeros_like(log_loss)
        self.accepted = torch.zeros_like(log_loss, dtype=torch.int64)
        self._evaluate = region.target.evaluator(log_loss.shape[1])
        self._inputs = log_loss.new_empty(*log_loss.shape, region.target.x.shape[1])
        self.tried, self.tried_log_loss = (
            torch.zeros_like(self.step_size),
            torch.zeros_like(self.temperature),
        )
        self.restart(cube, log_loss)

    @property
    def log_loss(self) -> Tensor:
        return self._chains[0][:, :, 0]

    @property
    def position(self) -> Tensor:
        return self._chains[1][:, :, 0]

    def restart(self, cube: Tensor, log_loss: Tensor) -> None:
        """Moves the chains to points whose losses are known, at no cost in passes."""
        self._chains = tuple(
            state[:, :, None].repeat_interleave(self.region.copies(), dim=2)
            for state in (log_loss, cube, cube)
        )
        self._judge_and_propose(torch.full_like(log_loss, math.nan))
        self.accepted.zero_()

    def step(self) -> None:
        """Leaves its proposals and their log-losses in `tried` and `tried_log_loss`."""
        self.tried.copy_(self._chains[2][:, :, 0])
        found = self.region.score(self._evaluate, self.tried, self._inputs)
        self._judge_and_propose(self.tried_log_loss.copy_(found.log_loss))

    def _judge_and_propose(self, log_loss: Tensor) -> None:
        advance(self.counter)
        settings = (self.accepted, log_loss, self.temperature, self.step_size, self.counter)
        self.region.step(self._inputs, self._chains, settings)


class PublishedWalk(RandomWalk):
    """Chains from uniform draws, which make `moves` moves for each transition."""

    def __init__(self, region: CubeRegion, counter: Tensor, moves: int) -> None:
        start = region.uniform(counter)
        step_size = start.new_tensor(region.published_steps)
        super().__init__(region, start, region.evaluate(start).log_loss, step_size, counter)
        self.moves, self.next_temperature = moves, torch.zeros_like(self.temperature)

    def transition(self) -> None:
        for _ in range(self.moves):
            self.step()
        self.temperature.copy_(self.next_temperature)
