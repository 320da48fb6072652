"""A table with a row for each evaluation: as numbers, and as text, Markdown or LaTeX."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..wording import csv_text, latex_text
from .differences import contexts
from .evaluation import Evaluation
from .examples_csv import as_cell
from .table import LOSSES, SHARES, SIZES, measured, size_of

MARK, FOOTNOTE = "†", "Some examples were flagged, so the model may be less robust than this."
MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]<>|$&~]")


class Grid(NamedTuple):
    """Cells as a reader sees them. The first `names` columns hold text, and the others figures."""

    headings: list[str]
    rows: list[list[str]]
    names: int

    @property
    def footnotes(self) -> list[str]:
        is_marked = any(MARK in cell for row in self.rows for cell in row[self.names :])
        return [f"{MARK} {FOOTNOTE}"] * is_marked


def records(runs: Sequence[Evaluation]) -> list[dict[str, Any]]:
    """All of each run's figures, with their errors. Each has the same keys, and None for a gap."""
    found = []
    for run, context in zip(runs, contexts(runs), strict=True):
        record: dict[str, Any] = {"model": run.name, "setting": context or None}
        record |= dict([size] if (size := size_of(run.settings)) else [])
        record |= {"examples": run.count, "flagged": run.flagged}
        for figure in measured(run):
            key, mean = figure.key, figure.mean
            record |= {key: mean.value, f"{key}_bound": figure.bound}
            record[f"{key}_flags"] = figure.counts or None
            if figure.is_share:
                record[f"{key}_low"], record[f"{key}_high"] = figure.limits
            else:
                record[f"{key}_sampling_error"] = math.nan if figure.doubts else mean.sampling_error
                record[f"{key}_dataset_error"] = mean.dataset_error
        found.append(record)
    keys = dict.fromkeys(k for record in found for k, value in record.items() if value is not None)
    return [{key: record.get(key) for key in keys} for record in found]


def grid(runs: Sequence[Evaluation]) -> Grid:
    sizes = [size_of(run.settings) for run in runs]
    columns = {"model": [run.name for run in runs], "setting": contexts(runs)}
    for name, symbol in SIZES.items():
        columns[symbol] = [size.number if size and size.name == name else "" for size in sizes]
    names = sum(map(any, columns.values()))
    cells = [{m.key: m.value + MARK * bool(m.flags) for m in measured(run)} for run in runs]
    norms = [f"Z_{q:g}" for q in sorted({q for run in runs for q in run.z})]
    for key in (LOSSES[0], *norms, *LOSSES[1:], *SHARES):
        title = key if key in norms else key.replace("_", " ")
        columns[title] = [row.get(key, "") for row in cells]
    for key, title in {m.key: m.title for run in runs for m in measured(run) if m.is_risk}.items():
        columns[title] = [row.get(key, "") for row in cells]
    columns = {title: column for title, column in columns.items() if any(column)}
    return Grid(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], names)


def as_csv(runs: Sequence[Evaluation]) -> str:
    rows = records(runs)
    return csv_text(
        [{k: as_cell(v) if isinstance(v, str) else v for k, v in r.items()} for r in rows]
    )


def as_text(runs: Sequence[Evaluation]) -> str:
    table = grid(runs)
    rows = [table.headings, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{'<' if n < table.names else '>'}{width}" for n, width in enumerate(widths)]
    return "\n".join([*("  ".join(map(format, row, forms)) for row in rows), *table.footnotes])


def as_markdown(runs: Sequence[Evaluation]) -> str:
    table = grid(runs)
    rule = [":--" if n < table.names else "--:" for n in range(len(table.headings))]
    rows = [[MARKDOWN_SPECIALS.sub(r"\\\g<0>", cell) for cell in row] for row in table.rows]
    lines = [f"| {' | '.join(row)} |" for row in (table.headings, rule, *rows)]
    return "\n".join([*lines, *(f"\n{note}" for note in table.footnotes)]) + "\n"


def as_latex(runs: Sequence[Evaluation]) -> str:
    """A `tabular` that needs no package."""

    def figure(cell: str) -> str:
        return re.sub(r"e\+?(-?)0*(\d+)", r"$\\times10^{\1\2}$", latex_text(cell))

    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    table = grid(runs)
    count, names = len(table.headings), table.names
    headings = [f"$Z_{{{h[2:]}}}$" if h.startswith("Z_") else latex_text(h) for h in table.headings]
    rows = [line([*map(latex_text, row[:names]), *map(figure, row[names:])]) for row in table.rows]
    notes = [
        line([rf"\multicolumn{{{count}}}{{l}}{{{latex_text(note)}}}"]) for note in table.footnotes
    ]
    begin, rule = rf"\begin{{tabular}}{{{'l' * names}{'r' * (count - names)}}}", r"\hline"
    return "\n".join([begin, rule, line(headings), rule, *rows, rule, *notes, "\\end{tabular}\n"])
