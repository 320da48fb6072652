"""Robust accuracy: whether any perturbation gives a wrong class."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from .... import api
from ....messages import require_count
from ...journal import Row
from ..batch import Batch
from ..measurement import Measurement, setting
from ..summary import Examples, mean_of, share_of


@dataclass
class Attack(Measurement):
    """Under a transform, q = inf stands in for `attack`, and gives the adversarial loss too."""

    attack_budget: int = setting(
        api.ATTACK_BUDGET, "most passes an example (1000)", may_change=True
    )

    asked_as, order = "attack", 20
    attacks = True
    columns: ClassVar = {"worst_loss": float, "robust": bool}

    def __post_init__(self) -> None:
        least = api.LEAST_ATTACK_BUDGET if self.conditions.is_ball else api.LEAST_BUDGET
        require_count("attack_budget", self.attack_budget, least)

    def obstacle(self) -> str | None:
        if not self.conditions.noise.has_worst_case:
            return "this noise is unbounded, so it has no worst case to attack: measure risks"
        if self.conditions.is_ball and not self.conditions.has_classes:
            return "an attack needs classes, and with a loss there are none: measure qnorm"
        return None

    def is_done(self, row: Row) -> bool:
        """A larger budget goes only to the examples that are still unbroken."""
        if (before := row.get("done", {}).get(self.name)) is None:
            return False
        is_broken = self.conditions.is_ball and not row["robust"]
        return is_broken or before["attack_budget"] >= self.attack_budget

    def passes(self) -> float:
        return self.attack_budget + self.conditions.has_classes / 2

    def measure(self, batch: Batch) -> None:
        if self.conditions.is_ball:
            batch.search(api.attack, budget=self.attack_budget)
        else:
            method = api.Adaptive(self.attack_budget)
            batch.search(self.conditions.sampler, q=math.inf, method=method)

    def summarise(self, examples: Examples) -> dict[str, Any]:
        found = {}
        if not self.conditions.is_ball:
            found["adversarial_loss"] = mean_of(examples["worst_loss"])
        if self.conditions.has_classes:
            found["robust_accuracy"] = share_of(examples["robust"])
        return found
