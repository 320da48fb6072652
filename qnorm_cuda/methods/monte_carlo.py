"""Plain Monte Carlo."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..messages import MOST_PASSES, require_count
from ..model.probe import CLEAN_PASSES
from ..model.problem import Problem
from ..model.record import share
from ..model.state import Scratch
from ..ops.random import next_streams
from ..questions.question import Outcome, Question, Tally
from .method import Draws, TrainingMethod


@dataclass(frozen=True)
class MonteCarlo(TrainingMethod):
    """`m` independent draws an example, which serve every question. It needs no gradient."""

    m: int = 10

    has_stderr = True
    searches = samples_with_model = False

    def __post_init__(self) -> None:
        require_count("m", self.m, 1, MOST_PASSES)

    def passes(self, questions: int, uses_gradient: bool) -> float:
        return CLEAN_PASSES + self.m / 2

    def run(self, problem: Problem, questions: Sequence[Question]) -> list[Outcome]:
        tally = questions[0].tally(problem, questions, self.m)
        correct = problem.x.new_zeros(len(problem), dtype=torch.int64)
        for stack, times in problem.model.batching.stacks(self.m, len(problem)):
            counter = problem.streams.take(stack, times)
            hits = correct.new_zeros(len(problem), stack)
            problem.repeat(PlainDraws.step, PlainDraws(problem, counter, tally, hits), times)
            correct += hits.sum(1)
        outcomes = tally.outcomes(self.m)
        for outcome in outcomes if problem.classes is not None else ():
            outcome.diagnostics["accuracy"] = share(correct, self.m).to(problem.x)
        return outcomes

    def training_draws(self, problem: Problem, question: Question) -> Draws:
        return Draws.unweighted(problem.inputs_at(problem.draw(self.m)))


@dataclass
class PlainDraws:
    problem: Problem
    counter: Tensor
    tally: Tally
    hits: Tensor  # how often a classifier was right, for each row
    scratch: Scratch = field(default_factory=Scratch)

    def step(self) -> None:
        region, count = self.problem.region, self.counter.shape[1]
        points = self.scratch.once("points", lambda: region.new_points(count))
        found = self.problem(region.draw(self.counter, points), self.scratch)
        next_streams(self.counter)
        self.tally.add(found)
        self.hits.add_(found.is_right)
