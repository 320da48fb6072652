"""An evaluation's figures and sentences, which the terminal, notebooks and reports share."""

import html
import math
import textwrap
from typing import TYPE_CHECKING, Any, NamedTuple

from ...api import IN_DOUBT, html_table, shown
from ...messages import brief
from ..wording import counted
from .risks import CHANCE_KEYS, IF_RIGHT, SHARE_KEYS
from .summary import Mean, interval_of

if TYPE_CHECKING:
    from .evaluation import Evaluation

# The fields of an Evaluation that are means, in the order shown. Z_q follows the first.
LOSSES = ("clean_loss", "adversarial_loss")
SHARES = ("clean_accuracy", "random_accuracy", "robust_accuracy")
FROM_THE_ATTACK = ("adversarial_loss", "robust_accuracy")
SIZES = {"eps": "ε", "sigma": "σ"}  # the arguments that say how large a perturbation is

HEADINGS = ("", "mean", "sampling error", "data-set error", "flags")
SHARE_HEADINGS = ("", "share", "95% interval", "flags")
MOST_LISTED = 10
NOTHING_FOUND = ("no_failure", "unproven")  # flags that are no sign of a poor estimate
OF_THE_MODEL = {"nan", "no_gradient"}  # flags that no budget would clear
FLAG_MEANINGS = {
    "rising": "A longer search would probably have found higher losses, so the value may read low.",
    "disagree": "Independent draws were far apart, so the value is rougher than its error says.",
    "nan": "The loss was NaN somewhere, which counts as a wrong class and leaves no mean loss.",
    "no_gradient": "The model gave no gradient to follow, so what rests on a search is withheld.",
    IN_DOUBT: "The sampling error is left out, as a flagged example can be far outside it.",
    "no_failure": "No draw failed, which counts as a chance of 0. An attack may still succeed.",
    "rough": "The value rests on a few draws, so it may be far off: raise --risk-budget.",
    "too_close": "The chance of failure could lie on either side of ρ. It counts by its estimate.",
    "unproven": (
        "No draw failed, which counts as under ρ, but the plain draws are too few to prove that. "
        "The proved share leaves such examples out."
    ),
}


class Measured(NamedTuple):
    """One figure. Its `key` is its field's name, a key of `risks`, or like "Z_100"."""

    key: str
    mean: Mean
    flags: dict[str, int]
    examples: int
    is_risk: bool = False
    bound: float | None = None

    @property
    def title(self) -> str:
        if self.is_risk:
            scope = "right when clean" if self.key.endswith(IF_RIGHT) else "all"
            return f"{self.key.removesuffix(IF_RIGHT).replace('_', ' ')} ({scope})"
        return self.key if self.key.startswith("Z_") else self.key.replace("_", " ")

    @property
    def is_share(self) -> bool:
        return self.key.startswith((*SHARES, *SHARE_KEYS))

    @property
    def value(self) -> str:
        if self.bound is not None:  # rounded so that it still holds
            least = math.floor(1000 * self.bound) / 1000
            return f"> {least:.1%}" if self.is_share else f"< {1.005 * self.bound:.3g}"
        return shown(self.mean.value, ".1%" if self.is_share else ".4g")

    @property
    def doubts(self) -> int:
        """The flags that its sampling error does not allow for. With any, that is not shown."""
        if self.key.startswith(CHANCE_KEYS):
            return 0
        return sum(count for name, count in self.flags.items() if name not in NOTHING_FOUND)

    @property
    def errors(self) -> list[str]:
        if math.isnan(self.mean.value):
            return ["", ""]
        form = ".1%" if self.is_share else ".2g"
        texts = ["" if error is None else f"± {error:{form}}" for error in self.mean[1:]]
        if self.is_risk:
            texts = [text.replace("± 0.0%", "< 0.1%") for text in texts]
        return [IN_DOUBT if self.doubts else texts[0], texts[1]]

    @property
    def counts(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.flags.items())
        if not self.unproven or math.isnan(self.mean.value):
            return counts
        return f"{counts}; {max(self.mean.value - self.unproven, 0):.1%} proved"

    @property
    def unproven(self) -> float:
        """The share of the examples that count only because a search found nothing."""
        return self.flags.get("unproven", 0) / self.examples

    @property
    def limits(self) -> tuple[float, float]:
        """A share's 95% interval, in which each doubtful example may count either way."""
        low, high = interval_of(self.mean, self.examples)
        low, doubt = low * (1 if self.bound is None else self.bound), self.doubts / self.examples
        return max(low - doubt - self.unproven, 0.0), min(high + doubt, 1.0)

    @property
    def interval(self) -> str:
        if math.isnan(self.mean.value) or (self.mean.dataset_error is None and self.examples > 1):
            return ""  # it is withheld, or so by definition
        return "{:.1%} to {:.1%}".format(*self.limits)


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


