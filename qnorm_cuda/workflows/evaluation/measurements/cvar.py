"""CVaR: the mean loss over each example's worst perturbations."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .... import api
from ....messages import require_count
from ...journal import Journal
from ..batch import Batch
from ..measurement import Measurement, read_share, setting
from ..summary import conventions, errors_of, mean_of, risk_of


@dataclass
class Cvar(Measurement):
    alpha: float = setting(0.05, "add CVaR, over this worst share (0.05)", asks=True)
    risk_budget: int = setting(api.TAIL_METHOD.budget, "passes an example for each risk (2000)")

    asked_as, order = "risks", 40
    columns: ClassVar = {
        "cvar": torch.float64,
        "cvar_stderr": torch.float64,
        "cvar_flagged": torch.bool,
    }

    def __post_init__(self) -> None:
        self.alpha = read_share("alpha", self.alpha)
        require_count("risk_budget", self.risk_budget, api.LEAST_TAIL_BUDGET)

    def passes(self) -> float:
        return self.risk_budget + self.conditions.has_classes / 2

    def measure(self, batch: Batch) -> None:
        found, _ = batch.search(api.cvar, alpha=self.alpha, method=api.Adaptive(self.risk_budget))
        batch.record(cvar=found.value, cvar_stderr=found.stderr, cvar_flagged=found.flagged)

    def summarise(self, examples: dict[str, Tensor], journal: Journal) -> dict[str, Any]:
        risks = {}
        for ending, some in conventions(examples).items():
            mean = mean_of(some["cvar"], errors_of(some["cvar"], some["cvar_stderr"]))
            risks[f"CVaR_{self.alpha:g}{ending}"] = risk_of(mean, rough=some["cvar_flagged"])
        return {"risks": risks}
