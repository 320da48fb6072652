"""The plots of evaluations. Each draws on axes, and returns what a legend should list."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ...api import mark_flagged, q_axis, use_log_scale
from ...messages import UsageError
from .risks import IF_RIGHT, conventions, failure_range
from .table import SIZES, Measured, Size, measured, size_of

if TYPE_CHECKING:
    from .evaluation import Evaluation

MARKERS = "osD^vPX"
MOST_DOTS, MOST_BANDS, MOST_TICKS, LONGEST_NAME = 200, 4, 8, 56

LEAST_RHO, RHO_POINTS = 1e-30, 600

Entries = list[tuple[Artist, str]]


def against_q(axes: Axes, runs: Sequence["Evaluation"], names: Sequence[str]) -> Entries:
    """Each run's mean loss, from the clean input through every q to the worst case."""
    curves = [_curve(run) for run in runs]
    places, entries, rings = q_axis(axes, (q for curve in curves for q in curve)), Entries(), []
    for curve, name in zip(curves, names, strict=True):
        values, sampling, dataset = np.array([m.mean for m in curve.values()], dtype=float).T
        values = np.where(np.isfinite(values) & (values > 0), values, np.nan)
        x, is_end = np.array([places[q] for q in curve]), np.isin(list(curve), (0, math.inf))
        marker = MARKERS[len(entries) % len(MARKERS)]
        (line,) = axes.plot(x[~is_end], values[~is_end], marker=marker)
        colour = line.get_color()
        axes.plot(x, values, ":", color=colour, linewidth=1)
        axes.plot(x[is_end], values[is_end], marker, color=colour, mfc="white")
        is_sound = np.array([not m.doubts for m in curve.values()])
        axes.vlines(x[is_sound], *_around(values[is_sound], sampling[is_sound]), color=colour)
        if len(runs) <= MOST_BANDS:
            axes.fill_between(x, *_around(values, dataset), color=colour, alpha=0.15, linewidth=0)
        rings += _ring(axes, x, values, list(curve.values()))
        entries.append((line, name))
    _style(axes, "mean loss")
    use_log_scale(axes)
    return [*entries, *rings[:1]]


def against_size(
    axes: Axes, runs: Sequence["Evaluation"], names: Sequence[str], key: str
) -> Entries:
    """One figure against ε or σ. Runs that share a name make one line."""
    lines: dict[str, list[tuple[Size, Measured]]] = {}
    for run, name in zip(runs, names, strict=True):
        size, figures = size_of(run.settings), {m.key: m for m in measured(run)}
        if size is None:
            raise UsageError(f"no one number gives the size of {name}'s noise: plot against q")
        if key not in figures:
            raise UsageError(f"{name} has no figure {key!r} to show: it has {', '.join(figures)}")
        lines.setdefault(name, []).append((size, figures[key]))
    entries, rings = Entries(), []
    for name, points in lines.items():
        sizes, found = zip(*sorted(points, key=lambda point: point[0].value), strict=True)
        x = np.array([size.value for size in sizes])
        values, _, dataset = np.array([m.mean for m in found], dtype=float).T
        if found[0].is_share:
            low, high = np.array([m.limits for m in found]).T
        else:
            values = np.where(np.isfinite(values) & (values > 0), values, np.nan)
            low, high = _around(values, dataset)
        (line,) = axes.plot(x, values, marker=MARKERS[len(entries) % len(MARKERS)])
        axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        rings += _ring(axes, x, values, found)
        entries.append((line, name))
    ticks = sorted({size for points in lines.values() for size, _ in points})
    if len(ticks) <= MOST_TICKS:
        axes.set_xticks([size.value for size in ticks], [size.number for size in ticks])
    axes.set_xlabel(" or ".join(dict.fromkeys(SIZES[size.name] for size in ticks)))
    _style(axes, f"mean $Z_{{{key[2:]}}}$" if key.startswith("Z_") else found[0].title)
    if found[0].is_share:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        use_log_scale(axes)
    return [*entries, *rings[:1]]


