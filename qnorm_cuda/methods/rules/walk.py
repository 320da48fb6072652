"""The step rule that needs no gradient: short Metropolis-Hastings walks in the unit cube."""

import itertools
import math

import torch
from torch import Tensor

from ...model.problem import Problem
from ...model.state import Scratch
from ...ops.elite import merge_elite, restart_walks
from ..chains import RandomWalk
from ..plan import MOVES, Plan, Round
from ..search import Candidates, Rule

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

    def candidates(self) -> Candidates:
        return Candidates.new(self.cube, self.score)._replace(value=self.score)


class Walking(Rule):
    """A candidate is a point. The kernels select and merge them at every move, in the elite."""

    keeps_dropped = False

    def __init__(self, problem: Problem, elite: Elite, q: float, plan: Plan) -> None:
        self.problem, self.elite, chains = problem, elite, plan.walkers
        cube, score = elite.cube[:, :chains], elite.score[:, :chains]
        counter, self.counter = problem.streams.take(chains), problem.streams.take(chains)
        self.walk = RandomWalk(problem, cube, score, torch.zeros_like(cube), counter)
        self.reach, self.power = cube.new_ones(score.shape), score.new_full([len(problem)], q)
        survivors = [[each.candidates] * self._restarts(each) for each in plan.rounds]
        self.starts = counter.new_tensor(list(itertools.chain(*survivors)))

    def start(self, numbers: range, plan: Plan) -> Candidates:
        """The starts are the draws that the elite has seen."""
        return self.elite.candidates()

    def merged(self, field: Candidates) -> Candidates:
        return field

    def select(self, field: Candidates, this: Round) -> tuple[Candidates, Candidates]:
        return field, field

    def improve(self, field: Candidates, this: Round) -> Candidates:
        self.problem.repeat(Walking.step, self, self._restarts(this))
        return field

    def _restarts(self, this: Round) -> int:
        """The survivors share out all the chains, so their steps add up."""
        return this.candidates * this.steps // (self.reach.shape[1] * MOVES)

    def step(self) -> None:
        """The chains start afresh from the best of the elite, and add to it."""
        elite, walk, state = self.elite, self.walk, self.walk.state
        restart_walks(
            elite.backend,
            log_loss=state.log_loss,
            cube=state.cube,
            proposal=state.proposal,
            accepted=state.accepted,
            temperature=state.temperature,
            step_size=state.step_size,
            reach=self.reach,
            counter=self.counter,
            level=elite.score,
            elite=elite.cube,
            power=self.power,
            starts=self.starts,
            moves=MOVES,
        )
        walk.propose()
        for _ in range(MOVES):
            tried, score = walk.score()
            elite.add(tried, score)
            walk.judge_and_propose(score)
