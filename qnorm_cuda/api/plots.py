"""The plots that estimates, evaluations and comparisons share."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..messages import require_extra
from .binomial import clopper_pearson

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MARKERS = "osD^vPX"
MOST_LINES = 100  # of single examples, behind their mean
MOST_BANDS, LONGEST_NAME = 4, 56


class Curve(NamedTuple):
    """One line. Each of its arrays has an entry for each x.

    Attributes:
        band: The two ends of its interval.
        flagged: Which points to ring.
        each: The examples' own values, with a column for each example.
        style: Keywords for matplotlib, in place of a marker.
    """

    name: str
    x: Any
    y: Any
    band: Any = None
    flagged: Any = ()
    each: np.ndarray | None = None
    style: dict[str, Any] | None = None


def new_axes(ax: "Axes | None", panels: int = 1) -> Any:
    """The user's axes, or those of a new pyplot figure, which a notebook will show."""
    if ax is not None:
        return ax
    require_extra("evaluate", "matplotlib")
    from matplotlib import pyplot

    return pyplot.subplots(1, panels, figsize=(5.4 * panels, 3.6), layout="constrained")[1]


def plot_curves(
    axes: "Axes", curves: Sequence[Curve], xlabel: str, ylabel: str, is_share: bool = False
) -> None:
    """A share runs from 0 to 100%. Anything else that spans a factor of ten gets a log scale."""
    entries, rings = [], []
    for number, curve in enumerate(curves):
        x, y = np.array(curve.x, dtype=float), np.array(curve.y, dtype=float)
        style = {"marker": MARKERS[number % len(MARKERS)]} if curve.style is None else curve.style
        (line,) = axes.plot(x, y, zorder=3, label=curve.name, **style)
        faint: Any = {"color": line.get_color(), "alpha": 0.15}
        if curve.each is not None and len(curves) == 1:
            axes.plot(x, curve.each[:, :: -(-curve.each.shape[1] // MOST_LINES)], lw=0.8, **faint)
        if curve.band is not None and len(curves) <= MOST_BANDS:
            step: Any = "post" if "drawstyle" in style else None
            axes.fill_between(x, curve.band[0], curve.band[1], step=step, linewidth=0, **faint)
        if len(at := np.flatnonzero(curve.flagged)):
            rings = axes.plot(x[at], y[at], "o", ms=12, mfc="none", mec="crimson", label="flagged")
        entries += [line] * bool(curve.name)
    axes.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    values = np.concatenate([np.array(curve.y, dtype=float) for curve in curves])
    values = values[np.isfinite(values) & (values > 0)]
    if is_share:
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter("{x:.0%}")
    elif len(values) and values.max() > 10 * values.min():
        axes.set_yscale("log", nonpositive="mask")
        axes.set_ylim(bottom=max(axes.get_ylim()[0], values.min() / 100))  # not for one example
    if entries or rings:
        _add_legend(axes, entries + rings)


def _add_legend(axes: "Axes", lines: list[Any]) -> None:
    """Names are shown as they are, even with a dollar sign or a leading underscore."""
    legend, half = axes.legend(lines, [" "] * len(lines), frameon=False), LONGEST_NAME // 2
    for text, name in zip(legend.get_texts(), (line.get_label() for line in lines), strict=True):
        short = name if len(name) <= LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
        text.set(text=short, parse_math=False)


def plot_against_q(axes: "Axes", curves: Sequence[Curve], ylabel: str) -> None:
    """Each x is a q. They lie on a log scale, between the clean input (0) and the worst (inf)."""
    powers = sorted({q for curve in curves for q in curve.x})
    logs = {q: math.log10(q) for q in powers if 0 < q < math.inf}
    least, most = min(logs.values(), default=0), max(logs.values(), default=0)
    gap = max((most - least) / 3, 0.3)
    places = {0: least - gap, **logs, math.inf: most + gap}
    plot_curves(axes, [c._replace(x=[places[q] for q in c.x]) for c in curves], "q", ylabel)
    titles = [{0: "clean", math.inf: "worst"}.get(q, f"{q:g}") for q in powers]
    axes.set_xticks([places[q] for q in powers], titles)


def plot_distances(axes: "Axes", distances: Sequence[tuple[str, Tensor]], norm: float) -> None:
    """Robust accuracy against ε: the share of examples whose nearest wrong input is further off.

    The band is a 95% interval. A withheld distance leaves only that, in which it counts either way.
    """
    largest = max(float(values.nan_to_num(0, 0).max()) for _, values in distances)
    curves = []
    for name, values in distances:
        known = values[~values.isnan()].cpu().double().sort().values
        x = torch.cat(
            [known.new_tensor([0, 1.05 * largest or 1]), known[known.isfinite()]]
        ).unique()
        broken = torch.searchsorted(known, x, right=True)
        count, unknown = torch.full_like(broken, len(values)), len(values) - len(known)
        low = 1 - clopper_pearson(broken + unknown, count, 0.975)
        band = low.numpy(), clopper_pearson(count - broken, count, 0.975).numpy()
        share = (1 - broken.double() / len(values)).numpy() + (math.nan if unknown else 0)
        curves.append(Curve(name, x.numpy(), share, band, style={"drawstyle": "steps-post"}))
    xlabel = f"ε (ℓ{'∞' if norm == math.inf else 2})"
    plot_curves(axes, curves, xlabel, "robust accuracy", is_share=True)
