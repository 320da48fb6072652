"""Steps along the sign of the gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.box import pgd_step
from ..perturbations.box import Box
from ..target.evaluator import Evaluator
from ..target.record import Hits


@dataclass
class Ascent:
    evaluate: Evaluator
    position: Tensor  # (B, K, D)
    walls: Box
    stride: Tensor  # (D,)
    hits: Hits | None = None

    def look(self) -> Tensor:
        found = self.evaluate(self.position)
        if self.hits:
            self.hits.add(found.logits)
        return found.gradient

    def step(self) -> None:
        self._move(self.look())

    def step_as_released(self) -> None:
        """The model sees the point clamped to the bounds, and clamped coordinates stay put."""
        seen = self.evaluate.scratch("seen", self.position)
        gradient = self.evaluate(torch.clamp(self.position, *self.walls.bounds, out=seen)).gradient
        self._move(seen.eq_(self.position).mul_(gradient))

    def _move(self, gradient: Tensor) -> None:
        walls = self.walls
        pgd_step(walls.backend, self.position, gradient, walls.lower, walls.upper, self.stride)
