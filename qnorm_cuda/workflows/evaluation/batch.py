"""Examples on their way through the measurements, and the worst that any search has met."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...api import Estimate, Forward
from ..journal import Row
from ..sweep import fill
from .conditions import Conditions, size_argument
from .table import OF_THE_MODEL


class Sight(NamedTuple):
    """A perturbed input, and what the model made of it."""

    input: Tensor
    loss: float
    predicted: int | None
    transform: dict[str, Any]
    title: str = "Worst"


@dataclass(frozen=True)
class Batch:
    """Measurements write into `rows`, which start with whatever was measured before.

    Attributes:
        sights: Inputs to show or to save, by their use and then by their example's index.
    """

    model: Forward
    x: Tensor
    y: Tensor
    conditions: Conditions
    rows: list[Row]
    sights: dict[str, dict[int, Sight]] = field(default_factory=lambda: defaultdict(dict))

    def take(self, places: list[int]) -> "Batch":
        """Some of its examples. They share this batch's rows."""
        conditions = self.conditions.for_examples(places, self.x, None)
        rows = [self.rows[place] for place in places]
        return replace(self, x=self.x[places], y=self.y[places], conditions=conditions, rows=rows)

    def only(self, chosen: Iterable[object]) -> "Batch | None":
        """The examples whose entry is true, if there are any."""
        places = [place for place, is_chosen in enumerate(chosen) if is_chosen]
        return self.take(places) if places else None

    def column(self, name: str) -> Tensor:
        return torch.tensor([row[name] for row in self.rows], dtype=torch.float64, device="cpu")

    def record(self, **columns: Any) -> None:
        fill(self.rows, columns)

    def call(self, estimator: Callable[..., Estimate], **arguments: Any) -> Estimate:
        """Keeps the clean loss, which every estimator gives, and the faults of the model."""
        own, index = self.conditions, self.column("index").long()
        usual = {**own.options, "bounds": own.bounds, "extra": own.extra, "index": index}
        found = estimator(self.model, self.x, self.y, **usual | arguments)
        for row, loss in zip(self.rows, found.clean_loss.tolist(), strict=True):
            row.setdefault("clean_loss", loss)
        for name in OF_THE_MODEL & found.flags.keys():
            flags = torch.atleast_2d(found.flags[name]).any(0).tolist()
            for row, is_flagged in zip(self.rows, flags, strict=True):
                row["faults"] = sorted({*row.get("faults", ()), *[name] * is_flagged})
            self.mark_broken(flags if name == "nan" else ())
        return found

    def search(
        self, estimator: Callable[..., Estimate], **arguments: Any
    ) -> tuple[Estimate, list[Sight]]:
        """Calls an estimator under the noise. Whatever it meets counts towards the worst case."""
        found = self.call(estimator, perturbation=self.conditions.noise, **arguments)
        answers = [None] * len(self.rows)
        if "predicted" in found.diagnostics:
            answers = found.diagnostics["predicted"].tolist()
        elif self.conditions.has_classes:
            answers = self.conditions.logits(self.model, found.worst_input).argmax(1).tolist()
        transforms = {name: values.tolist() for name, values in found.worst_transform.items()}
        sights = [
            Sight(found.worst_input[n], loss, answers[n], {k: v[n] for k, v in transforms.items()})
            for n, loss in enumerate(found.worst_loss.tolist())
        ]
        for name in {"robust", "accuracy"} & found.diagnostics.keys():
            self.mark_broken((found.diagnostics[name] != 1).tolist())
        change = found.worst_input.cpu().double() - self.x.cpu().double()
        distances = change.flatten(1).norm(self.conditions.norm, dim=1).tolist()
        for row, sight, distance in zip(self.rows, sights, distances, strict=True):
            self._keep_worst(row, sight, distance)
        return found, sights

    def mark_broken(self, broken: Iterable[object]) -> None:
        for row, is_broken in zip(self.rows, broken, strict=False):
            if is_broken and "robust" in row:
                row["robust"] = False

    def reconcile(self) -> None:
        """The search for the distance and those in the ball inform each other, in either order."""
        size = size_argument(self.conditions.noise)
        for row in (row for row in self.rows if "distance" in row):
            nearest = row.get("nearest_failure", math.inf)
            if size and (row["distance"] <= size[1] or not row["robust"]):
                row["robust"], nearest = False, min(nearest, size[1])
            if nearest < math.inf:  # a withheld distance is NaN, and gives way too
                row["distance"] = min(nearest, row["distance"])

    def _keep_worst(self, row: Row, sight: Sight, distance: float) -> None:
        is_wrong = sight.predicted != row.get("label")
        if is_wrong:
            row["robust"] = False
            row["nearest_failure"] = min(row.get("nearest_failure", math.inf), distance)
        if math.isnan(sight.loss) or sight.loss > row.get("worst_loss", -1):
            row |= {"worst_loss": sight.loss, "worst_predicted": sight.predicted}
            self.sights["worst"][row["index"]] = sight
        # The largest loss may have the right class, and is then no adversarial input.
        if "strongest" not in row or [is_wrong, sight.loss] > row["strongest"]:
            row["strongest"] = [is_wrong, sight.loss]
            self.sights["strongest"][row["index"]] = sight
