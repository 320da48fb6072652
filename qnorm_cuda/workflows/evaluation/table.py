"""An evaluation's figures as a reader sees them, which its tables and plots share."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...api import IN_DOUBT, Curve, shown
from ...messages import brief
from .summary import IF_RIGHT, Z_95, Mean, Summary, interval_of

# The fields of a summary that are means, in the order shown. Z_q follows the first.
MEANS = ("clean_loss", "adversarial_loss", "clean_accuracy", "random_accuracy", "robust_accuracy")
SIZES = {"eps": "ε", "sigma": "σ"}  # the arguments that say how large a perturbation is
CHANCES = ("failure_probability", "stays_right")  # whose errors cover their flagged examples
NOTHING_FOUND = ("no_failure", "unproven")  # flags that are no sign of a poor estimate
OF_THE_MODEL = {"nan", "no_gradient"}  # flags that no budget would clear


class Figure(NamedTuple):
    """Its `key` is its field's name, a key of `risks` or `others`, or like "Z_100"."""

    key: str
    title: str
    mean: Mean
    examples: int
    flags: dict[str, int]
    bound: float | None = None

    @property
    def is_share(self) -> bool:
        return "accuracy" in self.key or self.key.startswith(("stays_right", "ProbAcc"))

    @property
    def value(self) -> str:
        if self.bound is not None:  # rounded so that it still holds
            least = math.floor(1000 * self.bound) / 1000
            return f"> {least:.1%}" if self.is_share else f"< {1.005 * self.bound:.3g}"
        return shown(self.mean.value, ".1%" if self.is_share else ".4g")

    @property
    def doubts(self) -> int:
        """The flags that its sampling error does not allow for. With any, that is not shown."""
        if self.key.startswith(CHANCES):
            return 0
        return sum(count for name, count in self.flags.items() if name not in NOTHING_FOUND)

    @property
    def errors(self) -> list[str]:
        if math.isnan(self.mean.value):
            return ["", ""]
        form = ".1%" if self.is_share else ".2g"
        texts = ["" if error is None else f"± {error:{form}}" for error in self.mean[1:]]
        if self.key not in MEANS:
            texts = [text.replace("± 0.0%", "< 0.1%") for text in texts]
        return [IN_DOUBT if self.doubts else texts[0], texts[1]]

    @property
    def counts(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in self.flags.items())

    @property
    def limits(self) -> tuple[float, float]:
        """A 95% interval. In a share's, each doubtful example may count either way."""
        value, sampling, dataset = self.mean
        if not self.is_share:  # as a factor either side, since a loss is positive and skewed
            if dataset is None or not 0 < value < math.inf:
                return value, value
            reach = min(Z_95 * math.hypot(sampling or 0, dataset) / value, 10)
            most = 1 if self.key.startswith(CHANCES) else math.inf
            return value * math.exp(-reach), min(value * math.exp(reach), most)
        low, high = interval_of(self.mean, self.examples)
        doubt, unproven = (n / self.examples for n in (self.doubts, self.flags.get("unproven", 0)))
        low *= 1 if self.bound is None else self.bound
        return max(low - doubt - unproven, 0.0), min(high + doubt, 1.0)

    @property
    def interval(self) -> str:
        (low, high), form = self.limits, ".1%" if self.is_share else ".3g"
        return f"{low:{form}} to {high:{form}}" if low < high else ""

    def in_full(self) -> dict[str, Any]:
        """Its columns in a frame, by what they add to its key."""
        found = {"": self.mean.value, "_bound": self.bound, "_flags": self.counts or None}
        if self.is_share or self.interval:
            found["_low"], found["_high"] = self.limits
        if not self.is_share:
            found["_dataset_error"] = self.mean.dataset_error
            found["_sampling_error"] = math.nan if self.doubts else self.mean.sampling_error
        return found


class Size(NamedTuple):
    name: str
    value: float

    @property
    def number(self) -> str:
        levels = self.value * 255
        is_levels = 0 < self.value < 0.2 and math.isclose(levels, round(levels))
        return f"{levels:.0f}/255" if is_levels else f"{self.value:g}"

    def __str__(self) -> str:
        return f"{SIZES[self.name]} = {self.number}"


def figures_of(run: Summary) -> dict[str, Figure]:
    # Earlier releases counted the model's faults only among the flags of each q.
    faults = run.faults or next(iter(run.flags.values()), {})
    faults = {name: count for name, count in faults.items() if name in OF_THE_MODEL}
    found = [
        Figure(key, key.replace("_", " "), mean, run.count, faults if is_searched else {})
        for key, is_searched in zip(MEANS, (False, True, False, False, True), strict=True)
        if (mean := getattr(run, key)) is not None
    ]
    found[1:1] = (Figure(k := f"Z_{q:g}", k, z, run.count, run.flags[q]) for q, z in run.z.items())
    risks = sorted((run.risks or {}).items(), key=lambda risk: risk[0].endswith(IF_RIGHT))
    for key, risk in (*(run.others or {}).items(), *risks):
        title = key.removesuffix(IF_RIGHT).replace("_", " ")
        if key in (run.risks or {}):
            title += " (right when clean)" if key.endswith(IF_RIGHT) else " (all)"
        found.append(Figure(key, title, Mean(*risk[:3]), *risk[3:]))
    return {figure.key: figure for figure in found}


def curve_of(name: str, points: Mapping[float, Figure]) -> Curve:
    figures = points.values()
    band = list(zip(*(figure.limits for figure in figures), strict=True))
    values, flagged = [f.mean.value for f in figures], [bool(f.flags) for f in figures]
    return Curve(name, list(points), values, band, flagged)


def size_of(settings: dict[str, Any]) -> Size | None:
    """None unless one number gives the perturbation's size."""
    if isinstance(settings["eps"], float):
        return Size("eps", settings["eps"])
    return Size(*settings["size"]) if settings.get("size") else None


def perturbation_of(settings: dict[str, Any]) -> str:
    if (eps := settings["eps"]) is None:
        return settings["perturbation"]
    return f"ℓ∞ noise, {size_of(settings) or f'ε = {eps if isinstance(eps, str) else brief(eps)}'}"
