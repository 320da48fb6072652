"""What a question must offer, and the form of its answer."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from torch import Tensor

from ..model.problem import Problem, Scores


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


class Question(abc.ABC):
    """A figure of the loss's distribution. Each family adds what its methods need."""

    is_loss: ClassVar[bool] = True  # whether the answer is a loss, and not a probability

    @staticmethod
    @abc.abstractmethod
    def tally(problem: Problem, questions: Sequence[Any], draws: int) -> Tally:
        """For all of a call's questions at once, since they are of one family."""
