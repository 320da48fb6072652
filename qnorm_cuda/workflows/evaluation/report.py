"""Self-contained web pages: one run's report, and several runs side by side."""

import base64
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes

from ...files import write_atomically
from ...messages import brief, numbers
from ...zoo.class_names import Classes
from ..journal import Row
from . import differences, exports, figures, table
from .evaluation import Evaluation

FILE = "report.html"


def write_report(
    evaluation: Evaluation, fragile: list[Row], classes: Classes | None, folder: Path
) -> None:
    page = _render(
        "report.html",
        run=evaluation,
        curve=_embedded(lambda axes: figures.against_q(axes, [evaluation], [""])[1:]),
        spread=_embedded(lambda axes: figures.spread(axes, evaluation)),
        by_rho=_by_rho([evaluation], [""]),
        fragile=fragile,
        class_name=classes.name if classes else str,
    )
    write_atomically(folder / FILE, page)


def comparison_page(runs: Sequence[Evaluation], shown: Sequence[str]) -> bytes:
    """`shown` are the figures to plot against the size of the noise."""
    titles = differences.titles(runs)
    by_size = functools.partial(figures.against_size, runs=runs, names=differences.series(runs))
    return _render(
        "comparison.html",
        runs=list(zip(titles, runs, strict=True)),
        grid=exports.grid(runs),
        by_size={key: _embedded(functools.partial(by_size, key=key)) for key in shown},
        curve=_embedded(lambda axes: figures.against_q(axes, runs, titles)),
        by_rho=_by_rho(runs, titles),
        unlike=differences.unlike(runs),
    )


def _by_rho(runs: Sequence[Evaluation], names: Sequence[str]) -> str | None:
    if not all("failure_probability" in run.examples for run in runs):
        return None
    return _embedded(lambda axes: figures.against_rho(axes, runs, names))


def _embedded(draw: Callable[[Axes], figures.Entries]) -> str:
    """As an image, in which nothing can run."""
    return "data:image/svg+xml;base64," + base64.b64encode(figures.render(draw, "svg")).decode()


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
