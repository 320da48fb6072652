"""Low-discrepancy points in the unit cube, randomised for each example."""

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..ops.random import random_words

BITS = SobolEngine.MAXBIT


class SobolStream:
    """The Sobol sequence under a random digital shift, which makes every point uniform."""

    def __init__(self, shift: Tensor) -> None:
        self.shift = shift
        with torch.device("cpu"):  # the engine's first point would go to the default device
            self.engine = SobolEngine(shift.shape[-1])

    def take(self, count: int) -> Tensor:
        """(B, count, P) float64."""
        with torch.device("cpu"):
            digits = (self.engine.draw(count, dtype=torch.float64) * 2**BITS).long()
        return ((digits.to(self.shift.device) ^ self.shift).double() + 0.5) / 2**BITS


def sobol_streams(counter: Tensor, dimensions: int) -> list[SobolStream]:
    """K independent ones, from (B, K, 3) counters."""
    shifts = random_words(counter, dimensions) >> (32 - BITS)
    return [SobolStream(shift) for shift in shifts.split(1, dim=1)]
