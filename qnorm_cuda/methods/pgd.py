"""Projected gradient ascent, for the worst case."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..messages import MOST_PASSES, require_count
from ..model.probe import CLEAN_PASSES
from ..model.problem import Problem
from ..model.state import Scratch
from ..ops.classes import lead_of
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
        verdicts = torch.cat(self._verdicts(problem), dim=1)
        diagnostics = {} if problem.classes is None else {"robust": verdicts.bool().all(1)}
        return [Outcome(problem.worst.log_loss.clone(), diagnostics=diagnostics)]

    def _verdicts(self, problem: Problem) -> list[Tensor]:
        """Each (B, K), and 0 where a classifier was wrong at an iterate that counts."""
        clean, verdicts = problem.remember_clean(), []
        if problem.classes is not None:
            verdicts.append(lead_of(clean.logits[:, 0], problem.classes)[0][:, None] <= 0)
        for stack in problem.stacks(self.restarts):
            stayed_right = problem.streams.index.new_ones(len(problem), stack)
            with problem.searching() as rough:
                last = ascend(problem, problem.draw(stack), self.steps, stayed_right)
            verdicts.append(problem(last).is_right)
            verdicts.append(problem(rough.point[:, None]).is_right if rough else stayed_right)
        return verdicts


class ReleasedPgd(Pgd):
    """The authors' code: the model sees a clamped point, but the point itself is not projected.

    A pixel that leaves the bounds gets no gradient and stays there. Only last iterates count, and
    they reach the model unclamped.
    """

    def _verdicts(self, problem: Problem) -> list[Tensor]:
        ball, verdicts = problem.region.without_bounds(problem.x), []
        for stack in problem.stacks(self.restarts):
            position = ball.draw(problem.streams.take(stack))
            ascent = Ascent(problem, position, ball, ball.stride(REACH / self.steps))
            with problem.searching():
                problem.repeat(Ascent.step_as_released, ascent, self.steps)
            verdicts.append(problem(position).is_right)
        return verdicts


def ascended_draw(problem: Problem, steps: int) -> Tensor:
    """For training: the (B, 1, D) inputs that ascent reaches from one random start."""
    problem = problem.for_ascent()
    return problem.inputs_at(ascend(problem, problem.draw(1), steps))


def ascend(
    problem: Problem, position: Tensor, steps: int, stayed_right: Tensor | None = None
) -> Tensor:
    """Steps from (B, K, P) starts. Returns the last iterate, which the model has not seen."""
    if not steps:
        return position
    region = problem.region
    inner = region.inside_bounds(problem.model.input_dtype)
    ascent = Ascent(problem, position, inner, region.stride(REACH / steps), stayed_right)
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
    stayed_right: Tensor | None = None
    scratch: Scratch = field(default_factory=Scratch)

    def gradient(self) -> Tensor:
        found = self.problem(self.position, self.scratch, gradient=True)
        if self.stayed_right is not None:
            self.stayed_right.mul_(found.is_right)
        return found.gradient

    def step(self) -> None:
        self.walls.ascent_step(position=self.position, gradient=self.gradient(), stride=self.stride)

    def step_as_released(self) -> None:
        """The model sees the point clamped to the bounds, and clamped coordinates stay put."""
        lowest, highest = (side[:, None] for side in self.walls.outermost())
        seen = torch.clamp(self.position, lowest, highest, out=self.scratch("seen", self.position))
        found = self.problem(seen, self.scratch, gradient=True, remember=False)
        gradient = seen.eq_(self.position).mul_(found.gradient)
        self.walls.ascent_step(position=self.position, gradient=gradient, stride=self.stride)
