"""The result of every estimator."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..files import PathLike
from ..messages import numbers
from . import archive, plots, tables

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Estimate:
    """Z_q for each example, with what it cost and how far to trust it.

    `log_value`, `value`, `stderr` and the flags have shape (B,), or (len(q), B) where q is a
    sequence.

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
        """The share of examples that `attack` or `pgd` did not break. None from the others."""
        robust = self.diagnostics.get("robust")
        return None if robust is None else float(robust.cpu().double().mean())

    def lower_bound(self, confidence: float = 0.95) -> Tensor:
        """A value that each example's true Z_q exceeds with at least this probability.

        It is Markov's inequality on an unbiased estimate of Z_q^q, so it holds however badly the
        sampler did. No upper bound follows: a mode that was missed leaves no trace.
        """
        if not 0 < confidence < 1:
            raise ValueError(f"confidence must lie between 0 and 1, as 0.95 does, got {confidence}")
        if self.stderr is None:
            raise ValueError(
                "this method has no unbiased weights, so it gives no bound: use mc or the default "
                "method. What pgd finds is itself a lower bound on the worst case"
            )
        q = self.log_value.new_tensor(self.q)[..., None]
        return (self.log_value + math.log1p(-confidence) / q).exp()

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
        examples = len(self.clean_loss)
        lines = [
            f"{self.estimator}: {examples} examples, {self.passes:g} passes each, "
            f"{self.backend} backend",
            f"  clean loss  {self.clean_loss.mean():.4g}",
        ]
        for row, q in enumerate(self.q if isinstance(self.q, tuple) else [self.q]):
            value = torch.atleast_2d(self.log_value)[row].cpu().double().exp()
            line = f"  {f'Z_{q:g}':<10}  {value.mean():.4g}"
            if self.stderr is not None and q < math.inf:
                errors = value * torch.atleast_2d(self.stderr)[row].cpu()
                line += f" ± {errors.nan_to_num().norm() / examples:.2g}"
            for name, flag in self.flags.items():
                if count := int(torch.atleast_2d(flag)[row].sum()):
                    line += f"  [{name}: {count}]"
            lines.append(line)
        if self.worst_transform:
            worst = int(self.worst_loss.argmax())
            parts = (f"{name} {numbers(v[worst])}" for name, v in self.worst_transform.items())
            lines.append(
                f"  worst loss  {self.worst_loss[worst]:.4g}, example {worst}: {', '.join(parts)}"
            )
        if self.robust_accuracy is not None:
            lines.append(f"  robust accuracy  {self.robust_accuracy:.2%}")
        if self.noise:
            lines.append(f"  noise       {self.noise}")
        return "\n".join(lines)
