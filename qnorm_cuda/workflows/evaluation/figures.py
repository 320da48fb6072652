"""The report's two plots."""

import io
import math
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .evaluation import Evaluation

MARKERS = "osD^vPX"
MOST_DOTS = 200


def curve(evaluations: Sequence[Evaluation], names: Sequence[str]) -> Figure:
    """Each run's mean loss, from the clean input through every q to the worst case."""
    powers = sorted({q for evaluation in evaluations for q in evaluation.z})
    axes, places = _axes(powers, "mean loss", extra_height=0.22 * len(names) * (len(names) > 1))
    handles = []
    for number, evaluation in enumerate(evaluations):
        means = [evaluation.clean_loss, *evaluation.z.values(), evaluation.adversarial_loss]
        values, sampling, dataset = np.array(means, dtype=float).T
        values = np.where(np.isfinite(values) & (values > 0), values, np.nan)
        x = [places[q] for q in (0, *evaluation.z, math.inf)]
        colour, marker = f"C{number}", MARKERS[number % len(MARKERS)]
        axes.plot(x, values, ":", color=colour, linewidth=1)
        handles += axes.plot(x[1:-1], values[1:-1], color=colour, marker=marker)
        axes.plot(x[:: len(x) - 1], values[:: len(x) - 1], marker, color=colour, mfc="white")
        axes.vlines(x, *_around(values, sampling), color=colour)
        axes.fill_between(x, *_around(values, dataset), color=colour, alpha=0.15, linewidth=0)
    if len(names) > 1:
        legend = axes.figure.legend(handles, names, loc="outside lower center", frameon=False)
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(
                text=name if len(name) <= 56 else f"{name[:27]}…{name[-28:]}", parse_math=False
            )
    return _finished(axes)


def spread(evaluation: Evaluation) -> Figure:
    """The examples' own losses at each point of the curve."""
    examples, powers = evaluation.examples, list(evaluation.z)
    axes, places = _axes(powers, "loss of an example")
    columns = [examples["clean_loss"], *examples["log_value"].exp(), examples["worst_loss"]]
    width = 0.5 * min(np.diff(list(places.values())))
    for place, column in zip(places.values(), columns, strict=True):
        values = column[column.isfinite() & (column > 0)].numpy()
        dots = values[:: max(1, -(-len(values) // MOST_DOTS))]
        jitter = np.arange(len(dots)) * 0.618 % 1 - 0.5 * (len(dots) > 1)
        alpha, size = (0.35, 6) if len(dots) > 30 else (0.8, 10)
        axes.plot(place + 0.8 * width * jitter, dots, ".", color="C0", alpha=alpha, ms=size, mew=0)
        if len(values) >= 5:
            axes.boxplot(
                values,
                positions=[place],
                widths=width,
                whis=(5, 95),
                showfliers=False,
                manage_ticks=False,
                medianprops={"color": "C1", "linewidth": 2},
            )
    return _finished(axes)


def render(figure: Figure, kind: str) -> bytes:
    """The same figure gives the same bytes. In an SVG, the browser's fonts draw the text."""
    content = io.BytesIO()
    style = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "qnorm"})
    with style, warnings.catch_warnings():
        if kind == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing")
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
        figure.savefig(content, format=kind, dpi=160, metadata=undated)
    return content.getvalue()


def _axes(
    powers: Sequence[float], label: str, extra_height: float = 0
) -> tuple[Axes, dict[float, float]]:
    """q runs on a log scale, between places for the clean input (0) and the worst case (inf)."""
    logs = [math.log10(q) for q in powers]
    gap = max((logs[-1] - logs[0]) / 3, 0.3)
    places = {0: logs[0] - gap, **dict(zip(powers, logs, strict=True)), math.inf: logs[-1] + gap}
    axes = Figure(figsize=(5.4, 3.4 + extra_height), layout="constrained").subplots()
    axes.set_xticks(list(places.values()), ["clean", *(f"{q:g}" for q in powers), "worst"])
    axes.set(xlabel="q", ylabel=label, xlim=(places[0] - gap / 2, places[math.inf] + gap / 2))
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    return axes, places


def _around(values: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An error either side, as a factor, since a log scale has no room for one that reaches 0."""
    factor = np.exp(np.minimum(np.nan_to_num(errors / values), 3))
    return values / factor, values * factor


def _finished(axes: Axes) -> Figure:
    # Every loss may be zero, or NaN.
    if any((np.asarray(line.get_ydata()) > 0).any() for line in axes.lines):
        axes.set_yscale("log")
    assert isinstance(axes.figure, Figure)
    return axes.figure
