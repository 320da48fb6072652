"""What a method must offer."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

from torch import Tensor

from ..model.problem import Problem
from ..ops import Backend
from ..ops.qnorm import LogQNorm
from ..questions.qnorm import QNorm
from ..questions.question import Outcome, Question

Q = TypeVar("Q", bound=Question)

OVERHEAD = 2  # passes: the check of the model, and a last look at the worst input


class Method(abc.ABC, Generic[Q]):
    """A way to answer questions. Its fields are its settings, and it keeps no state."""

    has_stderr: ClassVar[bool] = False
    searches: ClassVar[bool] = True  # whether some of its passes only guide the rest

    @abc.abstractmethod
    def passes(self, questions: int, uses_gradient: bool) -> float:
        """The most that so many questions cost an example, with the check of the model."""

    @abc.abstractmethod
    def run(self, problem: Problem, questions: Sequence[Q]) -> list[Outcome]:
        """An outcome for each question, in their order."""

    def check(self, uses_gradient: bool) -> None:
        """Raises if the settings make no sense for this kind of problem."""

    def advice(self) -> dict[str, str]:
        """For each flag that is worth a warning, the end of the sentence "2 of 8 examples ..."."""
        return {}


def by_case(
    problem: Problem, *cases: tuple[Tensor, Callable[[Problem, Tensor], Outcome]]
) -> Outcome:
    """Answers each example in the one way whose (B,) mask holds it. A way is told its rows.

    Each way has random numbers of its own, so no example depends on which the others took.
    """
    places, outcomes = [], []
    for mask, answer in cases:
        streams, rows = problem.streams.branch(), mask.nonzero()[:, 0]
        if len(rows):
            with problem.only(rows, streams) as part:
                places.append(rows)
                outcomes.append(answer(part, rows))
    return outcomes[0] if len(outcomes) == 1 else Outcome.interleaved(outcomes, places)


class Draws(NamedTuple):
    """The inputs that a training step is taken on."""

    inputs: Tensor  # (B, K, D)
    log_density: Tensor  # (B, K): of whatever drew them, over the perturbation's own

    @classmethod
    def unweighted(cls, inputs: Tensor) -> "Draws":
        return cls(inputs, inputs.new_zeros(inputs.shape[:2]))


class TrainingMethod(Method[QNorm]):
    """A method that `QNormLoss` can use too."""

    samples_with_model: ClassVar[bool] = True

    @abc.abstractmethod
    def training_draws(self, problem: Problem, question: QNorm) -> Draws: ...

    def training_value(
        self, backend: Backend, question: QNorm, log_loss: Tensor, log_density: Tensor
    ) -> Tensor:
        """Each example's differentiable value, from the (B, K) log-losses of its draws."""
        residual = question.residual(log_loss, log_density)
        is_alone = residual.shape[1] == 1
        log_value = residual[:, 0] if is_alone else LogQNorm.apply(residual, question.temperature)
        # A NaN has already reached the weights' gradient, so it must not be hidden.
        return log_value.exp().masked_fill(log_loss.isnan().any(1), math.nan)
