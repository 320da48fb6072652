"""The table of a comparison: as a reader sees it, and in full."""

import math
from collections.abc import Sequence
from typing import Any

from ...api import Table
from ..wording import csv_text
from .differences import contexts
from .evaluation import Evaluation
from .examples_csv import as_cell
from .table import SIZES, Figure, Size, figures_of, size_of

MARK, FOOTNOTE = "†", "Some examples were flagged, so the model may be less robust than this."
INTERVALS = "In brackets: 95% intervals."
OF_NO_SIZE = ("clean_loss", "clean_accuracy", "median_distance")

Line = tuple[dict[str, Any], dict[str, Figure]]  # what names a row, and its figures


def lines_of(runs: Sequence[Evaluation], columns: Sequence[str]) -> list[Line]:
    """One for each run; or with `columns`, one for each model, with its sizes side by side."""
    sizes = [size_of(run.settings) for run in runs]
    is_wide, lines = columns and len(set(sizes)) > 1, dict[object, Line]()
    for run, context, size in zip(runs, contexts(runs), sizes, strict=True):
        names: dict[str, Any] = {"model": run.name, "setting": context or None}
        names |= {size.name: size} if size and not is_wide else {}
        place = (run.name, context) if is_wide and size else len(lines)
        figures = lines.setdefault(place, (names | {"examples": run.count}, {}))[1]
        for key, figure in figures_of(run).items():
            if is_wide and size and key not in OF_NO_SIZE:
                key = f"{key}_at_{size.name}_{size.value:g}"
                figure = figure._replace(title=f"{figure.title}, {size}")
            if not columns or figure.key in columns:
                figures[key] = figure
        lines[place][0].setdefault("flagged", None if columns else run.flagged)
    return list(lines.values())


def records(runs: Sequence[Evaluation], columns: Sequence[str] = ()) -> list[dict[str, Any]]:
    """The figures with their errors. Each record has the same keys, and None for a gap."""
    found, lines = [], lines_of(runs, columns)
    keys = _in_order(lines, columns)
    for names, figures in lines:
        record = {name: v.value if isinstance(v, Size) else v for name, v in names.items()}
        for key, figure in ((key, figures[key]) for key in keys if key in figures):
            record |= {key: figure.mean.value, f"{key}_bound": figure.bound}
            record[f"{key}_flags"] = figure.counts or None
            if figure.is_share or figure.interval:
                record[f"{key}_low"], record[f"{key}_high"] = figure.limits
            if not figure.is_share:
                _, sampling, record[f"{key}_dataset_error"] = figure.mean
                record[f"{key}_sampling_error"] = math.nan if figure.doubts else sampling
        found.append(record)
    used = dict.fromkeys(k for record in found for k, value in record.items() if value is not None)
    return [{key: record.get(key) for key in used} for record in found]


def as_csv(runs: Sequence[Evaluation], columns: Sequence[str] = ()) -> str:
    rows = records(runs, columns)
    return csv_text(
        [{k: as_cell(v) if isinstance(v, str) else v for k, v in r.items()} for r in rows]
    )


def as_table(runs: Sequence[Evaluation], columns: Sequence[str], intervals: bool) -> Table:
    def cell(figure: Figure | None) -> str:
        if figure is None:
            return ""
        ends = figure.interval.replace("%", "").replace(" to", ",") if intervals else ""
        return figure.value + MARK * bool(figure.flags) + f" [{ends}]" * bool(ends)

    lines = lines_of(runs, columns)
    cells = {key: [names[key] or "" for names, _ in lines] for key in ("model", "setting")}
    for key, symbol in SIZES.items():
        cells[symbol] = [names[key].number if key in names else "" for names, _ in lines]
    cells = {title: column for title, column in cells.items() if any(column)}
    count, cells["examples"] = len(cells), [f"{names['examples']:,}" for names, _ in lines]
    for key, figure in _in_order(lines, columns).items():
        cells[figure.title] = [cell(figures.get(key)) for _, figures in lines]
    is_marked = any(figure.flags for _, figures in lines for figure in figures.values())
    notes = [INTERVALS] * intervals + [f"{MARK} {FOOTNOTE}"] * is_marked
    return Table(list(cells), list(zip(*cells.values(), strict=True)), count, notes)


def _in_order(lines: list[Line], columns: Sequence[str]) -> dict[str, Figure]:
    """One figure of each column: as they were chosen, or else as the fullest row has them."""
    fullest = sorted((figures for _, figures in lines), key=len, reverse=True)
    found = {key: figure for figures in fullest for key, figure in figures.items()}
    return dict(sorted(found.items(), key=lambda c: columns.index(c[1].key) if columns else 0))
