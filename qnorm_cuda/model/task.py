"""What the model is for: its labels, how its outputs are read, and the log of its loss."""

import abc
import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..messages import require_choice
from ..ops import Backend
from ..ops.classes import log_ce
from .labels import read_labels, top_class
from .outputs import (
    OutputKind,
    Squashed,
    as_returned,
    could_be_probabilities,
    find_scores,
    lie_in_unit_interval,
    logits_of,
)
from .state import observed
from .trees import map_tensors

LossFunction = Callable[[Any, Tensor], Tensor]

LEAST_SLACK = 1e-4  # a divergence or a cosine distance can round this far below 0


class Task(abc.ABC):
    """Scores a model's outputs. It learns what they are from the first that `logits` is given.

    Attributes:
        y: The labels of all the call's examples.
        classes: Each example's class, or None unless the model is a classifier.
        width: How many classes it then has.
        is_fused: Whether the loss is cross-entropy with one true class, which has a kernel.
    """

    host_only = ("y", "classes")  # a step has its own batch's

    def __init__(self, y: Tensor, kind: OutputKind, backend: Backend) -> None:
        require_choice("outputs", kind, ("logits", "probabilities"))
        is_integer = not y.is_floating_point() and y.dtype != torch.bool
        self.y = y.to(torch.int64 if is_integer else y.dtype, copy=True)
        self.kind, self.backend = kind, backend
        self.classes: Tensor | None = None
        self.width, self.is_fused, self.is_inspected = 0, False, False
        self.may_read_probabilities = kind == "probabilities"

    def logits(self, outputs: Any, rows: int) -> Tensor | None:
        """(rows, width), or None unless the model is a classifier."""
        if not self.is_inspected:
            with torch.no_grad():
                self._inspect(outputs, rows)
            self.is_inspected = True
        return logits_of(outputs, rows, self.kind) if self.width else None

    @abc.abstractmethod
    def log_loss(self, outputs: Any, logits: Tensor | None, y: Tensor) -> Tensor:
        """(rows,), and differentiable."""

    @abc.abstractmethod
    def _inspect(self, outputs: Any, rows: int) -> None:
        """Checks every label against the model's outputs, before any real work is done."""

    def attach(self, y: Tensor) -> None:
        """Takes the labels again, with their gradient."""
        self.y = y.to(self.y.device)

    def may_go_flat(self, outputs: Any, y: Tensor) -> bool:
        """Whether a loss of 0 at these outputs may hide a gradient, by rounding or by a hinge."""
        return self.kind == "probabilities"

    def follow_underflow(self, objective: Tensor, gradient: Tensor) -> None:  # noqa: B027
        """Mends the (B, K) objective and its gradient in place, where the loss rounded to 0."""

    def check_losses(self) -> None:  # noqa: B027 (cross-entropy is always valid)
        """Raises if a loss so far was invalid. It waits for the device, so no step calls it."""


class CrossEntropy(Task):
    """Classification, with a class index or a row of probabilities for each example."""

    def __init__(self, y: Tensor, kind: OutputKind, backend: Backend) -> None:
        super().__init__(y, kind, backend)
        # A step that is laid out before the first forward must match one laid out after it.
        self.is_fused = y.numel() == len(y)

    def _inspect(self, outputs: Any, rows: int) -> None:
        scores = find_scores(outputs, rows)
        reads_probabilities = self.kind == "probabilities" and not isinstance(outputs, Squashed)
        if reads_probabilities and not could_be_probabilities(scores):
            raise ValueError(
                f"outputs='probabilities', but the model returns values from {scores.min():.3g} "
                f"to {scores.max():.3g} that are not probabilities: leave the option out for logits"
            )
        self.width = max(scores.shape[1], 2)
        self.y = read_labels(self.y, self.width)
        self.classes, self.is_fused = top_class(self.y), self.y.dim() == 1

    def attach(self, y: Tensor) -> None:
        y = y.to(self.y.device)
        self.y = read_labels(y, self.width) if self.is_inspected else y

    def log_loss(self, outputs: Any, logits: Tensor | None, y: Tensor) -> Tensor:
        assert logits is not None
        logits = logits.to(y.device)
        if self.is_fused:
            return log_ce(self.backend, logits, y)
        # The predicted class's loss plus a sum of logit gaps: no term is negative or cancels.
        top, predicted = logits.max(1, keepdim=True)
        gaps = (y * (top - logits).masked_fill(y == 0, 0)).sum(1).to(logits.dtype)
        own = log_ce(self.backend, logits, predicted[:, 0]) + y.sum(1).log().to(logits.dtype)
        return own.logaddexp(safe_log(gaps))


