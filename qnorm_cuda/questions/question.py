"""What a question must offer, and the form of its answer."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from torch import Tensor

from ..model.problem import Problem, Scores
from ..ops.qnorm import RunningQNorm


@dataclass
class Outcome:
    """One question's answer on one batch. Every tensor has shape (B,)."""

    log_value: Tensor
    stderr: Tensor | None = None
    flags: dict[str, Tensor] = field(default_factory=dict)
    diagnostics: dict[str, Tensor] = field(default_factory=dict)


class Tally(Protocol):
    """Answers several questions from one stream of plain draws, in constant memory."""

    def add(self, scores: Scores) -> None: ...

    def outcomes(self, draws: int) -> list[Outcome]: ...


@dataclass(frozen=True)
class Question(abc.ABC):
    """A figure that describes how the loss is distributed.

    Attributes:
        temperature: Samplers are drawn to the perturbation's density times loss^temperature. The
            questions of a call are answered from the mildest up, so that each can use the last.
        is_mean: Whether the answer is a weighted mean over draws. If not, it is the most extreme
            that any pass met, and a method spends its passes on the search alone.
    """

    temperature: float

    is_mean: ClassVar[bool] = True

    @abc.abstractmethod
    def residual(self, log_loss: Tensor, log_density: Tensor) -> Tensor:
        """What one draw from a proposal of this density estimates the answer's log to be."""

    @abc.abstractmethod
    def sums(self, problem: Problem, replicates: int = 1) -> RunningQNorm:
        """Turns a stream of residuals into an estimate, for each example and replicate."""

    @abc.abstractmethod
    def pool(self, problem: Problem, replicates: Tensor) -> Outcome:
        """The answer and its standard error, from (B, n) independent estimates."""

    @staticmethod
    @abc.abstractmethod
    def tally(problem: Problem, questions: Sequence["Question"]) -> Tally:
        """For all of a call's questions at once, since they are of one family."""
