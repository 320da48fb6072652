"""The differentiable log of a loss: cross-entropy, or the user's own."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..messages import require_choice, warn
from ..ops import Backend
from ..ops.cross_entropy import log_ce
from .labels import read_labels, top_class
from .outputs import (
    OutputKind,
    could_be_probabilities,
    find_scores,
    lie_in_unit_interval,
    look_like_probabilities,
    to_logits,
)

LossFunction = Callable[[Any, Tensor], Tensor]


def safe_log(loss: Tensor) -> Tensor:
    """-inf with a zero gradient where the loss is zero."""
    zero = loss == 0
    return loss.masked_fill(zero, 1).log().masked_fill(zero, -math.inf)


class LogLoss:
    """Scores a model's outputs. `inspect` must see them once before anything else is called."""

    def __init__(
        self, function: LossFunction | None, y: Tensor, kind: OutputKind, backend: Backend
    ) -> None:
        require_choice("outputs", kind, ("logits", "probabilities"))
        if function is not None and not callable(function):
            raise TypeError(f"loss must be a function (outputs, y) -> (B,), got {function!r}")
        self.function, self.kind, self.backend = function, kind, backend
        is_integer = not y.is_floating_point() and y.dtype != torch.bool
        self.y = y.to(torch.int64 if is_integer else y.dtype, copy=True)
        self.classes: Tensor | None = None  # each example's class, if the model is a classifier
        self._least = torch.zeros((), device=y.device)
        self.width = 0  # how many classes it then has
        self.may_read_probabilities = kind == "probabilities"
        self.inspected = False

    def inspect(self, outputs: Any, rows: int) -> None:
        """Checks every label against the model's classes, before any real work is done."""
        if not self.inspected:
            self._inspect(outputs, rows)

    @torch.no_grad()
    def _inspect(self, outputs: Any, rows: int) -> None:
        if self.function is None:
            scores = find_scores(outputs, rows)
            self._check_kind(scores)
            self.width = max(scores.shape[1], 2)
            self.y = read_labels(self.y, self.width)
            self.classes = top_class(self.y)
        elif not self.y.is_floating_point():
            try:
                width = max(find_scores(outputs, rows).shape[1], 2)
                self.classes, self.width = top_class(read_labels(self.y, width)), width
            except ValueError:
                self.classes = None  # a user's loss need not be about classes
        if self.function is not None and lie_in_unit_interval(outputs):
            self.may_read_probabilities = True
        self.inspected = True

    def _check_kind(self, scores: Tensor) -> None:
        if self.kind == "logits" and look_like_probabilities(scores):
            warn(
                "The model's outputs look like probabilities, but are read as logits. If it ends "
                "in a softmax or sigmoid, pass outputs='probabilities' or remove that layer."
            )
        if self.kind == "probabilities" and not could_be_probabilities(scores):
            raise ValueError(
                f"outputs='probabilities', but the model returns values from {scores.min():.3g} "
                f"to {scores.max():.3g} that are not probabilities: leave the option out for logits"
            )

    def logits(self, outputs: Any, rows: int) -> Tensor | None:
        if self.classes is None:
            return None
        return to_logits(find_scores(outputs, rows), self.kind).to(self.classes.device)

    def __call__(self, outputs: Any, logits: Tensor | None, y: Tensor) -> Tensor:
        if self.function is not None:
            return self._log_of(self.function(outputs, y), len(y))
        assert logits is not None
        return log_ce(self.backend, logits, y) if y.dim() == 1 else self._soft(logits, y)

    @property
    def is_plain(self) -> bool:
        """Whether this is cross-entropy with one true class."""
        return self.function is None and self.y.dim() == 1

    def _soft(self, logits: Tensor, weights: Tensor) -> Tensor:
        """The predicted class's loss plus a sum of logit gaps: no term is negative or cancels."""
        top, predicted = logits.max(1, keepdim=True)
        gaps = (weights * (top - logits).masked_fill(weights == 0, 0)).sum(1).to(logits.dtype)
        own = log_ce(self.backend, logits, predicted[:, 0]) + weights.sum(1).log().to(logits.dtype)
        return own.logaddexp(safe_log(gaps))

    def _log_of(self, loss: Any, rows: int) -> Tensor:
        if not isinstance(loss, Tensor) or loss.numel() != rows or loss.dim() > 2:
            got = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(
                f"loss must return one value an example, shape ({rows},), got {got}; "
                "with torch's losses use reduction='none'"
            )
        loss = loss.reshape(rows).to(torch.promote_types(loss.dtype, torch.float32))
        self._least.clamp_max_(loss.detach().nan_to_num().min().to(self._least))
        return safe_log(loss)

    def require_non_negative(self) -> None:
        """Apart from the calls, so that a sampler's loop never waits for the device."""
        if self._least < 0:
            raise ValueError(
                f"loss returned {self._least:.3g}, but it must be non-negative: pass the loss "
                "itself, not its log or a signed margin"
            )
