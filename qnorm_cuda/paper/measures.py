"""One call of one estimator: what a cell of a table, or a point of a figure, is made by."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ..api import (
    LEAST_ATTACK_BUDGET,
    LEAST_BUDGET,
    Adaptive,
    Estimate,
    Options,
    Paper,
    Spatial,
    attack,
    mc,
    pgd,
    ps_hmc,
    ps_mh,
)
from ..messages import without_warnings
from ..workflows.folders import PROTOCOL
from ..workflows.training.settings import Settings

TITLES = {
    "clean": "clean loss",
    "mc": "MC",
    "ps": "PS",
    "adaptive": "the default estimator",
    "released": "the released attack",
    "projected": "projected PGD",
}
LEAST_COUNTS = {"m": 2, "L": 1, "budget": LEAST_BUDGET, "steps": 1, "restarts": 1}
LEAST_COUNTS |= {"attack": LEAST_ATTACK_BUDGET}


@dataclass(frozen=True)
class Measure:
    """The counts that its kind does not use are 0."""

    kind: Literal["clean", "mc", "ps", "adaptive", "released", "projected"]
    q: tuple[int, ...] = ()
    images: int | None = None  # the first so many of the test set, or all
    m: int = 0
    L: int = 0
    budget: int = 0
    steps: int = 0
    restarts: int = 0
    attack: int = 0  # the budget of `attack`, which an image must then withstand too
    protocol: int = PROTOCOL  # an earlier one's cells are only ever read

    @property
    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in LEAST_COUNTS if getattr(self, name)}

    @property
    def name(self) -> str:
        """Its file's name, which says all that it was run with."""
        parts = [f"q{'+'.join(map(str, self.q))}"] if self.q else []
        parts += [f"{name}{count}" for name, count in self.counts.items()]
        # The published methods never change, and the first two protocols were not named.
        if (self.kind == "adaptive" or self.attack) and self.protocol > 2:
            parts.append(f"protocol{self.protocol}")
        return "-".join([self.kind, *parts, f"first{self.images}" if self.images else "all"])

    def with_effort(self, effort: float) -> "Measure":
        """MC's draws scale with the effort, and every other count with its square root."""
        factor = effort if self.kind == "mc" else math.sqrt(effort)
        counts: dict[str, Any] = {
            name: max(LEAST_COUNTS[name], round(count * factor))
            for name, count in self.counts.items()
        }
        return replace(self, **counts)

    def passes(self, training: Settings) -> float:
        """For each image."""
        if self.kind == "ps":
            return len(self.q) * training.path_passes(self.m, self.L)
        costs = {"clean": 0.5, "mc": self.m / 2, "adaptive": len(self.q) * self.budget}
        return costs.get(self.kind, self.steps * self.restarts + self.attack)

    def run(
        self, model: nn.Module, training: Settings, x: Tensor, y: Tensor, options: Options
    ) -> dict[str, Tensor]:
        """Each image's figures, by name. A q's value is named by that q."""
        if self.kind == "clean":
            with torch.no_grad():
                logits = model(x)
            loss = cross_entropy(logits.double(), y, reduction="none")
            return {"loss": loss, "accuracy": 100 * (logits.argmax(1) == y)}
        with without_warnings("flags"):  # they are counted below
            found = self._estimate(model, training, x, y, options)
        figures = {"worst": found.worst_loss}
        if not self.q:
            robust = found.diagnostics["robust"]
            if self.attack:
                seeded: Options = {"seed": training.seed, **options}
                attacked = attack(model, x, y, eps=training.eps, budget=self.attack, **seeded)
                robust = robust & attacked.diagnostics["robust"]
            return figures | {"accuracy": 100 * robust}
        for q, value, flagged in zip(self.q, found.value, found.flagged, strict=True):
            figures |= {str(q): value, f"{q} flagged": flagged}
        return figures

    def _estimate(
        self, model: nn.Module, training: Settings, x: Tensor, y: Tensor, options: Options
    ) -> Estimate:
        in_ball = training.perturbation == "linf"
        shared: dict[str, Any] = {"eps": training.eps} if in_ball else {"perturbation": Spatial()}
        shared |= {"seed": training.seed, **options}
        if self.kind in ("released", "projected"):
            return pgd(
                model, x, y, steps=self.steps, restarts=self.restarts, variant=self.kind, **shared
            )
        if self.kind == "mc":
            return mc(model, x, y, self.q, m=self.m, **shared)
        method = Paper(self.m, self.L) if self.kind == "ps" else Adaptive(self.budget)
        return (ps_hmc if in_ball else ps_mh)(model, x, y, self.q, method=method, **shared)
