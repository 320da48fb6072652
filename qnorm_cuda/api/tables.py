"""An estimate as a pandas table, and as the rows that are printed or shown in a notebook."""

import html
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..messages import require_extra

if TYPE_CHECKING:
    from pandas import DataFrame

    from .estimate import Estimate

IN_DOUBT = "in doubt"  # in place of a ± that would mislead
WORST, WITHHELD = "worst loss", "withheld"


def shown(value: float, form: str) -> str:
    return WITHHELD if math.isnan(value) else format(value, form)


def to_numpy(values: Tensor) -> np.ndarray:
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()


def powers_of(estimate: "Estimate") -> tuple[Any, ...]:
    """The q of each row of the values. It is None for a question that has no q."""
    return estimate.q if isinstance(estimate.q, tuple) else (estimate.q,)


def by_q(estimate: "Estimate", values: Tensor) -> np.ndarray:
    """(len(q), B), from that shape or from (B,)."""
    return np.broadcast_to(to_numpy(values), (len(powers_of(estimate)), len(estimate.clean_loss)))


def flagged_by_q(estimate: "Estimate", but: str | None = None) -> np.ndarray:
    flags = [flag for name, flag in estimate.flags.items() if name != but]
    flags.append(torch.zeros_like(estimate.clean_loss, dtype=torch.bool))
    return np.any([by_q(estimate, flag) for flag in flags], axis=0)


def doubted_by_q(estimate: "Estimate") -> np.ndarray:
    """Which values may be further off than `stderr` says, so that it must not be shown."""
    return flagged_by_q(estimate, but="no_failure")


def long_frame(columns: Mapping[str, Any]) -> "DataFrame":
    """A row for each example and q, from columns that broadcast to (len(q), B)."""
    require_extra("evaluate", "pandas")
    import pandas

    arrays = (to_numpy(c) if isinstance(c, Tensor) else np.asarray(c) for c in columns.values())
    flat = [array.T.flatten() for array in np.broadcast_arrays(*arrays)]
    return pandas.DataFrame(dict(zip(columns, flat, strict=True)))


def frame_of(estimate: "Estimate") -> "DataFrame":
    count, log_value = len(estimate.clean_loss), by_q(estimate, estimate.log_value)
    columns: dict[str, Any] = {"example": np.arange(count)}
    if estimate.q is not None:
        columns["q"] = np.array(powers_of(estimate))[:, None]
    names = np.full(log_value.shape, "", dtype=object)
    for name, flag in estimate.flags.items():
        names[by_q(estimate, flag)] += f" {name}"
    columns |= {
        "value": by_q(estimate, estimate.log_value.cpu().double().exp()),
        "log_value": log_value,
        "stderr": np.nan if estimate.stderr is None else estimate.stderr,
        "flagged": flagged_by_q(estimate),
        "flags": np.char.strip(names.astype(str)),
        "clean_loss": estimate.clean_loss,
        "worst_loss": estimate.worst_loss,
    }
    if "no_failure" in estimate.flags:
        columns["upper_bound"] = estimate.upper_bound()
    shapes = (estimate.log_value.shape, (count,))
    columns |= {name: t for name, t in estimate.diagnostics.items() if t.shape in shapes}
    columns |= {f"worst_{name}": t for name, t in estimate.worst_transform.items() if t.dim() == 1}
    return long_frame(columns)


def html_table(caption: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """All of its text is escaped. The classes keep notebooks from typesetting dollar signs."""

    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f"<caption>{html.escape(caption)}</caption><thead>{line('th', headings)}</thead>"
        f"<tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
    )


class SummaryRow(NamedTuple):
    """The mean over the examples at one q, in words."""

    q: float | None
    title: str
    mean: str
    error: str
    flags: dict[str, int]  # how many examples have each, of those that any has


def summary_rows(estimate: "Estimate") -> Iterator[SummaryRow]:
    values = torch.atleast_2d(estimate.log_value).cpu().double().exp()
    doubted = doubted_by_q(estimate)
    for row, q in enumerate(powers_of(estimate)):
        mean, error = shown(float(values[row].mean()), ".4g"), ""
        if estimate.stderr is not None and q != np.inf and mean != WITHHELD:
            errors = values[row] * torch.atleast_2d(estimate.stderr)[row].cpu()
            error = f"± {errors.nan_to_num().norm() / len(errors):.2g}"
            if doubted[row].any():
                error = IN_DOUBT
            if len(errors) and not values[row].any():
                mean, error = nothing_found(estimate), ""
        counts = {
            name: int(by_q(estimate, flag)[row].sum()) for name, flag in estimate.flags.items()
        }
        yield SummaryRow(
            q, title_of(estimate, q), mean, error, {k: n for k, n in counts.items() if n}
        )


def nothing_found(estimate: "Estimate") -> str:
    """In place of 0 ± 0, which no number of draws can show."""
    if "no_failure" not in estimate.flags:
        return "no scored draw had a loss above 0"
    found = "no failure found" if estimate.flags["no_failure"].all() else "too rare to weigh"
    return f"{found}: under {estimate.upper_bound().max():.2g} at 95% confidence"


def caption_of(estimate: "Estimate") -> str:
    each = "on average" if "passes" in estimate.diagnostics else "each"
    count = len(estimate.clean_loss)
    return f"{estimate.estimator}: {count} examples, {estimate.passes:g} passes {each}"


def html_of(estimate: "Estimate") -> str:
    rows = [("clean loss", f"{estimate.clean_loss.mean():.4g}", "", "")]
    for row in summary_rows(estimate):
        flags = ", ".join(f"{count} {name}" for name, count in row.flags.items())
        rows.append((row.title, row.mean, row.error, flags))
    if estimate.robust_accuracy is not None:
        rows.append(("robust accuracy", shown(estimate.robust_accuracy, ".2%"), "", ""))
    return html_table(caption_of(estimate), ("", "mean", "sampling error", "flags"), rows)


def title_of(estimate: "Estimate", q: float | None) -> str:
    if q is None:
        return estimate.estimator.replace("_", " ")
    if estimate.estimator == "attack":  # it stops at a wrong class, short of the largest loss
        return "loss found"
    return WORST if q == np.inf else f"Z_{q:g}"
