"""What `evaluate` returns, with the table and sentences that the terminal and the report share."""

import math
import textwrap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ...messages import brief
from ..wording import counted
from .summary import Mean

HEADINGS = ("", "mean", "sampling error", "data-set error", "flags")
MOST_LISTED = 10


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Evaluation:
    """A model's robustness on a data set. It prints as a table.

    Each figure has a `value`, which is a mean over the examples, a `sampling_error` and a
    `dataset_error`.

    Attributes:
        labels: Where the labels came from, or None if the clean predictions stood in for them.
        count: The examples that were measured, which leaves out those in `skipped`.
        z: Z_q for each q.
        flagged: How many examples have any flag. `flags` counts each kind at each q.
        examples: Tensors of shape (count,), or (len(z), count) for "log_value", "stderr" and
            "flagged".
    """

    name: str
    data: str
    labels: str | None
    count: int
    clean_loss: Mean
    clean_accuracy: Mean
    random_accuracy: Mean
    z: dict[float, Mean]
    adversarial_loss: Mean
    robust_accuracy: Mean
    flagged: int
    flags: dict[float, dict[str, int]]
    skipped: list[dict[str, str]]
    notes: list[str]
    warnings: list[str]
    settings: dict[str, Any]
    versions: dict[str, str]
    examples: dict[str, Tensor] = field(default_factory=dict)

    def __repr__(self) -> str:
        return as_text(self)


class Line(NamedTuple):
    title: str
    value: str
    sampling_error: str
    dataset_error: str
    flags: str


def lines_of(evaluation: Evaluation) -> list[Line]:
    def line(title: str, mean: Mean, flags: dict[str, int] | None = None) -> Line:
        value, error = ("{:.1%}", "± {:.1%}") if "accuracy" in title else ("{:.4g}", "± {:.2g}")
        errors = ("" if e is None else error.format(e) for e in mean[1:])
        counts = ", ".join(f"{count} {name}" for name, count in (flags or {}).items())
        return Line(title, value.format(mean.value), next(errors), next(errors), counts)

    # The worst case rests on the gradient too, and each q has the same count of those without one.
    blind = {k: n for k, n in next(iter(evaluation.flags.values())).items() if k == "no_gradient"}
    return [
        line("clean loss", evaluation.clean_loss),
        *(line(f"Z_{q:g}", mean, evaluation.flags[q]) for q, mean in evaluation.z.items()),
        line("adversarial loss", evaluation.adversarial_loss, blind),
        line("clean accuracy", evaluation.clean_accuracy),
        line("random accuracy", evaluation.random_accuracy),
        line("robust accuracy", evaluation.robust_accuracy, blind),
    ]


def perturbation_of(settings: dict[str, Any]) -> str:
    if (eps := settings["eps"]) is None:
        return settings["perturbation"]
    if not isinstance(eps, float):
        return f"ℓ∞ noise, ε = {eps if isinstance(eps, str) else brief(eps)}"
    is_levels = 0 < eps < 0.2 and math.isclose(eps * 255, round(eps * 255))
    return f"ℓ∞ noise, ε = {f'{eps * 255:.0f}/255' if is_levels else f'{eps:g}'}"


def scope_of(evaluation: Evaluation) -> str:
    labels = evaluation.labels or "the model's own predictions"
    return f"{counted(evaluation.count)} from {evaluation.data}, with labels from {labels}"


def flags_of(evaluation: Evaluation) -> str:
    kinds = {name for counts in evaluation.flags.values() for name in counts}
    sentence = f"{evaluation.flagged:,} of {counted(evaluation.count)} flagged."
    if kinds - {"nan", "no_gradient"}:
        budget = 5 * evaluation.settings["budget"]
        sentence += f" Flagged values may read low: raise the budget, as in --budget {budget}."
    if "nan" in kinds:
        sentence += " Where the flag is nan, the model's loss was NaN somewhere."
    if "no_gradient" in kinds:
        sentence += (
            " Where it is no_gradient, the model gave no gradient to follow, so the losses may be "
            "far too low and the robust accuracy too high."
        )
    return sentence


def as_text(evaluation: Evaluation) -> str:
    rows = [HEADINGS, *lines_of(evaluation)]
    table = [f"{a:<17}{b:>10}{c:>16}{d:>16}   {e}".rstrip() for a, b, c, d, e in rows]
    sentences = [textwrap.fill(text, 100) for text in (flags_of(evaluation), *evaluation.notes)]
    if skipped := evaluation.skipped:
        sentences.append(f"{counted(len(skipped))} skipped:")
        sentences += [f"  {entry['name']}: {entry['cause']}" for entry in skipped[:MOST_LISTED]]
        if len(skipped) > MOST_LISTED:
            sentences.append(f"  and {len(skipped) - MOST_LISTED:,} more, which results.json lists")
    heading = f"{evaluation.name} under {perturbation_of(evaluation.settings)}"
    return "\n".join([heading, scope_of(evaluation), "", *table, "", *sentences])
