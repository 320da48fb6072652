"""Each example's distance to a wrong class, which gives robust accuracy at every ε at once."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from .... import api
from ....messages import require_count
from ...journal import Row
from ..batch import Batch
from ..measurement import Measurement, Plot, setting
from ..summary import Examples, Mean, Summary, risk_of


def draw(axes: Any, runs: list[tuple[str, Summary]]) -> None:
    norm = 2 if runs[0][1].settings["perturbation"].startswith("L2Ball") else math.inf
    api.plot_distances(axes, [(name, run.examples["distance"]) for name, run in runs], norm)


@dataclass
class Distance(Measurement):
    """It is in the norm of the ball, whose radius it may go past."""

    distance_budget: int = setting(api.ATTACK_BUDGET, "most passes an example (1000)")

    asked_as, order = "distance", 50
    columns: ClassVar = {"distance": float}
    meanings: ClassVar = {
        "not_found": "No wrong class was found at any distance, which counts as infinitely far."
    }
    plot = Plot(
        "eps",
        "Robust accuracy at every ε",
        "This is the share of examples whose nearest wrong class, as far as the search found, is "
        "more than ε away. The band is a 95% interval.",
        lambda run: "distance" in run.examples,
        draw,
    )

    def __post_init__(self) -> None:
        require_count("distance_budget", self.distance_budget, api.LEAST_ATTACK_BUDGET)
        # A row keeps what the search itself found under this, which names all that it depends on.
        self._key = f"distance_in_{self.conditions.norm}_at_{self.distance_budget}"
        self._known: dict[int, float] = {}

    def obstacle(self) -> str | None:
        if self.conditions.is_ball and self.conditions.has_classes:
            return None
        return "a distance needs classes and a norm: give --eps or --noise l2, and no loss"

    def borrow(self, rows: Iterable[Row]) -> None:
        """An example with a fault of the model is measured again, so that this run meets it too."""
        sound = (row for row in rows if self._key in row and not row.get("faults"))
        self._known = {row["index"]: row[self._key] for row in sound}

    def passes(self) -> float:
        return 0 if self._known else self.distance_budget

    def measure(self, batch: Batch) -> None:
        batch.record(**{self._key: [self._known.get(row["index"]) for row in batch.rows]})
        if new := batch.only(row[self._key] is None for row in batch.rows):
            norm = self.conditions.norm
            found = new.call(api.min_distance, norm=norm, budget=self.distance_budget)
            new.record(**{self._key: found.value})
        batch.record(distance=batch.column(self._key))

    def summarise(self, examples: Examples) -> dict[str, Any]:
        distance = examples["distance"]
        # One standard error of a median, in ranks, is half the square root of their number.
        ranks = 0.5 + distance.new_tensor([-0.5, 0.5]) / math.sqrt(len(distance))
        error = float(distance.quantile(ranks, interpolation="nearest").diff()) / 2
        median = Mean(float(distance.median()), None, error if 0 < error < math.inf else None)
        return {"others": {"median_distance": risk_of(median, not_found=distance.isinf())}}
