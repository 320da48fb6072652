"""Several evaluations side by side: of several models, several sizes of noise, or both."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ...api import html_table, new_axes, write_archive
from ...files import PathLike, write_atomically
from ...messages import UsageError, require_choice, require_extra
from ...pickles import settle
from . import differences, exports
from .evaluation import Evaluation
from .table import SIZES, paragraphs, size_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

    from .figures import Entries

TABLES = {".csv": exports.as_csv, ".md": exports.as_markdown, ".tex": exports.as_latex}
CURVES = ("q", "rho")  # along which one evaluation makes a line
PICTURES = (".png", ".svg", ".pdf")
SUFFIXES = (".html", *PICTURES, *TABLES, ".npz")


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Evaluations, from `compare` or from a sweep. It prints as a table, and indexes as a list."""

    runs: list[Evaluation]

    def to_frame(self) -> "DataFrame":
        """A pandas table with a row for each evaluation."""
        require_extra("evaluate", "pandas")
        import pandas

        return pandas.DataFrame(exports.records(self.runs))

    def plot(
        self, ax: "Axes | None" = None, *, against: str | None = None, show: str | None = None
    ) -> "Axes":
        """Draws a line for each model, and returns the axes.

        Args:
            against: "q", "rho", or the size of the noise: "eps" or "sigma". By default it is the
                size if a model has several.
            show: Against the size, a figure such as "Z_100" or "random_accuracy". By default it
                is "robust_accuracy", or without that Z at the largest q.
        """
        axes = new_axes(ax)
        from .figures import add_legend

        add_legend(axes, self._draw(axes, against, show))
        return axes

    def save(self, path: PathLike, *, against: str | None = None, show: str | None = None) -> None:
        """Writes what the suffix names.

        That is the table (.csv, .md, .tex), `plot`'s picture (.png, .svg, .pdf), a page with both
        (.html), or everything, for `qnorm_cuda.load` (.npz).
        """
        path = Path(path).expanduser()
        if (suffix := path.suffix.lower()) not in SUFFIXES:
            raise UsageError(f"the file must end in one of {', '.join(SUFFIXES)}, got {path}")
        if suffix == ".npz":
            write_archive(self, path)
        elif suffix in TABLES:
            write_atomically(path, TABLES[suffix](self.runs).encode())
        else:
            require_extra("evaluate", "jinja2", "matplotlib")
            from .figures import render
            from .report import comparison_page

            if suffix in PICTURES:
                content = render(lambda axes: self._draw(axes, against, show), suffix[1:])
            else:
                content = comparison_page(self.runs, self._shown(against, show))
            write_atomically(path, content)

    def _draw(self, axes: "Axes", against: str | None, show: str | None) -> "Entries":
        from .figures import against_q, against_rho, against_size

        if keys := self._shown(against, show):
            return against_size(axes, self.runs, differences.series(self.runs), keys[0])
        draw = against_rho if against == "rho" else against_q
        return draw(axes, self.runs, differences.titles(self.runs))

    def _shown(self, against: str | None, show: str | None) -> list[str]:
        """The figures to plot against the size, the chief one first. There are none against q."""
        if against is not None:
            require_choice("against", against, (*CURVES, *SIZES))
        if against in CURVES and show:
            raise UsageError(f"show picks a figure to plot against eps: leave it out for {against}")
        is_swept = len(set(differences.series(self.runs))) < len(self)
        is_sized = all(size_of(run.settings) for run in self)
        if against in CURVES or not (against or show or (is_swept and is_sized)):
            return []
        if show:
            return [show]
        shared = set.intersection(*(set(run.z) for run in self))
        keys = ["robust_accuracy"] * all(run.robust_accuracy is not None for run in self)
        return [*keys, f"Z_{max(shared):g}"] if shared else keys or ["clean_loss"]

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, index: int) -> Evaluation:
        return self.runs[index]

    def __iter__(self) -> Iterator[Evaluation]:
        return iter(self.runs)

    def __repr__(self) -> str:
        return exports.as_text(self.runs)

    def _repr_html_(self) -> str:
        table = exports.grid(self.runs)
        remarks = [*table.footnotes, *differences.unlike(self.runs)]
        return html_table("", table.headings, table.rows) + paragraphs(remarks)


settle(Comparison)
