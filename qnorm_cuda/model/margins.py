"""The task of making a classifier wrong, in place of that of raising its loss."""

from typing import Any

from torch import Tensor

from ..ops.classes import lead_of
from .task import Task


class Margins(Task):
    """Its "log-loss" is the lead of the best wrong class, which is positive where the model errs.

    Margins are linear in the logits, so no scale of those can flatten their gradient.
    """

    def __init__(self, classifier: Task) -> None:
        assert classifier.classes is not None
        super().__init__(classifier.classes, classifier.kind, classifier.backend)
        self.classes, self.width = self.y, classifier.width
        self.is_fused = self.is_inspected = True

    def log_loss(self, outputs: Any, logits: Tensor | None, y: Tensor) -> Tensor:
        assert logits is not None
        return lead_of(logits, y)[0]

    def _inspect(self, outputs: Any, rows: int) -> None:
        """The classifier's own task has done it."""
