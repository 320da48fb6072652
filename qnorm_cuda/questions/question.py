"""What a question must offer, and the form of its answer."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from ..model.problem import Problem, Scores


@dataclass
class Outcome:
    """One question's answer on one batch. Every tensor has shape (B,)."""

    log_value: Tensor
    stderr: Tensor | None = None
    flags: dict[str, Tensor] = field(default_factory=dict)
    diagnostics: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def interleaved(cls, parts: Sequence["Outcome"], places: Sequence[Tensor]) -> "Outcome":
        """From outcomes for the examples at these places. What one lacks is False or NaN there."""
        order = torch.cat(list(places)).argsort()

        def joined(each: list[dict[str, Any]]) -> dict[str, Tensor]:
            found = {}
            for name, like in {name: t for named in each for name, t in named.items()}.items():
                blank = math.nan if like.is_floating_point() else 0
                pieces = (
                    named.get(name, like.new_full(rows.shape, blank))
                    for named, rows in zip(each, places, strict=True)
                )
                found[name] = torch.cat(list(pieces))[order]
            return found

        return cls(
            **joined([{"log_value": part.log_value, "stderr": part.stderr} for part in parts]),
            flags=joined([part.flags for part in parts]),
            diagnostics=joined([part.diagnostics for part in parts]),
        )


class Block(NamedTuple):
    """Some draws from a proposal, as (B, replicates, n). The replicates are independent."""

    score: Tensor
    log_density: Tensor  # over the perturbation's own


class Tally(Protocol):
    """Answers several questions from one stream of plain draws, in constant memory."""

    def add(self, scores: Scores) -> None: ...

    def outcomes(self, draws: int) -> list[Outcome]: ...


class Question(abc.ABC):
    """A figure of the loss's distribution. Each family adds what its methods need."""

    is_loss: ClassVar[bool] = True  # whether the answer is a loss, and not a probability

    @abc.abstractmethod
    def tally(self, problem: Problem, questions: Sequence[Any], draws: int) -> Tally:
        """For all of a call's questions at once, since they are of one family."""
