"""What every perturbation gives the estimators, once it is placed around a batch."""

from typing import Protocol

from torch import Tensor

from ..target.evaluator import Answer, Evaluator


class Region(Protocol):
    def sample(self, evaluate: Evaluator, counter: Tensor) -> Answer:
        """The model's answers on independent draws, one for each of the (B, K, 3) counters."""

    def worst_transform(self) -> dict[str, Tensor]:
        """The parameters behind each example's largest loss, if the region has any."""