class OwnLoss(Task):
    """The user's loss. The model still counts as a classifier if `y` holds its class indices."""

    def __init__(self, loss: LossFunction, y: Tensor, kind: OutputKind, backend: Backend) -> None:
        super().__init__(y, kind, backend)
        if not callable(loss):
            raise TypeError(f"loss must be a function (outputs, y) -> (B,), got {loss!r}")
        self.function, self._least = loss, torch.zeros((), device=y.device)

    def _inspect(self, outputs: Any, rows: int) -> None:
        self.may_read_probabilities |= lie_in_unit_interval(as_returned(outputs))
        if not self.y.is_floating_point():
            with contextlib.suppress(ValueError):  # a user's loss need not be about classes
                width = max(find_scores(outputs, rows).shape[1], 2)
                self.classes, self.width = top_class(read_labels(self.y, width)), width

    def may_go_flat(self, outputs: Any, y: Tensor) -> bool:
        """A hinge that is 0 here is not 0 for the opposite outputs. A constant loss is."""
        opposite = map_tensors(
            lambda t: 1 - t if t.is_floating_point() else t, as_returned(outputs)
        )
        try:
            return bool((self.function(opposite, y) != 0).any())
        except (RuntimeError, ValueError, AssertionError):
            return True  # it objects to those outputs, so it reads them

    def log_loss(self, outputs: Any, logits: Tensor | None, y: Tensor) -> Tensor:
        try:
            loss, rows = observed(self.function, as_returned(outputs), y), len(y)
        except Exception as error:
            error.add_note(
                f"The loss was given {len(y)} rows. The estimators stack draws and split batches, "
                "so it must take each example's data from y, or from what extra= gives the model."
            )
            raise
        if not isinstance(loss, Tensor) or loss.numel() != rows or loss.dim() > 2:
            got = tuple(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            cure = "with torch's losses use reduction='none'"
            if got[:1] == (rows,):
                cure = "sum it over its last dimension, or all but the first: .flatten(1).sum(1)"
            raise ValueError(
                f"loss must return one value an example, shape ({rows},), got {got}; {cure}"
            )
        slack = max(LEAST_SLACK, 4 * torch.finfo(loss.dtype).eps if loss.is_floating_point() else 0)
        loss = loss.reshape(rows).to(torch.promote_types(loss.dtype, torch.float32))
        least = loss.detach().nan_to_num().min().to(self._least)
        self._least.clamp_max_(least.where(least < -slack, 0))
        return safe_log(loss)

    def follow_underflow(self, objective: Tensor, gradient: Tensor) -> None:
        """A loss of 0 may still have a gradient, whose size then stands in for the loss itself."""
        size = torch.linalg.vector_norm(gradient, math.inf, dim=-1)
        rounded = (objective == -math.inf) & (size > 0) & size.isfinite()
        gradient.div_(size.where(rounded, 1)[..., None])
        objective.copy_(size.log().where(rounded, objective))

    def check_losses(self) -> None:
        if self._least < 0:
            raise ValueError(
                f"loss returned {self._least:.3g}, but it must be non-negative: pass the loss "
                "itself, not its log or a signed margin"
            )


def safe_log(loss: Tensor) -> Tensor:
    """Where the loss is zero, this is -inf and its gradient is that of the loss itself."""
    zero = loss <= 0
    return torch.where(zero, loss - math.inf, loss.masked_fill(zero, 1).log())
