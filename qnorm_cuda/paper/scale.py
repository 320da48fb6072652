"""Making an experiment smaller, and saying how."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from ..messages import UsageError
from ..workflows.training.settings import Settings
from .experiments import ITERATIONS, Experiment
from .measures import Measure
from .recipes import RECIPES

TEST_IMAGES = 10_000
FIXED_BY_ROW = ("dataset", "objective", "perturbation", "q", "seed", "budget")


@dataclass(frozen=True)
class Scale:
    training: dict[str, Any] = field(default_factory=dict)  # overrides of the recipes' settings
    seeds: int | None = None
    test_limit: int | None = None  # by default the training limit
    ps_limit: int | None = None  # for the two path samplers, which cost the most
    effort: float | None = None

    def or_else(self, other: "Scale") -> "Scale":
        given: Any = {name: value for name, value in vars(self).items() if value is not None}
        return replace(other, **given | {"training": other.training | self.training})

    def settings(self, recipe: str, seed: int) -> Settings:
        """An override reaches only the rows that use it."""
        full = RECIPES[recipe]
        overridden = replace(full, **self.training)
        overridden.require_pixel_eps()
        changes = {name: value for name, value in self.training.items() if overridden.uses(name)}
        if not full.validation:
            changes.pop("validation", None)
        elif limit := changes.get("limit"):
            changes.setdefault("validation", min(full.validation, -(-limit // 10)))
        return replace(full, **changes, seed=seed)

    def shrink(self, full: Experiment) -> Experiment:
        """Less effort lowers a table's counts, and ends a figure's curves sooner."""
        effort = self.effort or 1

        def limited(measure: Measure) -> Measure:
            limits = [measure.images, self.test_limit or self.training.get("limit")]
            if measure.kind in ("ps", "adaptive") or full.is_figure:
                limits.append(self.ps_limit)
            images = min((n for n in limits if n and n < TEST_IMAGES), default=None)
            return replace(measure.with_effort(1 if full.is_figure else effort), images=images)

        reach = max(effort * ITERATIONS[-1], ITERATIONS[2])
        columns = [column for column in full.columns if column.iterations <= reach]
        return replace(full, columns=columns, seeds=self.seeds or full.seeds).with_each(limited)


QUICK = Scale(
    {"limit": 2048, "epochs": 1, "batch_size": 16, "m": 4, "steps": 4}
    | {"widths": (8, 16, 32), "blocks": 1},
    seeds=1,
    test_limit=64,
    ps_limit=16,
    effort=0.02,
)


def choose_rows(experiment: Experiment, wanted: list[str] | None) -> list[str]:
    """A row goes by its title or its recipe, as "MC q=10", mc-10 or mnist-mc-10; a group as MC."""

    def words(name: str) -> list[str]:
        return re.findall(r"[a-z]+|\d+", name.lower().replace("q=", " "))

    chosen = set()
    for name in (name for text in wanted or () for name in text.split(",")):
        matches = {
            row
            for row, recipe in experiment.rows.items()
            if words(name) in (words(row), words(row)[:1], words(recipe))
        }
        if not matches:
            rows = ", ".join(map(repr, experiment.rows))
            raise UsageError(f"{experiment.name} has no row {name!r}: its rows are {rows}")
        chosen |= matches
    return [row for row in experiment.rows if row in chosen or not wanted]
