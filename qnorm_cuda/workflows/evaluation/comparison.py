"""Several evaluations side by side: of several models, several sizes of noise, or both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...api import Table, new_axes, write_archive
from ...files import PathLike, write_atomically
from ...messages import UsageError, require_extra
from ...pickles import settle
from . import exports
from .differences import unlike
from .evaluation import Evaluation
from .panels import Panel, figures_by_size, panels_of, render

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

SUFFIXES = (".html", ".png", ".svg", ".pdf", ".csv", ".md", ".tex", ".npz")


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

        return pandas.DataFrame(exports.records(self.runs, self.columns))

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
                write_atomically(path, exports.as_csv(self.runs, self.columns).encode())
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

    def _table(self) -> Table:
        return exports.as_table(self.runs, self.columns, self.intervals)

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
