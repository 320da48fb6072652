"""Results as Markdown and LaTeX."""

import itertools
from collections.abc import Callable

from ..api import Table, latex_text
from .experiments import AS_PUBLISHED, CORRECTED
from .results import Entry, Results

Grid = list[list[str]]

HEADINGS = {
    AS_PUBLISHED: "As published: the paper's estimators, and the released attack where one is used",
    CORRECTED: "Corrected: the default estimator, and projected PGD where an attack is used",
}
ATTACKED = "Corrected: right under both the margin attack (qnorm_cuda.attack) and projected PGD"
KEY = (
    "Mean ± sd over seeds. The sampling error is the standard error of a mean over the test images "
    "that were used. Where a share of them is flagged, the value may be low by more than either."
)


def number(value: float | None, sign: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{sign}.{3 if abs(value) < 10 else 2}f}".replace("-", "−")


def with_spread(mean: float, sd: float | None) -> str:
    return number(mean) if sd is None else f"{number(mean)} ± {number(sd)}"


LINES: dict[str, Callable[[Entry], str]] = {
    "here": lambda entry: with_spread(entry.mean, entry.sd),
    "published": lambda entry: with_spread(*entry.published) if entry.published else "",
    "difference": lambda entry: number(entry.difference, sign="+"),
    "sampling error": lambda entry: number(entry.sampling_error),
}


def grid_of_table(entries: list[Entry]) -> Grid:
    grid = [["Training", "", *dict.fromkeys(entry.column.title for entry in entries)]]
    for row, group in itertools.groupby(entries, lambda entry: entry.row):
        cells = list(group)
        for line, (name, show) in enumerate(LINES.items()):
            grid.append(["" if line else row, name, *map(show, cells)])
        if any(entry.flagged for entry in cells):
            grid.append(
                ["", "flagged", *(f"{100 * e.flagged:.3g}%" if e.flagged else "" for e in cells)]
            )
    return grid


def grid_of_curves(entries: list[Entry]) -> Grid:
    cells = {(e.column.title, e.column.iterations): with_spread(e.mean, e.sd) for e in entries}
    counts = sorted({count for _, count in cells})
    return [["Iterations", *map(str, counts)]] + [
        [title, *(cells.get((title, count), "") for count in counts)]
        for title in dict.fromkeys(title for title, _ in cells)
    ]


def heading(part: str, entries: list[Entry]) -> str:
    is_attacked = any(measure.attack for entry in entries for measure in entry.column.measures)
    return ATTACKED if is_attacked else HEADINGS.get(part, part)


def departure_lines(results: Results) -> list[str]:
    return results.departures or ["none"]


def markdown(results: Results) -> str:
    is_table = results.experiment.kind == "table"
    lines = [f"# {results.title}", "", *([KEY, ""] if is_table else [])]
    for part, entries in results.parts().items():
        headings, *rows = (grid_of_table if is_table else grid_of_curves)(entries)
        lines += [
            f"## {heading(part, entries)}",
            "",
            Table(headings, rows, 1 + is_table).markdown(),
        ]
    notes = [f"- {note}" for note in departure_lines(results)]
    return "\n".join([*lines, "## Departures from the paper", "", *notes, ""])


def latex(results: Results) -> str:
    notes = f"{KEY} Departures from the paper: {'; '.join(departure_lines(results))}."
    lines = [r"% Needs \usepackage{graphicx}."]
    for part, entries in results.parts().items():
        headings, *rows = grid_of_table(entries)
        caption = f"{results.experiment.caption}. {heading(part, entries)}."
        width = r"\linewidth" if len(headings) > 6 else r"\width"
        lines += [
            r"\begin{table}",
            r"\centering\scriptsize",
            rf"\caption{{{latex_text(caption)}}}",
            rf"\resizebox{{{width}}}{{!}}{{{Table(headings, rows, 2).latex().strip()}}}",
            rf"\par\smallskip\parbox{{\linewidth}}{{{latex_text(notes)}}}",
            r"\end{table}",
            "",
        ]
    return "\n".join(lines)
