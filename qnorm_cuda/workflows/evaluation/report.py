"""Self-contained web pages: one run's report, and several runs on one curve."""

import base64
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from ...files import write_atomically
from ...messages import brief, numbers
from ...zoo.class_names import Classes
from ...zoo.examples import printable
from ..journal import Row
from . import evaluation as table
from . import figures
from .evaluation import Evaluation

FILE = "report.html"
# Runs that differ in these do not measure the same thing.
COMPARABLE = {
    "perturbation": "perturbations",
    "eps": "values of eps",
    "data_checksum": "examples",
    "examples": "examples",
    "budget": "budgets",
    "precision": "precisions",
}


def write_report(
    evaluation: Evaluation, fragile: list[Row], classes: Classes, folder: Path
) -> None:
    page = _render(
        "report.html",
        run=evaluation,
        curve=_embedded(figures.curve([evaluation], [evaluation.name])),
        spread=_embedded(figures.spread(evaluation)),
        fragile=fragile,
        class_name=classes.name,
    )
    write_atomically(folder / FILE, page)


def write_comparison(runs: Sequence[Evaluation], names: Sequence[str], path: Path) -> None:
    """A page, or the curve alone in the picture format that the path's suffix names."""
    figure, kind = figures.curve(runs, names), path.suffix.lower().lstrip(".")
    if kind != "html":
        write_atomically(path, figures.render(figure, kind))
        return
    named = list(zip(names, runs, strict=True))
    page = _render("comparison.html", runs=named, curve=_embedded(figure), unlike=unlike(runs))
    write_atomically(path, page)


def distinct_names(runs: Sequence[Evaluation], paths: Sequence[Path]) -> list[str]:
    uses = Counter(run.name for run in runs)
    return [
        run.name if uses[run.name] == 1 else f"{run.name} ({printable(str(path))})"
        for run, path in zip(runs, paths, strict=True)
    ]


def unlike(runs: Sequence[Evaluation]) -> list[str]:
    """A warning, if more than the model differs between the runs."""
    found = [
        words
        for name, words in COMPARABLE.items()
        if any(run.settings.get(name) != runs[0].settings.get(name) for run in runs)
    ]
    if len({run.labels is None for run in runs}) > 1:
        found.append("labels (true, or predicted)")
    return [f"These runs have different {' and '.join(dict.fromkeys(found))}."] if found else []


def _embedded(figure: Figure) -> str:
    """As an image, in which nothing can run."""
    return "data:image/svg+xml;base64," + base64.b64encode(figures.render(figure, "svg")).decode()


def _render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"table": table, "brief": brief, "numbers": numbers}
    return environment.get_template(template).render(**values).encode()
