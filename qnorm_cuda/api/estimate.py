"""The result of every estimator."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..messages import numbers
from .binomial import clopper_pearson, require_confidence

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

    from ..files import PathLike

WORST = "worst loss"
# An attack stops at a wrong class, short of the largest loss.
TITLES = {"min_distance": "median distance", "attack": "loss found"}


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
        from .tables import long_frame

        count, log_value = len(self.clean_loss), self._by_q(self.log_value)
        columns: dict[str, Any] = {"example": np.arange(count)}
        if self.q is not None:
            columns["q"] = np.array(self._powers)[:, None]
        names = np.full(log_value.shape, "", dtype=object)
        for name, flag in self.flags.items():
            names[self._by_q(flag)] += f" {name}"
        columns |= {
            "value": np.exp(log_value),
            "log_value": log_value,
            "stderr": np.nan if self.stderr is None else self.stderr,
            "flagged": self._flagged_by_q(),
            "flags": np.char.strip(names.astype(str)),
            "clean_loss": self.clean_loss,
            "worst_loss": self.worst_loss,
        }
        if "no_failure" in self.flags:
            columns["upper_bound"] = self.upper_bound()
        shapes = (self.log_value.shape, (count,))
        columns |= {name: t for name, t in self.diagnostics.items() if t.shape in shapes}
        columns |= {f"worst_{name}": t for name, t in self.worst_transform.items() if t.dim() == 1}
        return long_frame(columns)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the values against q, or by example if there are not several. Returns the axes.

        From `min_distance`, it draws robust accuracy against ε.
        """
        from .plots import Curve, new_axes, plot_against_q, plot_curves, plot_distances

        axes, values = new_axes(ax), np.exp(self._by_q(self.log_value))
        flagged, order = self._flagged_by_q(), np.argsort(self._powers)
        if not values.size:
            return axes
        if self.estimator == "min_distance":
            plot_distances(axes, [("", self.value)], self.settings["norm"])
        elif len(order) > 1:
            name, values, rings = f"{self.estimator}, mean", values[order], flagged[order].any(1)
            curve = Curve(name, sorted(self._powers), values.mean(1), None, rings, values)
            plot_against_q(axes, [curve], "$Z_q$")
        else:
            x, y, dots = np.arange(values.shape[1]), values[0], {"marker": ".", "linestyle": ""}
            curve = Curve(self.estimator, x, y, flagged=flagged[0], style=dots)
            plot_curves(axes, [curve], "example", self._title(self._powers[0]))
            if self.stderr is not None:
                factor = np.exp(np.nan_to_num(self._by_q(self.stderr)[0], posinf=0))
                sound = ~self._flagged_by_q(but="no_failure")[0]
                axes.vlines(x[sound], (y / factor)[sound], (y * factor)[sound])
            if (zero := y == 0).any():  # a log scale has no place for them
                edge = axes.get_xaxis_transform()
                axes.plot(x[zero], y[zero], "kv", transform=edge, clip_on=False, label="zero")
                axes.legend(frameon=False)
            axes.locator_params(axis="x", integer=True)
        return axes

    def save(self, path: "PathLike") -> None:
        """Writes one file, which `qnorm_cuda.load` reads."""
        from .archive import write_archive

        write_archive(self, path)

    def __float__(self) -> float:
        if self.log_value.dim() == 2 and len(self.log_value) > 1:
            raise TypeError(f"float() needs one q, got q={self.q}: use .value.mean(dim=1)")
        return float(self.log_value.cpu().double().exp().mean())

    def __repr__(self) -> str:
        from .tables import shown

        lines = [f"{self._caption}, {self.backend} backend"]
        lines.append(f"  clean loss  {self.clean_loss.mean():.4g}")
        for title, mean, error, counts in self._means():
            flags = "".join(f"  [{name}: {count}]" for name, count in counts.items())
            lines.append(f"  {title.replace(WORST, 'Z_inf'):<10}  {mean} {error}".rstrip() + flags)
        if self.worst_transform:
            worst = int(self.worst_loss.argmax())
            parts = (f"{name} {numbers(v[worst])}" for name, v in self.worst_transform.items())
            lines.append(
                f"  worst loss  {self.worst_loss[worst]:.4g}, example {worst}: {', '.join(parts)}"
            )
        if self.robust_accuracy is not None:
            lines.append(f"  robust accuracy  {shown(self.robust_accuracy, '.2%')}")
        if self.noise:
            lines.append(f"  noise       {self.noise}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from .tables import Table, shown

        rows = [("clean loss", f"{self.clean_loss.mean():.4g}", "", "")]
        for title, mean, error, counts in self._means():
            rows.append((title, mean, error, ", ".join(f"{n} {k}" for k, n in counts.items())))
        if self.robust_accuracy is not None:
            rows.append(("robust accuracy", shown(self.robust_accuracy, ".2%"), "", ""))
        return Table(("", "mean", "sampling error", "flags"), rows, caption=self._caption).html()

    @property
    def _powers(self) -> tuple[Any, ...]:
        """The q of each row of the values. It is None for a question that has no q."""
        return self.q if isinstance(self.q, tuple) else (self.q,)

    @property
    def _caption(self) -> str:
        each = "on average" if "passes" in self.diagnostics else "each"
        return f"{self.estimator}: {len(self.clean_loss)} examples, {self.passes:g} passes {each}"

    def _by_q(self, values: Tensor) -> np.ndarray:
        """(len(q), B), from that shape or from (B,)."""
        array = values.cpu().double() if values.is_floating_point() else values.cpu()
        return np.broadcast_to(array.numpy(), (len(self._powers), len(self.clean_loss)))

    def _flagged_by_q(self, but: str | None = None) -> np.ndarray:
        flags = (self._by_q(flag) for name, flag in self.flags.items() if name != but)
        return sum(flags, np.zeros((len(self._powers), len(self.clean_loss)))) > 0

    def _title(self, q: float | None) -> str:
        if self.estimator in TITLES or q is None:
            return TITLES.get(self.estimator, self.estimator.replace("_", " "))
        return WORST if q == math.inf else f"Z_{q:g}"

    def _means(self) -> Iterator[tuple[str, str, str, dict[str, int]]]:
        """For each q: its title, the mean and its error in words, and the count of each flag."""
        from .tables import IN_DOUBT, WITHHELD, shown

        values = torch.atleast_2d(self.log_value).cpu().double().exp()
        doubted = self._flagged_by_q(but="no_failure")
        # One example with no wrong class within reach would make the mean distance infinite.
        average: Any = torch.median if self.estimator == "min_distance" else torch.mean
        for row, q in enumerate(self._powers):
            mean, error = shown(float(average(values[row])), ".4g"), ""
            if self.stderr is not None and q != math.inf and mean != WITHHELD:
                errors = values[row] * torch.atleast_2d(self.stderr)[row].cpu()
                error = f"± {errors.nan_to_num().norm() / len(errors):.2g}"
                if doubted[row].any():
                    error = IN_DOUBT
                if len(errors) and not values[row].any():
                    mean, error = self._nothing_found(), ""
            counts = {name: int(self._by_q(flag)[row].sum()) for name, flag in self.flags.items()}
            yield self._title(q), mean, error, {name: n for name, n in counts.items() if n}

    def _nothing_found(self) -> str:
        """In place of 0 ± 0, which no number of draws can show."""
        if "no_failure" not in self.flags:
            return "no scored draw had a loss above 0"
        found = "no failure found" if self.flags["no_failure"].all() else "too rare to weigh"
        return f"{found}: under {self.upper_bound().max():.2g} at 95% confidence"
