"""Projected gradient ascent, for the worst case."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..messages import MOST_PASSES, require_count
from ..model.probe import CLEAN_PASSES
from ..model.problem import Problem, Scores
from ..model.rivals import Hits
from ..model.state import Scratch
from ..perturbations.region import Region
from ..questions.qnorm import QNorm
from ..questions.question import Outcome
from .method import Method

REACH = 2.5  # all the steps together cover this many radii, as in Madry et al.


@dataclass(frozen=True)
class Pgd(Method[QNorm]):
    """The textbook attack: every iterate is projected, and every iterate counts."""

    steps: int
    restarts: int = 1

    def __post_init__(self) -> None:
        require_count("steps", self.steps, 1)
        require_count("restarts", self.restarts, 1)
        require_count("steps × restarts", self.steps * self.restarts, 1, MOST_PASSES)

    def passes(self, questions: int, uses_gradient: bool) -> float:
        return CLEAN_PASSES + self.restarts * (self.steps + 0.5)

    def run(self, problem: Problem, questions: Sequence[QNorm]) -> list[Outcome]:
        problem = problem.for_ascent()
        verdicts = [verdict for verdict in self._verdicts(problem) if verdict is not None]
        diagnostics = {"robust": torch.stack(verdicts).all(0)} if verdicts else {}
        return [Outcome(problem.worst.log_loss.clone(), diagnostics=diagnostics)]

    def _verdicts(self, problem: Problem) -> list[Tensor | None]:
        verdicts = [always_right(problem, problem.remember_clean())]
        for stack in problem.stacks(self.restarts):
            with problem.searching() as rough:
                hits = None if rough else problem.hits(stack)
                last = ascend(problem, problem.draw(stack), self.steps, hits)
            verdicts.append(always_right(problem, problem(last), hits, self.steps if hits else 0))
            if rough:
                verdicts.append(always_right(problem, problem(rough.point[:, None])))
        return verdicts


class ReleasedPgd(Pgd):
    """The authors' code: the model sees a clamped point, but the point itself is not projected.

    A pixel that leaves the bounds gets no gradient and stays there. Only last iterates count, and
    they reach the model unclamped.
    """

    def _verdicts(self, problem: Problem) -> list[Tensor | None]:
        (ball, bounds), verdicts = problem.region.without_bounds(problem.x), []
        for stack in problem.stacks(self.restarts):
            position = ball.draw(problem.streams.take(stack))
            ascent = Ascent(problem, position, ball, ball.stride(REACH / self.steps), bounds=bounds)
            with problem.searching():
                problem.repeat(Ascent.step_as_released, ascent, self.steps)
            verdicts.append(always_right(problem, problem(position)))
        return verdicts


def always_right(
    problem: Problem, last: Scores, hits: Hits | None = None, earlier: int = 0
) -> Tensor | None:
    """(B,): whether a classifier was right at `last`, and at the earlier points in `hits`."""
    if not (hits := hits or problem.hits(last.logits.shape[1])):
        return None
    hits.add(last.logits)
    return (hits.count == earlier + 1).all(1)


def ascended_draw(problem: Problem, steps: int) -> Tensor:
    """For training: the (B, 1, D) inputs that ascent reaches from one random start."""
    problem = problem.for_ascent()
    return problem.inputs_at(ascend(problem, problem.draw(1), steps))


def ascend(problem: Problem, position: Tensor, steps: int, hits: Hits | None = None) -> Tensor:
    """Steps from (B, K, P) starts. Returns the last iterate, which the model has not seen."""
    if not steps:
        return position
    region = problem.region
    inner = region.inside_bounds(problem.model.input_dtype)
    ascent = Ascent(problem, position, inner, region.stride(REACH / steps), hits)
    problem.repeat(Ascent.step, ascent, steps - 1)
    gradient = ascent.gradient()
    position = region.release(position, inner)
    region.ascent_step(position=position, gradient=gradient, stride=ascent.stride)
    return position


@dataclass
class Ascent:
    problem: Problem
    position: Tensor
    walls: Region
    stride: Tensor
    hits: Hits | None = None
    bounds: tuple[Tensor, ...] = ()
    scratch: Scratch = field(default_factory=Scratch)

    def gradient(self) -> Tensor:
        found = self.problem(self.position, self.scratch, gradient=True)
        if self.hits:
            self.hits.add(found.logits)
        return found.gradient

    def step(self) -> None:
        self.walls.ascent_step(position=self.position, gradient=self.gradient(), stride=self.stride)

    def step_as_released(self) -> None:
        """The model sees the point clamped to the bounds, and clamped coordinates stay put."""
        lowest, highest = (side[:, None] for side in self.bounds)
        seen = torch.clamp(self.position, lowest, highest, out=self.scratch("seen", self.position))
        found = self.problem(seen, self.scratch, gradient=True, remember=False)
        gradient = seen.eq_(self.position).mul_(found.gradient)
        self.walls.ascent_step(position=self.position, gradient=gradient, stride=self.stride)
