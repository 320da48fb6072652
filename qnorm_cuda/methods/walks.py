"""The search that needs no gradient: short Metropolis-Hastings walks from the best points so far.

It is successive halving too, but the kernels select and merge the candidates, at every move.
"""

import math

from torch import Tensor

from ..model.problem import Problem
from ..model.state import Scratch
from ..ops.elite import merge_elite, restart_walks
from ..ops.walk import walk_step
from .chains import new_walk
from .plan import MOVES, WalkPlan

ELITE = 32


class Elite:
    """The (B, ELITE, P) highest points so far, best first, kept apart so as to cover many modes.

    An empty place has a score of -inf.
    """

    def __init__(self, problem: Problem) -> None:
        self.backend, self._scratch = problem.backend, Scratch()
        self.cube = problem.region.new_points(ELITE).fill_(0.5)
        self.score = problem.x.new_full((len(problem), ELITE), -math.inf)

    def add(self, cube: Tensor, score: Tensor) -> None:
        (examples, _, size), places = cube.shape, ELITE + ELITE // 2
        pool = self._scratch("pool", cube, (examples, places, size))
        levels = self._scratch("levels", score, (examples, 2, places))
        merge_elite(self.backend, self.score, self.cube, score, cube, pool, levels)


class Walks:
    """In each round the chains start afresh from the best of the elite, and add to it."""

    def __init__(self, problem: Problem, elite: Elite, q: float, plan: WalkPlan) -> None:
        self.problem, self.elite, self.scratch = problem, elite, Scratch()
        cube, score = elite.cube[:, : plan.walkers], elite.score[:, : plan.walkers]
        self.walk = new_walk(cube, score, problem.streams.take(plan.walkers))
        self.counter, self.reach = problem.streams.take(plan.walkers), cube.new_ones(score.shape)
        self.schedule = score.new_full([len(problem)], q), self.counter.new_tensor(plan.rounds)

    def step(self) -> None:
        elite, walk, backend = self.elite, self.walk, self.problem.backend
        state = walk, self.reach, self.counter, elite.score, elite.cube
        restart_walks(backend, *state, *self.schedule, MOVES)
        for _ in range(MOVES):
            score = self.problem(walk.proposal, self.scratch).log_loss
            elite.add(walk.proposal, score)
            walk_step(backend, walk, score)
