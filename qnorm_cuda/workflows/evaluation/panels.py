"""The plots of several evaluations, with a panel for each kind of noise."""

import functools
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from ...api import plot_curves
from ...messages import UsageError
from .differences import noise_of, series, titles
from .evaluation import Evaluation, choose_plot
from .measurements import PLOTS
from .table import SIZES, Figure, Size, curve_of, figures_of, size_of

MOST_TICKS = 8

Panel = Callable[[Any], None]  # draws on the axes that it is given


def figures_by_size(runs: Sequence[Evaluation], against: str | None, show: str | None) -> list[str]:
    """Those to plot against the size of each run's noise, the chief one first, if any are."""
    if against and against not in SIZES:
        if show:
            raise UsageError(f"show picks a figure to plot against eps: leave it out for {against}")
        return []
    is_swept = len(set(series(runs))) < len(runs) and all(size_of(run.settings) for run in runs)
    own = [plot for key, plot in PLOTS.items() if against in (None, key)]
    if not (show or is_swept) and any(all(map(plot.is_in, runs)) for plot in own):
        return []
    shared = set.intersection(*(set(run.z) for run in runs))
    keys = ["robust_accuracy"] * all(run.robust_accuracy is not None for run in runs)
    keys += [f"Z_{max(shared):g}"] if shared else []
    keys += ["failure_probability"] * all("failure_probability" in (r.risks or ()) for r in runs)
    return [show] if show else keys or ["clean_loss"]


def panels_of(runs: Sequence[Evaluation], against: str | None, key: str | None) -> list[Panel]:
    """Of the figure `key` against the size, or with none of a measurement's own plot."""

    def panel(noise: str, axes: Any) -> None:
        draw(axes, groups[noise])
        if len(groups) > 1:
            axes.set_title(noise, parse_math=False)

    draw: Any = functools.partial(_against_size, key) if key else choose_plot(runs, against).draw
    groups: dict[str, list[tuple[str, Evaluation]]] = {}
    for name, run in zip((series if key else titles)(runs), runs, strict=True):
        noise = noise_of(run)
        groups.setdefault(noise, []).append((name.replace(f", {noise}", ""), run))
    return [functools.partial(panel, noise) for noise in groups]


def render(panels: Sequence[Panel], kind: str) -> bytes:
    """The same plot gives the same bytes. In an SVG, the browser's fonts draw the text."""
    import matplotlib.figure

    figure, content, entries = matplotlib.figure.Figure(layout="constrained"), io.BytesIO(), 0
    for draw, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        draw(axes)
        if legend := axes.get_legend():  # below the axes, where it hides nothing
            legend.set(loc="upper center", bbox_to_anchor=(0.5, -0.17))
            entries = max(entries, len(legend.get_texts()))
    figure.set_size_inches(5.4 * len(panels), 3.4 + 0.22 * entries)
    style = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "qnorm"})
    with style, warnings.catch_warnings():
        if kind == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing")
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
        figure.savefig(content, format=kind, dpi=160, metadata=undated)
    return content.getvalue()


def _against_size(key: str, axes: Any, runs: list[tuple[str, Evaluation]]) -> None:
    """Runs that share a name make one line."""
    lines: dict[str, dict[float, Figure]] = {}
    ticks: dict[float, Size] = {}
    for name, run in runs:
        size, figures = size_of(run.settings), figures_of(run)
        if size is None:
            raise UsageError(f"no one number gives the size of {name}'s noise: plot against q")
        if key not in figures:
            raise UsageError(f"{name} has no figure {key!r} to show: it has {', '.join(figures)}")
        lines.setdefault(name, {})[size.value], ticks[size.value] = (figure := figures[key]), size
        symbol = SIZES[size.name]
    curves = [curve_of(name, dict(sorted(points.items()))) for name, points in lines.items()]
    title = f"mean $Z_{{{key[2:]}}}$" if key.startswith("Z_") else figure.title
    plot_curves(axes, curves, symbol, title, figure.is_share)
    if len(ticks) <= MOST_TICKS:
        axes.set_xticks(list(ticks), [size.number for size in ticks.values()])
