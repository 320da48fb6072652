"""Several evaluations side by side: of several models, several sizes of noise, or both."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...api import Table, new_axes, write_archive
from ...files import PathLike, write_atomically
from ...messages import UsageError, require_extra
from ...pickles import settle
from ..wording import csv_text
from .differences import contexts, unlike
from .evaluation import Evaluation
from .panels import Panel, figures_by_size, panels_of, render
from .results import as_cell
from .table import SIZES, Figure, Size, figures_of, size_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

SUFFIXES = (".html", ".png", ".svg", ".pdf", ".csv", ".md", ".tex", ".npz")
MARK, FOOTNOTE = "†", "Some examples were flagged, so the model may be less robust than this."
INTERVALS = "In brackets: 95% intervals."
OF_NO_SIZE = ("clean_loss", "clean_accuracy", "median_distance")

Line = tuple[dict[str, Any], dict[str, Figure]]  # what names a row, and its figures


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Evaluations, from `compare` or from a sweep. It prints as a table, and indexes as a list."""

    runs: list[Evaluation]
    columns: Sequence[str] = ()
    intervals: bool = False

    def to_frame(self) -> "DataFrame":
        """The table for pandas, with every error and interval."""
        require_extra("evaluate", "pandas")
        import pandas

        return pandas.DataFrame(self._records())

    def plot(
        self, ax: "Axes | None" = None, *, against: str | None = None, show: str | None = None
    ) -> Any:
        """Draws a line for each model, and returns the axes: an array, if the noises differ.

        Args:
            against: "q", "rho", or the size of the noise: "eps" or "sigma". By default it is the
                size if a model has several.
            show: Against the size, a figure such as "Z_100" or "random_accuracy". By default it
                is "robust_accuracy", or without that Z at the largest q.
        """
        panels = self._panels(against, show)
        if len(each := np.ravel(axes := new_axes(ax, len(panels)))) != len(panels):
            raise UsageError(
                f"these runs have {len(panels)} kinds of noise, which share no axis: give as many "
                "axes, or none"
            )
        for draw, own in zip(panels, each, strict=True):
            draw(own)
        return axes

    def save(self, path: PathLike, *, against: str | None = None, show: str | None = None) -> None:
        """Writes what the suffix names.

        That is the table (.csv, .md, .tex), `plot`'s picture (.png, .svg, .pdf), a page with both
        (.html), or everything, for `qnorm_cuda.load` (.npz).
        """
        path = Path(path).expanduser()
        match suffix := path.suffix.lower():
            case ".npz":
                write_archive(self, path)
            case ".csv":
                write_atomically(path, csv_text(self._records(as_cell)).encode())
            case ".md":
                write_atomically(path, self._table().markdown().encode())
            case ".tex":
                write_atomically(path, self._table().latex().encode())
            case ".png" | ".svg" | ".pdf":
                require_extra("evaluate", "matplotlib")
                write_atomically(path, render(self._panels(against, show), suffix[1:]))
            case ".html":
                require_extra("evaluate", "jinja2", "matplotlib")
                from .report import comparison_page

                keys = figures_by_size(self.runs, against, show)
                write_atomically(path, comparison_page(self.runs, self._table(), keys))
            case _:
                raise UsageError(f"the file must end in one of {', '.join(SUFFIXES)}, got {path}")

    def _panels(self, against: str | None, show: str | None) -> list[Panel]:
        key = next(iter(figures_by_size(self.runs, against, show)), None)
        return panels_of(self.runs, against, key)

    def _lines(self) -> tuple[list[Line], dict[str, Figure]]:
        """The table's rows, and one figure of each of its columns.

        Each run has a row; or with `columns`, each model, with its sizes side by side.
        """
        sizes, columns = [size_of(run.settings) for run in self], self.columns
        is_wide, lines = columns and len(set(sizes)) > 1, dict[object, Line]()
        for run, context, size in zip(self, contexts(self.runs), sizes, strict=True):
            names: dict[str, Any] = {"model": run.name, "setting": context or None}
            names |= {size.name: size} if size and not is_wide else {}
            names |= {"examples": run.count, "flagged": None if columns else run.flagged}
            place = (run.name, context) if is_wide and size else len(lines)
            _, figures = lines.setdefault(place, (names, {}))
            for key, figure in figures_of(run).items():
                if is_wide and size and key not in OF_NO_SIZE:
                    key = f"{key}_at_{size.name}_{size.value:g}"
                    figure = figure._replace(title=f"{figure.title}, {size}")
                if not columns or figure.key in columns:
                    figures[key] = figure
        # They are in the order chosen, or else as the fullest row has them.
        fullest = sorted((figures for _, figures in lines.values()), key=len, reverse=True)
        found = {key: figure for figures in fullest for key, figure in figures.items()}
        heads = sorted(found.items(), key=lambda head: columns.index(head[1].key) if columns else 0)
        return list(lines.values()), dict(heads)

    def _records(self, escape: Callable[[str], str] = str) -> list[dict[str, Any]]:
        """The figures with their errors. Each record has the same keys, and None for a gap."""
        found, (lines, heads) = [], self._lines()
        for names, figures in lines:
            record = {name: v.value if isinstance(v, Size) else v for name, v in names.items()}
            record |= {name: escape(text) for name, text in names.items() if isinstance(text, str)}
            for key, figure in ((key, figures[key]) for key in heads if key in figures):
                record |= {key + ending: value for ending, value in figure.in_full().items()}
            found.append(record)
        used = dict.fromkeys(k for record in found for k, v in record.items() if v is not None)
        return [{key: record.get(key) for key in used} for record in found]

    def _table(self) -> Table:
        def cell(figure: Figure) -> str:
            ends = figure.interval.replace("%", "").replace(" to", ",") if self.intervals else ""
            return figure.value + MARK * bool(figure.flags) + f" [{ends}]" * bool(ends)

        lines, heads = self._lines()
        cells = {key: [names[key] or "" for names, _ in lines] for key in ("model", "setting")}
        for key, symbol in SIZES.items():
            cells[symbol] = [names[key].number if key in names else "" for names, _ in lines]
        cells = {title: column for title, column in cells.items() if any(column)}
        count, cells["examples"] = len(cells), [f"{names['examples']:,}" for names, _ in lines]
        for key, head in heads.items():
            cells[head.title] = [cell(row[key]) if key in row else "" for _, row in lines]
        is_marked = any(figure.flags for _, figures in lines for figure in figures.values())
        notes = [INTERVALS] * self.intervals + [f"{MARK} {FOOTNOTE}"] * is_marked
        return Table(list(cells), list(zip(*cells.values(), strict=True)), count, notes)

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> Evaluation:
        return self.runs[index]

    def __iter__(self) -> Iterator[Evaluation]:
        return iter(self.runs)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        table = self._table()
        return table._replace(notes=[*table.notes, *unlike(self.runs)]).html()


settle(Comparison)
