"""The step rule that needs no gradient: short Metropolis-Hastings walks in the unit cube."""

import math

import torch
from torch import Tensor

from ...model.problem import Problem
from ...model.state import Scratch
from ...ops.elite import merge_elite, restart_walks
from ..chains import RandomWalk
from ..plan import Plan, Round
from ..search import Candidates, Rule

ELITE = 32
MOVES = 2  # between two restarts of a walk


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


class Walking(Rule):
    """A candidate is a point. The rule keeps them itself, since every move may add one."""

    def __init__(self, problem: Problem, elite: Elite, q: float, chains: int) -> None:
        self.problem, self.elite = problem, elite
        start = elite.cube[:, :chains], elite.score[:, :chains]
        counter, self.counter = problem.streams.take(chains), problem.streams.take(chains)
        self.walk = RandomWalk(problem, *start, torch.zeros_like(start[0]), counter)
        self.reach = start[0].new_ones(start[1].shape)
        self.power = start[1].new_full([len(problem)], q)
        self.survivors = counter.new_empty(2)

    def start(self, numbers: range, plan: Plan) -> Candidates:
        """The starts are the draws that the elite has seen."""
        return self._candidates()

    def improve(self, field: Candidates, this: Round) -> Candidates:
        """The round's steps are shared out among all the chains."""
        steps = this.count * this.steps // self.reach.shape[1]
        self.survivors.fill_(this.count)
        self.problem.repeat(Walking.step, self, steps)
        return self._candidates()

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
            starts=self.survivors,
            moves=MOVES,
        )
        walk.propose()
        for _ in range(MOVES):
            tried, score = walk.score()
            elite.add(tried, score)
            walk.judge_and_propose(score)

    def _candidates(self) -> Candidates:
        return Candidates.new(self.elite.cube, self.elite.score)._replace(value=self.elite.score)
