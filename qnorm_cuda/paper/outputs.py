"""Results as CSV and Markdown, and as LaTeX for a table or pictures for a figure."""

import io
import textwrap
from collections.abc import Callable

from ..api import Table, latex_text
from ..workflows.wording import csv_text
from .experiments import AS_PUBLISHED, CORRECTED, Experiment
from .measures import WEAK_ATTACK
from .results import Entry

CSV_VERSION = 1  # columns are only ever added
HEADINGS = {
    AS_PUBLISHED: "As published: the paper's estimators",
    CORRECTED: "Corrected: the default methods",
}
KEY = (
    "Mean ± sd over seeds. The sampling error is the standard error of a mean over the test images "
    "that were used. Where a share of them is flagged, the value may be low by more than either."
)
CAUTION = (
    f" The {WEAK_ATTACK} is the authors' PGD, which overstates robustness. It is used only to "
    "reproduce their figures and to train their PGD row."
)


def render(experiment: Experiment, entries: list[Entry], notes: list[str]) -> dict[str, bytes]:
    """Each file's content, by its suffix. `notes` are the departures from the paper."""
    parts = _grouped(entries, "part")
    shared = {"departures": "; ".join(notes), "version": CSV_VERSION}
    title = f"{experiment.name.capitalize()}. {experiment.caption}"
    footnote = f"Departures from the paper: {shared['departures'] or 'none'}."
    markdown = [f"# {title}\n"]
    if experiment.is_figure:
        tables = {part: _curves(each) for part, each in parts.items()}
        files = _pictures(parts, title, footnote)
    else:
        key = KEY + CAUTION * any(entry.attack == WEAK_ATTACK for entry in entries)
        tables = {HEADINGS[part]: _table(each) for part, each in parts.items()}
        files = {"tex": _latex(tables, experiment.caption, f"{key} {footnote}").encode()}
        markdown.append(f"{key}\n")
    markdown += [f"## {heading}\n\n{table.markdown()}" for heading, table in tables.items()]
    markdown += ["## Departures from the paper\n", *(f"- {n}" for n in notes or ["none"]), ""]
    rows = csv_text([entry._asdict() | shared for entry in entries])
    return {"md": "\n".join(markdown).encode(), "csv": rows.encode()} | files


def _grouped(entries: list[Entry], field: str) -> dict[str, list[Entry]]:
    keys = dict.fromkeys(getattr(entry, field) for entry in entries)
    return {key: [entry for entry in entries if getattr(entry, field) == key] for key in keys}


def _number(value: float | None, sd: float | None = None, sign: str = "") -> str:
    if value is None:
        return ""
    text = f"{value:{sign}.{3 if abs(value) < 10 else 2}f}".replace("-", "−")
    return text if sd is None else f"{text} ± {_number(sd)}"


def _named(text: str, attack: str | None) -> str:
    return f"{text} ({attack})" if attack else text


LINES: dict[str, Callable[[Entry], str]] = {
    "here": lambda e: _number(e.mean, e.sd),
    "published": lambda e: _named(_number(e.published, e.published_sd), e.published_attack),
    "difference": lambda e: _number(e.difference, sign="+"),
    "sampling error": lambda e: _number(e.sampling_error),
    "flagged": lambda e: f"{100 * e.flagged:.3g}%" if e.flagged else "",
}


def _table(entries: list[Entry]) -> Table:
    lines = [
        [row if name == "here" else "", name, *map(show, cells)]
        for row, cells in _grouped(entries, "row").items()
        for name, show in LINES.items()
        if any(map(show, cells))
    ]
    titles = dict.fromkeys(_named(entry.column, entry.attack) for entry in entries)
    return Table(["Training", "", *titles], lines, 2)


def _curves(entries: list[Entry]) -> Table:
    cells = {(e.column, e.iterations): _number(e.mean, e.sd) for e in entries}
    counts = sorted({entry.iterations or 0 for entry in entries})
    lines = [[c, *(cells.get((c, n), "") for n in counts)] for c in _grouped(entries, "column")]
    return Table(["Iterations", *map(str, counts)], lines)


def _latex(tables: dict[str, Table], caption: str, footnote: str) -> str:
    lines = [r"% Needs \usepackage{graphicx}."]
    for heading, table in tables.items():
        width = r"\linewidth" if len(table.headings) > 6 else r"\width"
        lines += [
            r"\begin{table}",
            r"\centering\scriptsize",
            rf"\caption{{{latex_text(f'{caption}. {heading}.')}}}",
            rf"\resizebox{{{width}}}{{!}}{{{table.latex().strip()}}}",
            rf"\par\smallskip\parbox{{\linewidth}}{{{latex_text(footnote)}}}",
            "\\end{table}\n",
        ]
    return "\n".join(lines)


def _pictures(parts: dict[str, list[Entry]], title: str, footnote: str) -> dict[str, bytes]:
    from matplotlib.figure import Figure

    notes = textwrap.wrap(footnote, 150)
    figure = Figure(figsize=(9, 3.6 + 0.13 * len(notes)), layout="constrained")
    for axes, (part, entries) in zip(figure.subplots(1, len(parts)), parts.items(), strict=True):
        for label, curve in _grouped(entries, "column").items():
            points = zip(*((e.iterations, e.mean, e.sd or 0) for e in curve), strict=True)
            axes.errorbar(*points, marker="o", markersize=4, label=label)
        axes.set(title=part, xscale="log", xlabel="iterations (model calls)", ylabel="mean $Z_q$")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()  # the left-hand curves meet, and so leave room
    figure.suptitle(title)
    figure.supxlabel("\n".join(notes), fontsize=7.5, x=0.01, ha="left", parse_math=False)
    files = {suffix: io.BytesIO() for suffix in ("png", "pdf")}
    for suffix, file in files.items():
        figure.savefig(file, format=suffix, dpi=130)
    return {suffix: file.getvalue() for suffix, file in files.items()}
