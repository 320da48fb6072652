"""Self-contained web pages: one run's report, and several runs side by side."""

import base64
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ...api import Table
from ...files import write_atomically
from ...messages import brief, numbers
from ..journal import Journal, Row
from .differences import titles, unlike
from .evaluation import Evaluation, table_of
from .gallery import leaders
from .measurement import Measurement
from .measurements import PLOTS, SETTINGS
from .panels import Panel, panels_of, render
from .table import size_of

FILE, MOST_SKIPPED = "report.html", 100
ON_ERRORS = (
    "Each is a mean over the examples. Sampling error comes from the random perturbations, and a "
    "larger budget shrinks it. Data-set error comes from which examples were measured, and more of "
    "them shrink it. The interval covers both. A search can miss the very worst perturbation, "
    "which no error shows."
)


class Section(NamedTuple):
    title: str
    text: str = ""
    plots: Sequence[Panel] = ()
    tables: Sequence[Table] = ()
    pictured: Sequence[tuple[Row, Row]] = ()  # examples, each with its pictures
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()


def write_report(
    run: Evaluation,
    measurements: Sequence[Measurement],
    journal: Journal,
    class_name: Callable[[int], str],
    folder: Path,
) -> None:
    sections = [Section("", warnings=run.warnings, notes=run.notes)]
    sections.append(Section("Figures", ON_ERRORS, tables=[table_of(run)]))
    for each in measurements:
        if plot := each.plot:
            draw = functools.partial(plot.draw, runs=[("", run)])  # type: ignore[call-arg]
            sections.append(Section(plot.title, plot.text, [draw]))
        sections.append(Section("", tables=each.tables(run.examples, class_name)))
        if (exhibit := each.exhibit) and (rows := leaders(exhibit, journal.rows())):
            pictured = [(row, row["pictures"][exhibit.key]) for row in rows]
            sections.append(Section(exhibit.title, exhibit.text, pictured=pictured))
    if skipped := [(entry["name"], entry["cause"]) for entry in run.skipped]:
        more = ["There are more, which results.json lists."] * (len(skipped) > MOST_SKIPPED)
        table = Table(("example", "cause"), skipped[:MOST_SKIPPED], 2, more)
        sections.append(Section("Skipped", tables=[table]))
    names = (*SETTINGS, "shape", "bounds", "seed", "device", "backend")
    settings = {name: run.settings[name] for name in names if run.settings.get(name) is not None}
    facts = [
        (k, v if isinstance(v, str) else brief(v)) for k, v in (settings | run.versions).items()
    ]
    sections.append(Section("Settings", tables=[Table(("", ""), facts, 2)]))
    page = _page(f"Robustness of {run.name}", sections, class_name=class_name, labels=run.labels)
    write_atomically(folder / FILE, page)


def comparison_page(runs: Sequence[Evaluation], table: Table, keys: Sequence[str]) -> bytes:
    """`keys` are the figures to plot against the size of the noise."""
    sections = [Section("", tables=[table], warnings=unlike(runs))]
    if keys and all(size_of(run.settings) for run in runs):
        plots = [panel for key in keys for panel in panels_of(runs, None, key)]
        sections.append(Section("As the noise grows", "The band is a 95% interval.", plots))
    for plot in PLOTS.values():
        if some := [run for run in runs if plot.is_in(run)]:
            sections.append(Section(plot.title, plot.text, panels_of(some, plot.against, None)))
    for name, run in zip(titles(runs), runs, strict=True):
        sections.append(Section(name, "", (), [table_of(run)], (), run.warnings, run.notes))
    return _page("Robustness compared", sections)


def _embedded(panel: Panel) -> str:
    """As an image, in which nothing can run."""
    return "data:image/svg+xml;base64," + base64.b64encode(render([panel], "svg")).decode()


def _page(title: str, sections: list[Section], **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    values |= {"title": title, "sections": sections, "embedded": _embedded, "numbers": numbers}
    return environment.get_template("page.html").render(**values).encode()
