"""What `evaluate` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ...api import long_frame, new_axes, write_archive
from ...files import PathLike
from ...messages import UsageError, require_choice
from ...pickles import settle
from . import table
from .risks import Risk
from .summary import Mean

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Evaluation:
    """A model's robustness on a data set. It prints as a table.

    Each figure has a `value`, which is a mean over the examples, a `sampling_error` and a
    `dataset_error`. One that was not measured is None, as the accuracies are with `loss=`.

    Attributes:
        labels: Where the labels came from, or None if the clean predictions stood in for them.
        count: The examples that were measured, which leaves out those in `skipped`.
        z: Z_q for each q.
        risks: Those asked for, of "failure_probability", "stays_right", "ProbAcc_0.01" and the
            like, and "CVaR_0.05". With "_if_right" added, over the examples right when clean.
        flagged: How many examples have a flag at any q. `flags` counts each kind at each q.
        examples: Tensors of shape (count,), or (len(z), count) for "log_value", "stderr" and
            "flagged".
        example_names: Their files, or their places in the data.
    """

    name: str
    data: str
    labels: str | None
    count: int
    clean_loss: Mean
    clean_accuracy: Mean | None = None
    random_accuracy: Mean | None = None
    z: dict[float, Mean]
    adversarial_loss: Mean | None = None
    robust_accuracy: Mean | None = None
    risks: dict[str, Risk] | None = None
    flagged: int
    flags: dict[float, dict[str, int]]
    skipped: list[dict[str, str]]
    notes: list[str]
    warnings: list[str]
    settings: dict[str, Any]
    versions: dict[str, str]
    examples: dict[str, Tensor] = field(default_factory=dict)
    example_names: Sequence[str] = ()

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
        columns |= {"q": np.array(list(self.z))[:, None], "value": others["log_value"].exp()}
        by_q = {name: values for name, values in others.items() if values.dim() == 2}
        return long_frame(columns | by_q | others)

    def plot(self, ax: "Axes | None" = None, *, against: str = "q") -> "Axes":
        """Draws the mean loss from clean, through each q, to the worst case. Returns the axes.

        Against "rho", it draws the share of examples whose chance of failure is under ρ.
        """
        require_choice("against", against, ("q", "rho"))
        axes = new_axes(ax)
        from . import figures

        draw = figures.against_q if against == "q" else figures.against_rho
        figures.add_legend(axes, draw(axes, [self], [self.name]))
        return axes

    def save(self, path: PathLike) -> None:
        """Writes one file, which `qnorm_cuda.load` reads."""
        write_archive(self, path)

    def __repr__(self) -> str:
        return table.as_text(self)

    def _repr_html_(self) -> str:
        return table.as_html(self)


settle(Evaluation, Mean, Risk)
