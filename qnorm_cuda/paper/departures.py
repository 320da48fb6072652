"""Every way in which what was run differs from the paper, read from what was stored."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ..workflows.training.settings import Settings
from .experiments import Experiment
from .measures import TITLES
from .recipes import RECIPES

SPATIAL_NOTE = (
    "each image has its own transforms, the chain keeps their distribution, and clean images are "
    "not padded; in the authors' code none of these holds"
)
Model = dict[str, Any]  # a subject's description


def departures(full: Experiment, run: Experiment, subjects: dict[str, list[Model]]) -> list[str]:
    """`subjects` has each finished row's models. What holds for some rows only names them."""
    rows_by_note: dict[str, list[str]] = {}
    for row, models in subjects.items():
        notes = [note for model in models for note in of_model(model, RECIPES[full.rows[row]])]
        if len(models) != full.seeds:
            notes.insert(0, f"seeds: {len(models)} (paper: {full.seeds})")
        for note in dict.fromkeys(notes):
            rows_by_note.setdefault(note, []).append(row)
    found = [
        note if len(rows) == len(subjects) else f"{note}, in {', '.join(rows)}"
        for note, rows in rows_by_note.items()
    ]
    if len({model["test_images"] for models in subjects.values() for model in models}) > 1:
        found.append("the rows were measured on different copies of the test set")
    if missing := [row for row in full.rows if row not in subjects]:
        found.append(f"rows not run or not found: {', '.join(missing)}")
    is_spatial = RECIPES[full.rows["Standard"]].perturbation == "spatial"
    return [*found, *dict.fromkeys(of_measures(full, run)), *[SPATIAL_NOTE] * is_spatial]


def of_model(model: Model, recipe: Settings) -> Iterator[str]:
    if not model["original_images"]:
        yield "the images are not the original set in its original order"
    if model["checkpoint"]:
        yield f"not trained here, but loaded from {model['checkpoint']}"
        if recipe.validation:
            yield "the last checkpoint that was found, with no early stopping"
    elif model["validation"]:
        yield f"{model['validation']} training images held out for early stopping"
    for name, published in asdict(recipe).items():
        unset = {"limit": "all", "rho": "by q"}.get(name, "none")
        values = (model.get(name, published), published)
        now, then = (unset if value is None else brief(value) for value in values)
        if now != then and name not in ("seed", "validation"):
            label = {"limit": "images"}.get(name, name.replace("_", " "))
            yield f"{'' if name == 'eps' else 'training '}{label}: {now} (paper: {then})"


def of_measures(full: Experiment, run: Experiment) -> Iterator[str]:
    limits: dict[str, list[str]] = {}
    for whole, used in zip(full.columns, run.columns, strict=False):
        before, now = whole.measures[0], used.measures[0]
        if now.counts != before.counts:
            counts = ", ".join(f"{name} = {count}" for name, count in now.counts.items())
            yield f"{TITLES[now.kind]}: {counts} (in full: {brief(list(before.counts.values()))})"
        if now.images != before.images:
            limit = f"the first {now.images} test images (paper: {before.images or 'all'})"
            limits.setdefault(limit, []).append(TITLES[now.kind])
    for limit, titles in limits.items():
        yield f"{limit} for {', '.join(dict.fromkeys(titles))}"
    if len(run.columns) < len(full.columns):
        yield f"curves end at {run.columns[-1].iterations} iterations"


def brief(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(brief, value)) or "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
