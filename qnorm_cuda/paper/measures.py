"""One call of one estimator: what a cell of a table, or a point of a figure, is made by."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .. import api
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
WEAK_ATTACK = "weak released attack"  # stands beside every figure that comes from it
LEAST_COUNTS = {"m": 2, "L": 1, "budget": api.LEAST_BUDGET, "steps": 1, "restarts": 1}
LEAST_COUNTS |= {"attack": api.LEAST_ATTACK_BUDGET}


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

    @property
    def attacker(self) -> str | None:
        projected = "projected PGD and qnorm_cuda.attack" if self.attack else "projected PGD"
        return {"released": WEAK_ATTACK, "projected": projected}.get(self.kind)

    def with_effort(self, effort: float) -> "Measure":
        """MC's draws scale with the effort, and every other count with its square root."""
        factor = effort if self.kind == "mc" else math.sqrt(effort)
        counts: Any = {k: max(LEAST_COUNTS[k], round(n * factor)) for k, n in self.counts.items()}
        return replace(self, **counts)

    def passes(self, training: Settings) -> float:
        """For each image."""
        if self.kind == "ps":
            return len(self.q) * training.path_passes(self.m, self.L)
        costs = {"clean": 0.5, "mc": self.m / 2, "adaptive": len(self.q) * self.budget}
        return costs.get(self.kind, self.steps * self.restarts + self.attack)

    def run(
        self, model: nn.Module, training: Settings, x: Tensor, y: Tensor, options: dict[str, Any]
    ) -> dict[str, Tensor]:
        """Each image's figures, by name. A q's value is named by that q."""
        if self.kind == "clean":
            with torch.no_grad():
                logits = model(x)
            loss = nn.functional.cross_entropy(logits.double(), y, reduction="none")
            return {"loss": loss, "accuracy": 100 * (logits.argmax(1) == y)}
        in_ball = training.perturbation == "linf"
        noise = {"eps": training.eps} if in_ball else {"perturbation": api.Spatial()}
        options = {"seed": training.seed, **noise, **options}
        if self.kind in ("released", "projected"):
            effort: Any = {"steps": self.steps, "restarts": self.restarts}
            found = api.pgd(model, x, y, variant=self.kind, **effort, **options)
            robust = found.diagnostics["robust"]
            if self.attack:
                attacked = api.attack(model, x, y, budget=self.attack, **options)
                robust = robust & attacked.diagnostics["robust"]
            return {"worst": found.worst_loss, "accuracy": 100 * robust}
        if self.kind == "mc":
            found = api.mc(model, x, y, self.q, m=self.m, **options)
        else:
            method = api.Paper(self.m, self.L) if self.kind == "ps" else api.Adaptive(self.budget)
            sampler = api.ps_hmc if in_ball else api.ps_mh
            found = sampler(model, x, y, self.q, method=method, **options)
        figures = {"worst": found.worst_loss}
        for q, value, flagged in zip(self.q, found.value, found.flagged, strict=True):
            figures |= {str(q): value, f"{q} flagged": flagged}
        return figures
