"""From the journal's rows to means over the examples, with their two kinds of error."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..journal import Row

# The columns that are kept for each example, with their types.
RISK_COLUMNS = {
    "failure_probability": torch.float64,
    "failure_log_value": torch.float64,
    "failure_stderr": torch.float64,
    "failure_upper_bound": torch.float64,
    "failure_flagged": torch.bool,
    "no_failure": torch.bool,
    "cvar": torch.float64,
    "cvar_stderr": torch.float64,
    "cvar_flagged": torch.bool,
}
COLUMNS = {
    "index": torch.int64,
    "label": torch.int64,
    "predicted": torch.int64,
    "clean_loss": torch.float64,
    "random_accuracy": torch.float64,
    "worst_loss": torch.float64,
    "robust": torch.bool,
    **RISK_COLUMNS,
}
BY_Q = {"log_value": torch.float64, "stderr": torch.float64, "flagged": torch.bool}
NEAR_CHANCE = 0.15  # of the way from chance to a perfect score
Z_95 = 1.96  # standard errors either side
BACKGROUND = "add 1 to each, since the model's first class may be a background"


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


WITHHELD = Mean(math.nan, None, None)


def right_when_clean(examples: Mapping[str, Tensor]) -> Tensor:
    """NaN outputs are no answer, though argmax makes one of them."""
    return (examples["predicted"] == examples["label"]) & ~examples["clean_loss"].isnan()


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


def summarise(rows: Iterable[Row], powers: tuple[float, ...], draws: int) -> dict[str, Any]:
    """The fields of an `Evaluation` that come from the rows, and from the columns they have."""
    # Packed, so that an example costs a few dozen bytes.
    packed = {name: array("d") for name in COLUMNS | BY_Q}
    flags, skipped = [Counter[str]() for _ in powers], []
    warnings: dict[str, None] = {}
    example_names, is_robust_known = [], True
    for row in rows:
        if "skipped" in row:
            skipped.append({"name": row["name"], "cause": row["skipped"]})
            continue
        warnings |= dict.fromkeys(row.get("warnings", ()))
        row["flagged"] = map(bool, row["flags"])
        if row.get("robust"):
            row["robust"] = "nan" not in row["flags"][0]
            is_robust_known &= not (row["robust"] and "no_gradient" in row["flags"][0])
        for name, column in packed.items():
            if name in row:
                column.extend(row[name] if name in BY_Q else [row[name]])
        example_names.append(row["name"])
        for counter, names in zip(flags, row["flags"], strict=True):
            counter.update(names)
    examples = {
        name: torch.frombuffer(packed[name], dtype=torch.float64).to(dtype, copy=True)
        for name, dtype in (COLUMNS | BY_Q).items()
        if packed[name]
    }
    examples |= {name: examples[name].view(-1, len(powers)).T for name in BY_Q}

    values = examples["log_value"].exp()
    errors = (values * examples["stderr"]).where(values != 0, 0)
    means = {
        "clean_loss": mean_of(examples["clean_loss"]),
        "adversarial_loss": mean_of(examples["worst_loss"]),
    }
    if "predicted" in examples:
        share = examples["random_accuracy"]
        means["clean_accuracy"] = share_of(right_when_clean(examples))
        means["random_accuracy"] = share_of(share, (share * (1 - share) / (draws - 1)).sqrt())
    if "robust" in examples:
        means["robust_accuracy"] = share_of(examples["robust"]) if is_robust_known else WITHHELD
    return means | {
        "count": len(example_names),
        "z": {q: mean_of(values[row], errors[row]) for row, q in enumerate(powers)},
        "flagged": int(examples["flagged"].any(0).sum()),
        "flags": {q: dict(sorted(found.items())) for q, found in zip(powers, flags, strict=True)},
        "skipped": skipped,
        "warnings": list(warnings),
        "examples": examples,
        "example_names": example_names,
    }


def near_chance(offsets: Tensor, classes: int) -> list[str]:
    """A warning, if so few right answers suggest that the model was fed or read wrongly.

    `offsets` are the labels less the predictions.
    """
    count, chance = len(offsets), 1 / classes
    right, above, below = (int((offsets == offset).sum()) for offset in (0, 1, -1))
    if right / count > (usual := chance + NEAR_CHANCE * (1 - chance)):
        return []
    shift = ""
    if (shifted := max(above, below)) / count > usual:
        side, fix = ("above", "count from 0, not 1") if above > below else ("below", BACKGROUND)
        shift = f"The labels look off by one, as {shifted} are one {side} the prediction: {fix}. "
    return [
        f"Clean accuracy is {right} of {count}, near chance ({100 * chance:.3g}%), so the figures "
        f"may say little. {shift}{'Other' if shift else 'Likely'} causes: the labels are numbered "
        "in another order than the model's classes (see --classes); the model expects normalised "
        "inputs, and does not normalise them itself; it was trained on other images, or at another "
        "size; or its weights are not loaded."
    ]
