"""A search with forwards alone: push one random window of the input the other way, and keep gains.

The idea is that of Square Attack (Andriushchenko et al., ECCV 2020), for inputs of any shape.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.box import lots
from ...ops.random import LOW
from .climb import Mover

FIRST_SHARE, LAST_SHARE = 0.4, 0.004  # of a channel, that a window covers
TO_THE_WALLS = (0.0, 1e6, 0.0)  # a row for `attack_step` that learns nothing and adds no noise


class Pattern(NamedTuple):
    """The way that each coordinate is pushed, and the lead that this gave."""

    signs: Tensor  # (B, 1, D)
    lead: Tensor  # (B, 1)


def layout_of(input_shape: tuple[int, ...]) -> tuple[int, ...]:
    """(channels, *sides). A vector is one channel."""
    return input_shape if len(input_shape) > 1 else (1, *input_shape)


def stripes(mover: Mover) -> Tensor:
    """Random signs along the last side, which networks feel more than they do white noise."""
    channels, *sides = layout_of(mover.problem.input_shape)
    signs = (lots(mover.problem.backend, mover.counter, channels * sides[-1]) < 0.5) * 2.0 - 1
    signs = signs.view(-1, channels, 1, sides[-1]).to(mover.position)
    return signs.expand(-1, -1, math.prod(sides[:-1]), -1).reshape(mover.position.shape)


class WindowSearch:
    """Half a pass a step. Over `steps` steps the windows shrink."""

    def __init__(self, mover: Mover, pattern: Pattern, steps: int) -> None:
        self.mover, self.pattern, self.steps = mover, pattern, steps

    def step(self) -> None:
        mover, (signs, lead) = self.mover, self.pattern
        proposal = self._propose(signs)
        mover.move(proposal, signs)
        found = mover.problem(mover.position, mover.scratch).log_loss
        # A tie is kept too, so that the search can cross the plateaus that rounding makes.
        torch.where((found >= lead)[..., None], proposal, signs, out=signs)
        torch.fmax(lead, found, out=lead)

    def _propose(self, signs: Tensor) -> Tensor:
        problem, counter = self.mover.problem, self.mover.counter
        channels, *sides = layout_of(problem.input_shape)
        drawn = lots(problem.backend, counter, len(sides) + channels)
        done = (counter[..., 2] & LOW) / self.steps
        share = (FIRST_SHARE * (LAST_SHARE / FIRST_SHARE) ** done) ** (1 / len(sides))
        inside = torch.ones_like(share, dtype=torch.bool)
        for axis, side in enumerate(sides):
            width = (share * side).round().clamp_min(1)
            start = (drawn[:, axis, None] * (side - width + 1)).floor()
            along = torch.arange(side, device=signs.device)
            inside = inside[..., None] & ((along >= start) & (along < start + width))[:, None]
            inside = inside.flatten(1)
        old, inside = signs.view(len(signs), channels, -1), inside[:, None]
        new = ((drawn[:, len(sides) :, None] < 0.5) * 2.0 - 1).to(old)
        changes_nothing = ((old == new) | ~inside).flatten(1).all(1)[:, None, None]
        return torch.where(inside, new.where(~changes_nothing, -new), old).view_as(signs)
