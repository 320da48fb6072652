"""Training draws from tilts that go on from where each example's last step left them.

A few passes cannot fit a tilt from nothing, but they can keep one in step with the weights. ATTA
(Zheng et al., 2020) does the same with an attack's perturbation.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..model.problem import Problem
from ..ops.kept import follow_gradient
from ..ops.tiles import per_tile
from ..questions.qnorm import QNorm
from .method import Draws

MEMORY = 1 / 3  # the share of a slope that outlasts one call's steps
# The most root mean square of the tilts that the search draws from, at its first step and its last.
# With steep ones alone, a network learns to hide its gradient at their corners: on MNIST, the
# search then found a fiftieth of the loss. With gentle ones alone, it can learn to mislead those.
FIRST_STEEPNESS, LAST_STEEPNESS = 2, 20
STEEPEST_Q = 1e5  # stands in for any larger q


class KeptFit:
    """One tilt an example: q times its (B, P) slope, the running mean of the log-loss's gradient.

    A slope does not depend on q or on the ball's size, so those may change as training goes on.
    """

    def __init__(self, problem: Problem, question: QNorm, slopes: Tensor, steps: int) -> None:
        self.region, self.q = problem.region, min(question.temperature, STEEPEST_Q)
        self.slopes = slopes.to(problem.x, copy=True)[:, None]
        self._position, self._squares = torch.empty_like(self.slopes), per_tile(self.slopes)
        self._ones = self.slopes.new_ones(len(problem), 1)
        self._rate = (1 - MEMORY ** (1 / (steps + 1))) * self._ones
        unlimited = torch.full_like(self._squares, math.inf)
        for steepness in np.geomspace(FIRST_STEEPNESS, LAST_STEEPNESS, steps):
            longest = float(steepness) * math.sqrt(self.slopes.shape[2])
            self._draw(problem, self._tilts().renorm(2, 0, longest))
            gradient = problem(self._position, gradient=True).gradient
            self._follow(self._squares, gradient, self._clipping(gradient), unlimited)
        self._draw(problem, tilts := self._tilts())
        by_tile = per_tile(self.slopes[:, None])
        self.region.tilt_log_density(tilts=tilts, position=self._position, log_density=by_tile)
        self.draws = Draws(problem.inputs_at(self._position), by_tile.sum((1, 3)).to(self.slopes))

    def learn(self, gradient: Tensor, weight: Tensor) -> None:
        """One more step, by the gradient in the draws' inputs of `weight` times their log-loss.

        Under batch norm, that of an example with little weight is mostly the other examples'. So it
        counts for less where it is larger than the search's.
        """
        gradient = self.region.pull_back(self._position, gradient.contiguous())
        self._follow(torch.empty_like(self._squares), gradient, weight.contiguous(), self._squares)

    def _tilts(self) -> Tensor:
        return self.region.steep_tilt_of(self.q * self.slopes)

    def _draw(self, problem: Problem, tilts: Tensor) -> None:
        first = torch.zeros_like(self._ones, dtype=torch.int64)
        choice = {"component": first, "counter": problem.streams.take(1), "point": first}
        self.region.tilt_draw(position=self._position, tilts=tilts, **choice, points=1)

    def _clipping(self, gradient: Tensor) -> Tensor:
        """What to divide a gradient by, where no wall stops a draw from leaping far past its goal.

        A shift of √q costs log Z_q a half.
        """
        if self.region.is_bounded:
            return self._ones
        longest = 2 * self.slopes.norm(dim=2) + 2 / math.sqrt(self.q)
        return (gradient.norm(dim=2) / longest).clamp_min(1)

    def _follow(self, squares: Tensor, gradient: Tensor, weight: Tensor, usual: Tensor) -> None:
        backend = self.region.backend
        follow_gradient(backend, self.slopes, squares, gradient, weight, self._rate, usual)