def against_rho(axes: Axes, runs: Sequence["Evaluation"], names: Sequence[str]) -> Entries:
    """ProbAcc at every ρ. The band spans the examples that could lie on either side."""
    for run, name in zip(runs, names, strict=True):
        if "failure_probability" not in run.examples:
            raise UsageError(
                f"{name} has no chances of failure to plot: evaluate it with --risks, and keep its "
                "examples.csv"
            )
    chances = np.concatenate([run.examples["failure_probability"].numpy() for run in runs])
    least = max(LEAST_RHO, chances[chances > 0].min(initial=1e-6) / 10)
    rho, entries = np.geomspace(least, 1, RHO_POINTS), Entries()
    for run, name in zip(runs, names, strict=True):
        colour = None
        for ending, some in conventions(run.examples).items():
            share, most, fewest = (
                np.sort(values.clamp_max(1).numpy()).searchsorted(rho, "right") / len(values)
                for values in (some["failure_probability"], *failure_range(some))
            )
            (line,) = axes.plot(rho, share, "--" if ending else "-", color=colour)
            colour, scope = line.get_color(), "right when clean" if ending == IF_RIGHT else "all"
            if not ending and len(runs) <= MOST_BANDS:
                axes.fill_between(rho, fewest, most, color=colour, alpha=0.15, linewidth=0)
            entries.append((line, f"{name} ({scope})" if name else scope))
    axes.set(xscale="log", xlabel="ρ", xlim=(least, 1), ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _style(axes, "ProbAcc")
    return entries


def spread(axes: Axes, evaluation: "Evaluation") -> Entries:
    """The examples' own losses at each point of the curve."""
    examples, places = evaluation.examples, q_axis(axes, _curve(evaluation))
    columns = [examples["clean_loss"], *examples["log_value"].exp(), examples["worst_loss"]]
    width = 0.5 * min(np.diff(list(places.values())))
    for place, column in zip(places.values(), columns, strict=False):  # it may lack a worst case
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
    _style(axes, "loss of an example")
    use_log_scale(axes)
    return []


def add_legend(owner: Axes | Figure, entries: Entries, place: Any = "best") -> None:
    """Names are shown as they are, even with a dollar sign or a leading underscore."""
    handles, names = zip(*entries, strict=True)
    legend = owner.legend(handles, [" "] * len(names), loc=place, frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        half = LONGEST_NAME // 2
        short = name if len(name) <= LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
        text.set(text=short, parse_math=False)


def render(draw: Callable[[Axes], Entries], kind: str) -> bytes:
    """The same plot gives the same bytes. In an SVG, the browser's fonts draw the text."""
    figure, content = Figure(layout="constrained"), io.BytesIO()
    if entries := draw(figure.subplots()):
        add_legend(figure, entries, "outside lower center")
    figure.set_size_inches(5.4, 3.4 + 0.22 * len(entries))
    style = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "qnorm"})
    with style, warnings.catch_warnings():
        if kind == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing")
        undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
        figure.savefig(content, format=kind, dpi=160, metadata=undated)
    return content.getvalue()


def _curve(evaluation: "Evaluation") -> dict[float, Measured]:
    """By q, where 0 stands for the clean input."""
    found = {m.key: m for m in measured(evaluation)}
    keys = {0: "clean_loss", **{q: f"Z_{q:g}" for q in evaluation.z}, math.inf: "adversarial_loss"}
    return {q: found[key] for q, key in keys.items() if key in found}


def _ring(axes: Axes, x: np.ndarray, values: np.ndarray, found: Sequence[Measured]) -> Entries:
    flagged = np.array([bool(m.flags) for m in found])
    rings = mark_flagged(axes, x[flagged], values[flagged])
    return [(ring, "some examples flagged") for ring in rings]


def _style(axes: Axes, label: str) -> None:
    axes.set_ylabel(label)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _around(values: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An error either side, as a factor, since a log scale has no room for one that reaches 0."""
    factor = np.exp(np.minimum(np.nan_to_num(errors / values), 3))
    return values / factor, values * factor
