"""Training draws from tilts that go on from where each example's last step left them.

A few passes cannot fit a tilt from nothing, but they can keep one in step with the weights. ATTA
(Zheng et al., 2020) does the same with an attack's perturbation.
"""

import math

import torch
from torch import Tensor

from ..model.problem import Problem
from ..ops.kept import follow_gradient
from ..ops.tiles import per_tile
from ..questions.qnorm import QNorm
from .method import Draws

RATE = 0.5  # on held-out digits, 0.3 left Z_1000 3% higher and 0.15 left it 9% higher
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
        self._rate, unlimited = RATE * self._ones, torch.full_like(self._squares, math.inf)
        first = torch.zeros_like(self._ones, dtype=torch.int64)
        for step in range(steps + 1):
            draw = {
                "tilts": self.region.steep_tilt_of(self.q * self.slopes),
                "position": self._position,
            }
            counter = problem.streams.take(1)
            self.region.tilt_draw(**draw, component=first, counter=counter, point=first, points=1)
            if step < steps:
                gradient = problem(self._position, gradient=True).gradient
                self._follow(self._squares, gradient, self._clipping(gradient), unlimited)
        by_tile = per_tile(self.slopes[:, None])
        self.region.tilt_log_density(**draw, log_density=by_tile)
        self.draws = Draws(problem.inputs_at(self._position), by_tile.sum((1, 3)).to(self.slopes))

    def learn(self, gradient: Tensor, weight: Tensor) -> None:
        """One more step, by the gradient in the draws' inputs of `weight` times their log-loss.

        Under batch norm, that of an example with little weight is mostly the other examples'. So it
        counts for less where it is larger than the search's.
        """
        gradient = self.region.pull_back(self._position, gradient.contiguous())
        self._follow(torch.empty_like(self._squares), gradient, weight.contiguous(), self._squares)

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
