"""Low-discrepancy points in the unit cube, randomised for each example."""

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..ops.random import random_words

BITS = SobolEngine.MAXBIT


class SobolStream:
    """The Sobol sequence under a random digital shift, which makes every point uniform."""

    def __init__(self, counter: Tensor, dimensions: int) -> None:
        self.engine = SobolEngine(dimensions)
        self.shift = random_words(counter, dimensions) >> (32 - BITS)

    def take(self, count: int) -> Tensor:
        """(B, count, P) float64."""
        digits = (self.engine.draw(count, dtype=torch.float64) * 2**BITS).long()
        return ((digits.to(self.shift.device) ^ self.shift).double() + 0.5) / 2**BITS
