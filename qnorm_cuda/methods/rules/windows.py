"""The attack with forwards alone: push a random window of the input the other way, and keep gains.

The idea is that of Square Attack (Andriushchenko et al., ECCV 2020), for inputs of any shape.
"""

import math
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ...model.problem import Problem
from ...model.state import Scratch
from ...ops.box import lots
from ...ops.random import LOW
from .pursuit import Pursuit

WINDOW_SHARES = 0.4, 0.004  # of a channel, that the first window covers and the last


def flip_windows(pursuit: Pursuit, counter: Tensor, hints: Tensor, steps: int) -> None:
    """Half a pass a step. It starts from the (B, 1, D) signs of whatever the gradients did show."""
    to_the_walls = hints.new_tensor([(0, 1e6, 0)])  # it learns nothing, and adds no noise
    signs = stripes(pursuit.goal, counter).view_as(hints).to(hints)
    signs = signs.where(hints == 0, hints.sign())
    peak = torch.full_like(signs[..., 0], -math.inf)
    state = {"counter": counter, "position": hints.clone(), "signs": signs, "peak": peak}
    windows = partial(Windows, schedule=to_the_walls, steps=peak.new_full((), steps))
    pursuit.run(windows, state, steps)


def layout_of(input_shape: tuple[int, ...]) -> tuple[int, ...]:
    """(channels, *sides). A vector is one channel."""
    return input_shape if len(input_shape) > 1 else (1, *input_shape)


def stripes(problem: Problem, counter: Tensor) -> Tensor:
    """Random signs along the last side, which networks feel more than they do white noise."""
    channels, *sides = layout_of(problem.input_shape)
    signs = (lots(problem.backend, counter, channels * sides[-1]) < 0.5) * 2.0 - 1
    return signs.view(-1, channels, 1, sides[-1]).repeat(1, 1, math.prod(sides[:-1]), 1)


@dataclass
class Windows:
    problem: Problem
    schedule: Tensor
    counter: Tensor
    position: Tensor
    signs: Tensor  # (B, 1, D) the way that each coordinate is pushed
    peak: Tensor  # (B, 1) the margin that this gave
    steps: Tensor  # over which the windows shrink
    scratch: Scratch = field(default_factory=Scratch)

    def step(self) -> None:
        proposal = self._propose(self.signs)
        state = {"position": self.position, "schedule": self.schedule, "counter": self.counter}
        self.problem.region.attack_step(momentum=proposal, gradient=self.signs, **state)
        found = self.problem(self.position, self.scratch).log_loss
        # A tie is kept too, so that the search can cross the plateaus that rounding makes.
        torch.where((found >= self.peak)[..., None], proposal, self.signs, out=self.signs)
        torch.fmax(self.peak, found, out=self.peak)

    def _propose(self, signs: Tensor) -> Tensor:
        problem, counter, (first, last) = self.problem, self.counter, WINDOW_SHARES
        channels, *sides = layout_of(problem.input_shape)
        drawn = lots(problem.backend, counter, len(sides) + channels)
        done = (counter[..., 2] & LOW) / self.steps
        share = (first * (last / first) ** done) ** (1 / len(sides))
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
