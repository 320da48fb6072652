"""The loss and accuracy with no noise, and pictures of the examples that noise harms most."""

import math
from typing import Any, ClassVar

from ....api import mc
from ...journal import Row
from ..batch import Batch
from ..measurement import Exhibit, Measurement
from ..summary import Examples, mean_of, right_when_clean, share_of


def fragility(row: Row) -> tuple[float, ...]:
    """The worst loss is a last resort: it is often largest where the model is surest."""
    height: float = sum(row.get("log_value", [row["worst_loss"]]))
    height = -math.inf if math.isnan(height) else height
    return row.get("predicted") == row.get("label"), not row.get("robust"), height


class Clean(Measurement):
    asked_as, order = "clean", 99  # by then, any other has given the clean loss
    columns: ClassVar = {"label": int, "predicted": int, "clean_loss": float}
    exhibit = Exhibit(
        "worst",
        "The most fragile images",
        "These have the highest losses under the noise. Those that it turns from right to wrong "
        "come first. Each stands beside the worst perturbation found.",
        fragility,
    )

    def passes(self) -> float:
        return self.conditions.has_classes / 2

    def measure(self, batch: Batch) -> None:
        if rest := batch.only("clean_loss" not in row for row in batch.rows):
            rest.call(mc, q=1, m=1, perturbation=rest.conditions.noise, precision="full")

    def summarise(self, examples: Examples) -> dict[str, Any]:
        found = {"clean_loss": mean_of(examples["clean_loss"])}
        if self.conditions.has_classes:
            found["clean_accuracy"] = share_of(right_when_clean(examples))
        return found
