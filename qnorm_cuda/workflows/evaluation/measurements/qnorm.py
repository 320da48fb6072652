"""The loss from the average to the worst case: under plain draws, at each q, and by `pgd`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .... import api
from ....messages import MOST_PASSES, UsageError, require_count, require_positive
from ..batch import Batch
from ..measurement import Measurement, Plot, setting
from ..summary import Examples, Summary, errors_of, mean_of, share_of
from ..table import curve_of, figures_of

BUDGET_WITH_TOLERANCE = 5000


def draw(axes: Any, runs: list[tuple[str, Summary]]) -> None:
    curves = []
    for name, run in runs:
        figures, each, examples = figures_of(run), None, run.examples
        keys = {0: "clean_loss", **{q: f"Z_{q:g}" for q in run.z}, math.inf: "adversarial_loss"}
        points = {q: figures[key] for q, key in keys.items() if key in figures}
        if examples:
            losses = examples["clean_loss"], examples["log_value"].exp(), examples["worst_loss"]
            each = np.vstack(losses)[: len(points)]
        curves.append(curve_of(name, points)._replace(each=each))
    api.plot_against_q(axes, curves, "mean loss")


@dataclass
class QNorm(Measurement):
    q: Sequence[float] = setting((1, 10, 100, 1000), "(1 10 100 1000)")
    budget: int = setting(None, "passes for each example and q (200; 1000 with --spatial)")
    tolerance: float | None = setting(None, "go on until Z_q settles to this share (--budget 5000)")
    draws: int = setting(100, "for the random accuracy (100)")
    steps: int = setting(100, "of pgd, for the largest loss (100)")

    asked_as, order = "qnorm", 10
    columns: ClassVar = dict.fromkeys(
        ("random_accuracy", "worst_loss", "log_value", "stderr"), float
    )
    meanings: ClassVar = {
        "rising": "A longer search would probably have found higher losses, so the value may read "
        "low.",
        "disagree": "Independent draws were far apart, so the value is rougher than its error "
        "says.",
    }
    plot = Plot(
        "q",
        "From the average to the worst case",
        "Z_q = E[loss^q]^(1/q) is the average loss under random perturbation at q = 1, and nears "
        "the worst case as q grows. Lower is better, and a curve that stays flat for longer means "
        "that harmful perturbations are rarer. The band is a 95% interval, faint lines are single "
        "examples, and a red ring marks a mean with flagged examples in it.",
        lambda run: run.z,
        draw,
    )

    def __post_init__(self) -> None:
        try:
            self.q = sorted(set(np.atleast_1d(api.read_q(self.q)).tolist()) - {math.inf})
        except ValueError as error:
            raise UsageError(str(error)) from None
        if not self.q:
            raise UsageError("q must include a finite number; the worst case is measured anyway")
        if self.tolerance is not None:
            require_positive("tolerance", self.tolerance)
        if self.budget is None:
            method = api.HMC_METHOD if self.conditions.noise.has_gradient else api.MH_METHOD
            self.budget = BUDGET_WITH_TOLERANCE if self.tolerance else method.budget
        require_count("budget", self.budget, api.LEAST_BUDGET)
        require_count("draws", self.draws, 2, MOST_PASSES)
        require_count("steps", self.steps, 1)

    @property
    def attacks(self) -> bool:
        return self.conditions.is_ball

    def passes(self) -> float:
        conditions, look = self.conditions, self.conditions.has_classes / 2
        norms = api.Adaptive(self.budget).passes(len(self.q), conditions.noise.has_gradient)
        ascent = (
            api.Pgd(self.steps).passes(1, True) + (conditions.options["precision"] != "full") / 2
        )
        plain = api.MonteCarlo(self.draws).passes(1, False)
        return norms + plain + 2 * look + conditions.is_ball * (ascent + look)

    def measure(self, batch: Batch) -> None:
        plain, _ = batch.search(api.mc, q=1, m=self.draws, precision="full")
        if self.conditions.has_classes:
            batch.record(random_accuracy=plain.diagnostics["accuracy"])
        method = api.Adaptive(self.budget, self.tolerance)
        norms, _ = batch.search(self.conditions.sampler, q=self.q, method=method)
        flags = {name: flag.T.tolist() for name, flag in norms.flags.items()}
        names = [
            [[name for name in flags if flags[name][row][n]] for n in range(len(self.q))]
            for row in range(len(batch.rows))
        ]
        assert norms.stderr is not None
        batch.record(log_value=norms.log_value.T, stderr=norms.stderr.T, flags=names)
        if self.conditions.is_ball:  # for the largest loss, which `attack` does not aim at
            batch.search(api.pgd, steps=self.steps)

    def summarise(self, examples: Examples) -> dict[str, Any]:
        means = zip(self.q, examples["log_value"].exp(), examples["stderr"], strict=True)
        z = {q: mean_of(values, errors_of(values, stderr)) for q, values, stderr in means}
        found: dict[str, Any] = {"z": z}
        if self.conditions.is_ball:
            found["adversarial_loss"] = mean_of(examples["worst_loss"])
        if (share := examples.get("random_accuracy")) is not None:
            errors = (share * (1 - share) / (self.draws - 1)).sqrt()
            found["random_accuracy"] = share_of(share, errors)
        return found
