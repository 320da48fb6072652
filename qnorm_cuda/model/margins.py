"""The task of making a classifier wrong, in place of that of raising its loss."""

from typing import Any

import torch
from torch import Tensor

from ..ops.margin import class_margins
from .task import Task


class Margins(Task):
    """Its "log-loss" is the lead of the best wrong class, which is positive where the model errs.

    Margins are linear in the logits, so no scale of those can flatten their gradient.
    """

    def __init__(self, classifier: Task, dtype: torch.dtype) -> None:
        assert classifier.classes is not None
        super().__init__(classifier.classes, classifier.kind, classifier.backend)
        self.classes, self.width, self.dtype = self.y, classifier.width, dtype
        self.is_fused = self.is_inspected = True

    def logits(self, outputs: Any, rows: int) -> Tensor | None:
        logits = super().logits(outputs, rows)
        return None if logits is None else logits.to(self.dtype)

    def log_loss(self, outputs: Any, logits: Tensor | None, y: Tensor) -> Tensor:
        assert logits is not None
        lead, margin = logits.new_empty(2, len(y))
        any_rival, slope = torch.full_like(y, -1), torch.empty_like(logits)
        class_margins(self.backend, logits.contiguous(), y, any_rival, lead, margin, slope)
        return lead

    def _inspect(self, outputs: Any, rows: int) -> None:
        """The classifier's own task has done it."""
