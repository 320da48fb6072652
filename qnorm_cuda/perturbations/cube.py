"""Perturbations with a few parameters, each a fraction of its range: points of a unit cube."""

import abc

import torch
from torch import Tensor

from ..ops.box import box_uniform
from ..ops.walk import walk_step
from ..target.evaluator import Answer, Evaluator
from ..target.record import Worst
from ..target.target import Target


class CubeRegion(abc.ABC):
    """One batch's inputs as a function of (B, K, P) float64 points."""

    published_steps: tuple[float, ...]  # the random walk's, for each parameter

    def __init__(self, target: Target, dimensions: int) -> None:
        self.target, self.backend, self.dimensions = target, target.backend, dimensions
        self.x = target.x.view(-1, *target.input_shape)
        origin = self.x.new_zeros(len(self.x), dimensions, dtype=torch.float64)
        self._corners, self._worst = (origin, origin + 1), Worst(self.backend, origin)

    @abc.abstractmethod
    def write(self, inputs: Tensor, cube: Tensor) -> None:
        """Fills (B, K, D) model inputs."""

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
        walk_step(self.backend, log_loss, cube, proposal, *settings)
        self.write(inputs, proposal)

    def apply(self, cube: Tensor) -> Tensor:
        inputs = self.x.new_empty(*cube.shape[:2], self.x[0].numel())
        self.write(inputs, cube)
        return inputs

    def uniform(self, counter: Tensor, out: Tensor | None = None) -> Tensor:
        cube = (
            self._corners[0].new_empty(*counter.shape[:2], self.dimensions) if out is None else out
        )
        box_uniform(self.backend, cube, *self._corners, counter)
        return cube

    def evaluate(self, cube: Tensor) -> Answer:
        cube = cube.contiguous()
        return self.score(self.target.evaluator(cube.shape[1]), cube, self.apply(cube))

    def score(self, evaluate: Evaluator, cube: Tensor, inputs: Tensor) -> Answer:
        """`evaluate` on the inputs that these points made."""
        found = evaluate(inputs)
        if evaluate.route != "rough":
            widened = evaluate.scratch("widened", found.log_loss, dtype=torch.float64)
            self._worst.add(cube, widened.copy_(found.log_loss))
        return found

    def sample(self, evaluate: Evaluator, counter: Tensor) -> Answer:
        rows = counter.shape[:2]
        cube = evaluate.scratch("cube", self._corners[0], (*rows, self.dimensions))
        inputs = evaluate.scratch("draws", self.x, (*rows, self.x[0].numel()))
        self.write(inputs, self.uniform(counter, cube))
        return self.score(evaluate, cube, inputs)

    def worst_transform(self) -> dict[str, Tensor]:
        return self.describe(self._worst.point)


class CubePerturbation(abc.ABC):
    """A distribution of transforms with no gradient, for `mc` and `ps_mh`."""

    def check(self, x: Tensor) -> None:  # noqa: B027 (most take any x)
        """Raises if the transforms cannot be applied to x."""

    @abc.abstractmethod
    def around(self, target: Target) -> CubeRegion: ...
