"""Perturbations with a few parameters, each a fraction of its range: points of a unit cube."""

import abc
import math

import torch
from torch import Tensor

from ..ops.box import box_uniform
from ..ops.tiles import per_tile
from ..ops.walk import walk_step
from ..ops.worst import keep_worst
from ..target.target import Evaluation, Target


class CubeRegion(abc.ABC):
    """One batch's inputs as a function of (B, K, P) float64 points."""

    published_steps: tuple[float, ...]  # the random walk's, for each parameter

    def __init__(self, target: Target, dimensions: int) -> None:
        self.target, self.dimensions = target, dimensions
        self.worst_point = target.x.new_zeros(len(target.x), dimensions, dtype=torch.float64)
        self._worst = per_tile(self.worst_point).fill_(-math.inf)
        self._faults = torch.zeros_like(self._worst[:, 0], dtype=torch.int64)

    @abc.abstractmethod
    def apply(self, cube: Tensor) -> Tensor:
        """(B, K, D) model inputs."""

    @abc.abstractmethod
    def describe(self, cube: Tensor) -> dict[str, Tensor]:
        """(B, P) points in units that a person can read."""

    def copies(self) -> int:
        """How many copies of each chain `step` needs."""
        return 1

    def step(
        self, inputs: Tensor, chains: tuple[Tensor, ...], settings: tuple[Tensor, ...]
    ) -> None:
        """Steps the chains, given as `walk_step`'s arguments, and writes their next inputs."""
        log_loss, cube, proposal = (copies[:, :, 0] for copies in chains)
        walk_step(self.target.backend, log_loss, cube, proposal, *settings)
        inputs.copy_(self.apply(proposal))

    def uniform(self, counter: Tensor) -> Tensor:
        cube = self.worst_point.new_empty(*counter.shape[:2], self.dimensions)
        corners = torch.zeros_like(self.worst_point), torch.ones_like(self.worst_point)
        box_uniform(self.target.backend, cube, *corners, counter)
        return cube

    def evaluate(self, cube: Tensor, inputs: Tensor | None = None) -> Evaluation:
        cube = cube.contiguous()
        found = self.target.forward(self.apply(cube) if inputs is None else inputs)
        log_loss = found.log_loss.double()
        keep_worst(self.target.backend, cube, log_loss, self.worst_point, self._worst, self._faults)
        return found

    def sample(self, target: Target, counter: Tensor) -> Evaluation:
        return self.evaluate(self.uniform(counter))

    def worst_transform(self) -> dict[str, Tensor]:
        return self.describe(self.worst_point)


class CubePerturbation(abc.ABC):
    """A distribution of transforms with no gradient, for `mc` and `ps_mh`."""

    def check(self, x: Tensor) -> None:  # noqa: B027 (most take any x)
        """Raises if the transforms cannot be applied to x."""

    @abc.abstractmethod
    def around(self, target: Target) -> CubeRegion: ...