def measured(evaluation: "Evaluation") -> list[Measured]:
    # The attack meets the model's own faults too, and each q has the same count of them.
    faults = {k: n for k, n in next(iter(evaluation.flags.values())).items() if k in OF_THE_MODEL}
    count = evaluation.count
    clean, *others = (
        Measured(key, mean, faults if key in FROM_THE_ATTACK else {}, count)
        for key in (*LOSSES, *SHARES)
        if (mean := getattr(evaluation, key)) is not None
    )
    norms = (
        Measured(f"Z_{q:g}", mean, evaluation.flags[q], count) for q, mean in evaluation.z.items()
    )
    risks = (
        Measured(key, Mean(*risk[:3]), risk.flags, risk.examples, True, risk.bound)
        for key, risk in (evaluation.risks or {}).items()
    )
    return [clean, *norms, *others, *risks]


def size_of(settings: dict[str, Any]) -> Size | None:
    """None unless one number gives the perturbation's size."""
    if isinstance(settings["eps"], float):
        return Size("eps", settings["eps"])
    return Size(*settings["size"]) if settings.get("size") else None


def perturbation_of(settings: dict[str, Any]) -> str:
    if (eps := settings["eps"]) is None:
        return settings["perturbation"]
    return f"ℓ∞ noise, {size_of(settings) or f'ε = {eps if isinstance(eps, str) else brief(eps)}'}"


def scope_of(evaluation: "Evaluation") -> str:
    source = f"{counted(evaluation.count)} from {evaluation.data}"
    if loss := evaluation.settings.get("loss"):
        return f"{source}, scored by the loss {loss}"
    return f"{source}, with labels from " + (evaluation.labels or "the model's own predictions")


def flag_meanings(evaluation: "Evaluation", shows_intervals: bool) -> dict[str, str]:
    """Of the flags that it has. A share that shows its interval is never marked as in doubt."""
    figures = measured(evaluation)
    kinds = sorted({name for figure in figures for name in figure.flags})
    kinds += [IN_DOUBT] * any(m.doubts and not (m.is_share and shows_intervals) for m in figures)
    return {kind: FLAG_MEANINGS.get(kind, "The value may be inexact.") for kind in kinds}


def flags_of(evaluation: "Evaluation") -> str:
    where = " in Z_q" if evaluation.risks else ""
    sentence = f"{evaluation.flagged:,} of {counted(evaluation.count)} flagged{where}."
    if set().union(*evaluation.flags.values()) - OF_THE_MODEL:
        budget = 5 * evaluation.settings["budget"]
        sentence += f" Flagged values may read low: raise the budget, as in --budget {budget}."
    return sentence


def _remarks(evaluation: "Evaluation", shows_intervals: bool) -> list[str]:
    meanings = map(": ".join, flag_meanings(evaluation, shows_intervals).items())
    return [flags_of(evaluation), *meanings, *evaluation.notes]


def _heading(evaluation: "Evaluation") -> str:
    return f"{evaluation.name} under {perturbation_of(evaluation.settings)}"


def as_text(evaluation: "Evaluation") -> str:
    rows = [HEADINGS, *((m.title, m.value, *m.errors, m.counts) for m in measured(evaluation))]
    width = max(17, *(len(row[0]) for row in rows))
    table = [f"{a:<{width}}{b:>10}{c:>16}{d:>16}   {e}".rstrip() for a, b, c, d, e in rows]
    sentences = [textwrap.fill(text, 100) for text in _remarks(evaluation, shows_intervals=False)]
    if skipped := evaluation.skipped:
        sentences.append(f"{counted(len(skipped))} skipped:")
        sentences += [f"  {entry['name']}: {entry['cause']}" for entry in skipped[:MOST_LISTED]]
        if len(skipped) > MOST_LISTED:
            sentences.append(f"  and {len(skipped) - MOST_LISTED:,} more, which results.json lists")
    return "\n".join([_heading(evaluation), scope_of(evaluation), "", *table, "", *sentences])


def as_html(evaluation: "Evaluation") -> str:
    def cells(m: Measured) -> tuple[str, ...]:
        interval = m.interval if m.is_share else ""
        return m.title, m.value, *(("", "") if m.is_share else m.errors), interval, m.counts

    headings = (*HEADINGS[:-1], *SHARE_HEADINGS[2:])
    caption = f"{_heading(evaluation)}: {scope_of(evaluation)}"
    remarks = [f"Warning. {text}" for text in evaluation.warnings]
    remarks += _remarks(evaluation, shows_intervals=True)
    return html_table(caption, headings, map(cells, measured(evaluation))) + paragraphs(remarks)


def paragraphs(texts: list[str]) -> str:
    return "".join(f'<p class="tex2jax_ignore mathjax_ignore">{html.escape(t)}</p>' for t in texts)
