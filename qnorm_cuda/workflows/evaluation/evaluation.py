"""What `evaluate` returns."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...api import IN_DOUBT, Table, long_frame, new_axes, write_archive
from ...files import PathLike
from ...messages import UsageError, require_choice
from ...pickles import settle
from ..wording import counted
from .measurement import Plot
from .measurements import KINDS, MEANINGS, PLOTS
from .summary import Mean, Risk, Summary
from .table import OF_THE_MODEL, figures_of, perturbation_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

HEADINGS = ("", "mean", "sampling error", "data-set error", "flags")
MOST_LISTED = 10
FLAG_MEANINGS = MEANINGS | {
    "nan": "The loss was NaN somewhere, which counts as a wrong class and leaves no mean loss.",
    "no_gradient": "The model gave no gradient to follow, so what rests on a search is withheld.",
    IN_DOUBT: "The sampling error is left out, as a flagged example can be far outside it.",
}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Evaluation(Summary):
    """A model's robustness on a data set. It prints as a table.

    Each figure has a `value`, which is a mean over the examples, a `sampling_error` and a
    `dataset_error`. One that was not measured is None, as the accuracies are with `loss=`.

    Attributes:
        labels: Where the labels came from, or None if the clean predictions stood in for them.
        count: The examples that were measured, which leaves out those in `skipped`.
        z: Z_q for each q.
        risks: Those asked for, of "failure_probability", "stays_right", "ProbAcc_0.01",
            "ProbAcc_0.01_proved" and the like, and "CVaR_0.05". With "_if_right" added, over the
            examples that are right when clean.
        others: The figures of any other measurements, such as "median_distance".
        flagged: How many examples have a flag at any q. `flags` counts each kind at each q, and
            `faults` those that any search met and no budget would clear.
        examples: Tensors of shape (count,), or (len(z), count) for "log_value", "stderr" and
            "flagged".
        example_names: Their files, or their places in the data.
    """

    def to_frame(self) -> "DataFrame":
        """A pandas table with a row for each example and q. `compare` gives one of the means."""
        if not self.examples:
            raise UsageError(
                "this evaluation was read without its examples.csv, so it has only the means: "
                "qnorm_cuda.compare(evaluation).to_frame() gives those"
            )
        others = dict(self.examples)
        columns: dict[str, Any] = {"example": others.pop("index")}
        if self.example_names:
            columns["name"] = np.array(self.example_names, dtype=object)
        if self.z:
            columns |= {"q": np.array(list(self.z))[:, None], "value": others["log_value"].exp()}
        by_q = {name: values for name, values in others.items() if values.dim() == 2}
        return long_frame(columns | by_q | others)

    def plot(self, ax: "Axes | None" = None, *, against: str | None = None) -> "Axes":
        """Draws a curve, by default the first of these that was measured. Returns the axes.

        Against "q" it is the mean loss from clean to the worst case, against "rho" ProbAcc, and
        against "eps" the robust accuracy that the distances give.
        """
        draw = choose_plot([self], against).draw
        draw(axes := new_axes(ax), [(self.name, self)])
        return axes

    def save(self, path: PathLike) -> None:
        """Writes one file, which `qnorm_cuda.load` reads."""
        write_archive(self, path)

    def __repr__(self) -> str:
        figures = figures_of(self).values()
        rows = [HEADINGS, *((f.title, f.value, *f.errors, f.counts) for f in figures)]
        width = max(17, *(len(row[0]) for row in rows))
        table = [f"{a:<{width}}{b:>10}{c:>16}{d:>16}   {e}".rstrip() for a, b, c, d, e in rows]
        sentences = [textwrap.fill(text, 100) for text in (*_on_flags(self, rows), *self.notes)]
        if skipped := [f"  {entry['name']}: {entry['cause']}" for entry in self.skipped]:
            sentences += [f"{counted(len(skipped))} skipped:", *skipped[:MOST_LISTED]]
        if len(skipped) > MOST_LISTED:
            sentences.append(f"  and {len(skipped) - MOST_LISTED:,} more, which results.json lists")
        heading = f"{self.name} under {perturbation_of(self.settings)}"
        return "\n".join([heading, _scope(self), "", *table, "", *sentences])

    def _repr_html_(self) -> str:
        table, warnings = table_of(self), (f"Warning. {text}" for text in self.warnings)
        return table._replace(notes=[*warnings, *table.notes, *self.notes]).html()


def choose_plot(runs: Sequence[Summary], against: str | None) -> Plot:
    if against is not None:
        require_choice("against", against, tuple(PLOTS))
    shared = (key for key, plot in PLOTS.items() if all(map(plot.is_in, runs)))
    plot = PLOTS[against or next(shared, "q")]
    for run in (run for run in runs if not plot.is_in(run)):
        name = next(kind.asked_as for kind in KINDS.values() if kind.plot is plot)
        raise UsageError(
            f"{run.name} has nothing to plot against {plot.against}: evaluate it with --measure "
            f"{name}, and keep its examples.csv"
        )
    return plot


def table_of(run: Summary) -> Table:
    """For a page or a notebook. A share's interval takes the place of its errors."""
    rows = [
        (f.title, f.value, *(("", "") if f.is_share else f.errors), f.interval, f.counts)
        for f in figures_of(run).values()
    ]
    caption = f"{run.name} under {perturbation_of(run.settings)}: {_scope(run)}"
    return Table((*HEADINGS[:-1], "95% interval", "flags"), rows, 1, _on_flags(run, rows), caption)


def _scope(run: Summary) -> str:
    source = f"{counted(run.count)} from {run.data}"
    if loss := run.settings.get("loss"):
        return f"{source}, scored by the loss {loss}"
    return f"{source}, with labels from " + (run.labels or "the model's own predictions")


def _on_flags(run: Summary, rows: Sequence[Sequence[str]]) -> list[str]:
    """How many examples are flagged, and what each word in these rows means."""
    where = " in Z_q" if run.z and (run.risks or run.others) else ""
    count = f"{run.flagged:,} of {counted(run.count)} flagged{where}."
    if set().union(*run.flags.values()) - OF_THE_MODEL:
        budget = 5 * run.settings["budget"]
        count += f" Flagged values may read low: raise the budget, as in --budget {budget}."
    words = sorted({name for figure in figures_of(run).values() for name in figure.flags})
    words += [IN_DOUBT] * any(IN_DOUBT in row for row in rows)
    meanings = [f"{word}: {FLAG_MEANINGS.get(word, 'The value may be inexact.')}" for word in words]
    return [count] * bool(run.z or run.flagged) + meanings


settle(Evaluation, Mean, Risk)
