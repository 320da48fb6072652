"""From the journal's rows to means over the examples, with their two kinds of error."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..journal import Row

Z_95 = 1.96  # standard errors either side
IF_RIGHT = "_if_right"  # ends the key of a figure over only the examples that are right when clean

Examples = dict[str, Tensor]  # columns, whose last dimension is the examples


class Mean(NamedTuple):
    """A mean over the examples. Each error is a standard error, or None where there is none.

    Attributes:
        sampling_error: From the random perturbations. A larger budget shrinks it.
        dataset_error: From which examples were measured. More examples shrink it.
    """

    value: float
    sampling_error: float | None
    dataset_error: float | None

    def __float__(self) -> float:
        return self.value


class Risk(NamedTuple):
    """A figure over some of the examples, with the errors of a `Mean`.

    Attributes:
        examples: How many it is over.
        flags: How many of those are in doubt, and why.
        bound: Where no chance of failure could be measured, all that is known at 95% confidence:
            the most that the failure probability is, or the least chance of staying right.
    """

    value: float
    sampling_error: float | None
    dataset_error: float | None
    examples: int
    flags: dict[str, int]
    bound: float | None = None

    def __float__(self) -> float:
        return self.value


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Summary:
    """The fields of an `Evaluation`, which describes them."""

    name: str
    data: str
    labels: str | None
    count: int
    clean_loss: Mean
    clean_accuracy: Mean | None = None
    random_accuracy: Mean | None = None
    z: dict[float, Mean] = field(default_factory=dict)
    adversarial_loss: Mean | None = None
    robust_accuracy: Mean | None = None
    risks: dict[str, Risk] | None = None
    others: dict[str, Risk] | None = None
    flagged: int
    flags: dict[float, dict[str, int]] = field(default_factory=dict)
    faults: dict[str, int] | None = None
    skipped: list[dict[str, str]]
    notes: list[str]
    warnings: list[str]
    settings: dict[str, Any]
    versions: dict[str, str]
    examples: Examples = field(default_factory=dict)
    example_names: Sequence[str] = ()


WITHHELD = Mean(math.nan, None, None)


def right_when_clean(examples: Examples) -> Tensor:
    """NaN outputs are no answer, though argmax makes one of them."""
    return (examples["predicted"] == examples["label"]) & ~examples["clean_loss"].isnan()


def errors_of(values: Tensor, relative: Tensor) -> Tensor:
    return (values * relative).where(values != 0, 0)


def risk_of(mean: Mean, bound: float | None = None, **flags: Tensor) -> Risk:
    counts = {name: int(flag.sum()) for name, flag in flags.items() if flag.any()}
    return Risk(*mean, len(next(iter(flags.values()))), counts, bound)


def mean_of(values: Tensor, errors: Tensor | None = None) -> Mean:
    """The scatter of the values includes their own errors, which are taken back out of it."""
    values, count = values.double(), len(values)
    sampling = None if errors is None else float(errors.square().sum()) / count**2
    scatter = float(values.var()) / count if count > 1 else math.nan
    own = sampling if sampling is not None and math.isfinite(sampling) else 0
    return Mean(
        float(values.mean()),
        None if sampling is None else math.sqrt(sampling),
        math.sqrt(max(scatter - own, 0)) if math.isfinite(scatter) else None,
    )


def share_of(values: Tensor, errors: Tensor | None = None) -> Mean:
    """For values in [0, 1]. The error is half of Wilson's interval, which is not 0 at 100%."""
    mean, count = mean_of(values, errors), len(values)
    if mean.dataset_error is None:
        return mean
    scatter = count * (count - 1) * mean.dataset_error**2
    return mean._replace(dataset_error=math.sqrt(scatter + 0.25) / (count + 1))


def interval_of(share: Mean, count: int) -> tuple[float, float]:
    """Wilson's 95% interval for a `share_of` so many examples, with its sampling error added."""
    p, z2 = share.value, Z_95**2
    if share.dataset_error is None:
        return (p, p) if count > 1 else (p / (1 + z2), (p + z2) / (1 + z2))
    scatter = max(((count + 1) * share.dataset_error) ** 2 - 0.25, 0)
    scatter += (count * (share.sampling_error or 0)) ** 2
    centre, half = count * p + z2 / 2, Z_95 * math.sqrt(scatter + z2 / 4)
    return max((centre - half) / (count + z2), 0.0), min((centre + half) / (count + z2), 1.0)


def flags_of(row: Row, has_q: bool) -> list[list[str]]:
    """For each q, or once if there is none. The model's faults count whichever search met them."""
    return [sorted({*names, *row.get("faults", ())}) for names in (row["flags"] if has_q else [[]])]


def tabulate(
    rows: Iterable[Row], columns: Mapping[str, type], powers: Sequence[float]
) -> dict[str, Any]:
    """The fields of a `Summary` that are no one measurement's."""
    forms: dict[str, Any] = {"index": int, **columns} | ({"flagged": bool} if powers else {})
    packed = {name: array("d") for name in forms}  # so that an example costs a few dozen bytes
    names, skipped, warnings, by_q, flagged = [], [], [], set(), 0
    faults, counts = Counter[str](), {q: Counter[str]() for q in powers}
    for row in rows:
        if "skipped" in row:
            skipped.append({"name": row["name"], "cause": row["skipped"]})
            continue
        row["flagged"] = list(map(bool, flags := flags_of(row, bool(powers))))
        for counter, words in zip(counts.values(), flags, strict=False):
            counter.update(words)
        for name in packed.keys() & row.keys():
            if is_by_q := isinstance(row[name], list):
                by_q.add(name)
            packed[name].extend(row[name] if is_by_q else [row[name]])
        names.append(row["name"])
        faults.update(row.get("faults", ()))
        warnings += row.get("warnings", ())
        flagged += any(flags)
    examples = {
        name: torch.frombuffer(values, dtype=torch.float64).to(forms[name], copy=True)
        for name, values in packed.items()
        if values
    }
    return {
        "count": len(names),
        "flagged": flagged,
        "flags": {q: dict(sorted(counter.items())) for q, counter in counts.items()},
        "faults": dict(faults),
        "skipped": skipped,
        "warnings": warnings,
        "examples": examples | {name: examples[name].view(len(names), -1).T for name in by_q},
        "example_names": names,
    }
