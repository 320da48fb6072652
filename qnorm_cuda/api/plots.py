"""An estimate's plot, and the parts that other plots share with it."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from ..messages import require_extra
from .tables import by_q, doubted_by_q, flagged_by_q, powers_of, title_of

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

    from .estimate import Estimate

MOST_LINES = 100  # of single examples, behind their mean


def new_axes(ax: "Axes | None") -> "Axes":
    """The user's axes, or those of a new pyplot figure, which a notebook will show."""
    if ax is not None:
        return ax
    require_extra("evaluate", "matplotlib")
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(5.4, 3.6), layout="constrained")[1]


def q_axis(axes: "Axes", powers: Iterable[float]) -> dict[float, float]:
    """Where each q lies: on a log scale, between the clean input (0) and the worst case (inf)."""
    powers = set(powers)
    logs = {q: math.log10(q) for q in sorted(powers - {0, math.inf})}
    least, most = min(logs.values(), default=0), max(logs.values(), default=0)
    gap = max((most - least) / 3, 0.3)
    places = {
        q: x for q, x in {0: least - gap, **logs, math.inf: most + gap}.items() if q in powers
    }
    titles = [{0: "clean", math.inf: "worst"}.get(q, f"{q:g}") for q in places]
    axes.set_xticks(list(places.values()), titles)
    axes.set(xlabel="q", xlim=(min(places.values()) - gap / 2, max(places.values()) + gap / 2))
    return places


def mark_flagged(axes: "Axes", x: np.ndarray, y: np.ndarray) -> "list[Artist]":
    """Rings the points, if there are any."""
    if not len(x):
        return []
    return [*axes.plot(x, y, "o", ms=12, mfc="none", mec="crimson", mew=1.2, label="flagged")]


def use_log_scale(axes: "Axes") -> None:
    """Where the values span more than a factor of ten. Its ticks are hard to read otherwise."""
    values = np.array([y for line in axes.lines for y in np.ravel(line.get_ydata())], dtype=float)
    values = values[np.isfinite(values) & (values > 0)]
    if len(values) and values.max() > 10 * values.min():
        axes.set_yscale("log", nonpositive="mask")


def plot_estimate(estimate: "Estimate", ax: "Axes | None") -> "Axes":
    axes, powers = new_axes(ax), powers_of(estimate)
    values, flagged = (
        by_q(estimate, estimate.log_value.cpu().double().exp()),
        flagged_by_q(estimate),
    )
    if not values.size:
        return axes
    if len(powers) > 1:
        places, order = q_axis(axes, powers), np.argsort(powers)
        x, values = np.array([places[q] for q in sorted(powers)]), values[order]
        means, flagged = values.mean(1), flagged[order].sum(1) > 0
        (mean,) = axes.plot(x, means, "o-", zorder=3, label=f"{estimate.estimator}, mean")
        some = values[:, :: -(-values.shape[1] // MOST_LINES)]
        axes.plot(x, some, color=mean.get_color(), alpha=0.2, linewidth=0.8)
        mark_flagged(axes, x[flagged], means[flagged])
        axes.set_ylabel("$Z_q$")
    else:
        x, values, flagged = np.arange(values.shape[1]), values[0], flagged[0]
        (dots,) = axes.plot(x, values, "o", ms=4, label=estimate.estimator)
        if estimate.stderr is not None:
            factor = np.exp(np.nan_to_num(by_q(estimate, estimate.stderr)[0], posinf=0))
            shown = ~doubted_by_q(estimate)[0]
            ends = (values / factor)[shown], (values * factor)[shown]
            axes.vlines(x[shown], *ends, color=dots.get_color())
        mark_flagged(axes, x[flagged], values[flagged])
        if (zero := values == 0).any():  # a log scale has no place for them
            edge = axes.get_xaxis_transform()
            axes.plot(x[zero], 0 * x[zero], "kv", transform=edge, clip_on=False, label="zero")
        axes.set(xlabel="example", ylabel=title_of(estimate, powers[0]))
        axes.locator_params(axis="x", integer=True)
    use_log_scale(axes)
    axes.legend(frameon=False)
    return axes
