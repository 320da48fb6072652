"""The result of every estimator."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..files import PathLike
from ..messages import numbers
from . import archive, plots, tables
from .binomial import clopper_pearson, require_confidence

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Estimate:
    """Z_q or another figure for each example, with what it cost and how far to trust it.

    `log_value`, `value`, `stderr` and the flags have shape (B,), or (len(q), B) where q is a
    sequence. q is None for a failure probability and for CVaR. A value that cannot be trusted is
    NaN: its flag says why, and `diagnostics["withheld_log_value"]` keeps what was measured.

    Attributes:
        stderr: The standard error of `log_value`, or None where the method claims none.
        flags: For each kind of trouble, which examples had it.
        diagnostics: Per-example figures that depend on the method, such as "acceptance".
        clean_loss: (B,) losses of the unperturbed inputs.
        worst_loss: (B,) largest losses seen, at `worst_input`, which is shaped like x.
        worst_transform: The parameters that made `worst_input`, by name. Empty for added noise.
        passes: Forward and backward passes an example, for all q. A forward alone is a half.
        backend: What really ran, "native" or "torch".
        noise: The perturbation in words, with what it does at the bounds. None in old files.
        settings: The call's arguments, with the seed that repeats it.
    """

    estimator: str
    q: float | tuple[float, ...] | None
    log_value: Tensor
    stderr: Tensor | None = None
    flags: dict[str, Tensor] = field(default_factory=dict)
    diagnostics: dict[str, Tensor] = field(default_factory=dict)
    clean_loss: Tensor
    worst_loss: Tensor
    worst_input: Tensor
    worst_transform: dict[str, Tensor]
    passes: float
    backend: str
    noise: str | None = None
    settings: dict[str, Any]

    @property
    def value(self) -> Tensor:
        return self.log_value.exp()

    @property
    def flagged(self) -> Tensor:
        """Whether any flag is set."""
        return torch.stack(list(self.flags.values())).any(0)

    @property
    def robust_accuracy(self) -> float | None:
        """The share of examples that `attack` or `pgd` did not break. None from the others.

        It is NaN if any of those had no gradient, since then nothing shows that it is robust.
        """
        if (robust := self.diagnostics.get("robust")) is None:
            return None
        is_unknown = "no_gradient" in self.flags and (robust & self.flags["no_gradient"]).any()
        share = self.diagnostics.get("accuracy", robust)  # of a randomised model's calls
        return math.nan if is_unknown else float(share.cpu().double().mean())

    def lower_bound(self, confidence: float = 0.95) -> Tensor:
        """A value that each example's true figure exceeds with at least this probability.

        It is Markov's inequality on an unbiased estimate of Z_q^q, or of a probability, so it holds
        however badly the sampler did.
        """
        require_confidence(confidence)
        if "quantile" in self.diagnostics:
            raise ValueError(
                "cvar rests on an estimated quantile, so it gives no bound: see stderr"
            )
        if self.stderr is None:
            raise ValueError(
                "this method has no unbiased weights, so it gives no bound: use mc or the default "
                "method. What pgd finds is itself a lower bound on the worst case"
            )
        q = self.log_value.new_tensor(self.q or 1)[..., None]
        return (self.log_value + math.log1p(-confidence) / q).exp()

    def upper_bound(self, confidence: float = 0.95) -> Tensor:
        """A value that each true failure probability lies below with at least this probability.

        It is the exact binomial bound from the plain draws, so it cannot fall below about 3 over
        their number. Tilted draws give none, since a way to fail that they missed leaves no trace.
        """
        require_confidence(confidence)
        if self.estimator == "failure_probability" and not len(self.clean_loss):
            return self.value
        if "plain_failures" not in self.diagnostics:
            raise ValueError(
                "only failure_probability has an upper bound: no number of draws can bound a loss"
            )
        failures, draws = (self.diagnostics[name] for name in ("plain_failures", "plain_draws"))
        return clopper_pearson(failures, draws, confidence)

    def to_frame(self) -> "DataFrame":
        """A pandas table with a row for each example and q."""
        return tables.frame_of(self)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the values against q, or by example if there are not several. Returns the axes."""
        return plots.plot_estimate(self, ax)

    def save(self, path: PathLike) -> None:
        """Writes one file, which `qnorm_cuda.load` reads."""
        archive.write_archive(self, path)

    def _repr_html_(self) -> str:
        return tables.html_of(self)

    def __float__(self) -> float:
        if self.log_value.dim() == 2 and len(self.log_value) > 1:
            raise TypeError(f"float() needs one q, got q={self.q}: use .value.mean(dim=1)")
        return float(self.log_value.cpu().double().exp().mean())

    def __repr__(self) -> str:
        lines = [f"{tables.caption_of(self)}, {self.backend} backend"]
        lines.append(f"  clean loss  {self.clean_loss.mean():.4g}")
        for row in tables.summary_rows(self):
            title = "Z_inf" if row.title == tables.WORST else row.title
            flags = "".join(f"  [{name}: {count}]" for name, count in row.flags.items())
            lines.append(f"  {title:<10}  {row.mean} {row.error}".rstrip() + flags)
        if self.worst_transform:
            worst = int(self.worst_loss.argmax())
            parts = (f"{name} {numbers(v[worst])}" for name, v in self.worst_transform.items())
            lines.append(
                f"  worst loss  {self.worst_loss[worst]:.4g}, example {worst}: {', '.join(parts)}"
            )
        if self.robust_accuracy is not None:
            lines.append(f"  robust accuracy  {tables.shown(self.robust_accuracy, '.2%')}")
        if self.noise:
            lines.append(f"  noise       {self.noise}")
        return "\n".join(lines)
