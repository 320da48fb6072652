"""The figures of probabilistic robustness: the chance of a wrong class, ProbAcc and CVaR."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...api import Estimate
from ...messages import UsageError
from .summary import WITHHELD, Z_95, Mean, mean_of, right_when_clean, share_of

RHO, ALPHA = (0.1, 0.01, 1e-6), 0.05
IF_RIGHT = "_if_right"  # ends the key of a figure over only the examples that are right when clean
SHARE_KEYS = ("stays_right", "ProbAcc")
CHANCE_KEYS = ("failure_probability", "stays_right")  # whose errors cover their flagged examples
MARKOV_95 = 0.05  # an unbiased estimate times this is a lower bound, at 95% confidence


class Risk(NamedTuple):
    """A mean over some of the examples, with the errors of a `Mean`.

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


def read_risks(
    risks: bool, rho: Any, alpha: Any, budget: int | None, has_classes: bool
) -> tuple[tuple[float, ...], float | None]:
    """The values of ρ, in falling order, and alpha. Each is empty unless it was asked for."""
    if not isinstance(risks, bool):
        raise UsageError(f"risks must be True or False, got {risks!r}: give values as rho or alpha")
    if rho is not None and not has_classes:
        raise UsageError("rho needs classes, and with a loss there are none: give only alpha")
    levels: tuple[float, ...] = RHO if risks and has_classes else ()
    if rho is not None:
        given = rho.tolist() if hasattr(rho, "tolist") else rho
        each = given if isinstance(given, list | tuple) and given else [given]
        levels = tuple(sorted({_read_share("rho", value) for value in each}, reverse=True))
    if alpha is not None or risks:
        alpha = _read_share("alpha", ALPHA if alpha is None else alpha)
    if budget is not None and not (levels or alpha):
        raise UsageError("a risk budget does nothing alone: add --risks, --rho or --alpha")
    return levels, alpha


def _read_share(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise UsageError(f"{name} must lie between 0 and 1, as 0.01 does, got {value!r}")
    return float(value)


def risk_columns(estimates: Mapping[str, Estimate]) -> dict[str, Tensor | None]:
    """What is kept of each example, which is enough for any ρ."""
    columns: dict[str, Tensor | None] = {}
    if failure := estimates.get("failure"):
        doubts = [flag for name, flag in failure.flags.items() if name != "no_failure"]
        columns |= {
            "failure_probability": failure.value,
            "failure_log_value": failure.log_value,  # the value itself ends at 1e-308
            "failure_stderr": failure.stderr,
            "failure_upper_bound": failure.upper_bound(),
            "failure_flagged": torch.stack(doubts).any(0),
            "no_failure": failure.flags["no_failure"],
        }
    if cvar := estimates.get("cvar"):
        columns |= {"cvar": cvar.value, "cvar_stderr": cvar.stderr, "cvar_flagged": cvar.flagged}
    return columns


def conventions(examples: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """All the examples, and those that are right when clean, by the ending of their keys."""
    found = {"": {name: column for name, column in examples.items() if column.dim() == 1}}
    if "predicted" in examples and (right := right_when_clean(examples)).any():
        found[IF_RIGHT] = {name: column[right] for name, column in found[""].items()}
    return found


def failure_range(examples: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Where each chance of failure may lie. A flagged one has only its two bounds to go by."""
    value, reach = examples["failure_probability"], Z_95 * examples["failure_stderr"]
    log_value = examples["failure_log_value"]
    is_trusted = log_value.isfinite() & reach.isfinite() & ~examples["failure_flagged"]
    low = (log_value - reach).exp().where(is_trusted, MARKOV_95 * value.nan_to_num())
    most = examples["failure_upper_bound"].fmax(value)
    return low, (log_value + reach).exp().where(is_trusted, most)


def risks_of(
    examples: Mapping[str, Tensor], rho: Sequence[float], alpha: float | None
) -> dict[str, Risk]:
    found: dict[str, Risk] = {}
    for ending, some in conventions(examples).items():
        figures = dict(_chances(some, rho)) if rho else {}
        if alpha:
            errors = _errors(some["cvar"], some["cvar_stderr"])
            flags = {"rough": some["cvar_flagged"]}
            figures[f"CVaR_{alpha:g}"] = _risk(mean_of(some["cvar"], errors), flags)
        found |= {key + ending: figure for key, figure in figures.items()}
    return found


def _chances(examples: Mapping[str, Tensor], rho: Sequence[float]) -> Iterator[tuple[str, Risk]]:
    value, unseen = examples["failure_probability"], examples["no_failure"]
    flags = {"no_failure": unseen, "rough": examples["failure_flagged"]}
    low, high = failure_range(examples)
    errors = (high - low).where(flags["rough"], _errors(value, examples["failure_stderr"]))
    value = value.clamp_max(1)
    if value.any():
        yield "failure_probability", _risk(mean_of(value, errors), flags)
        yield "stays_right", _risk(share_of(1 - value, errors), flags)
    else:
        most = float(examples["failure_upper_bound"].mean())
        yield "failure_probability", _risk(Mean(0.0, None, None), flags, most)
        yield "stays_right", _risk(share_of(1 - value), flags, 1 - most)
    for level in rho:
        is_open = (low <= level) & (level < high)
        doubts = {"too_close": is_open & ~unseen, "unproven": is_open & unseen}
        share = WITHHELD if value.isnan().any() else share_of(value <= level)
        yield f"ProbAcc_{level:g}", _risk(share, doubts)


def _errors(values: Tensor, relative: Tensor) -> Tensor:
    return (values * relative).where(values != 0, 0)


def _risk(mean: Mean, flags: Mapping[str, Tensor], bound: float | None = None) -> Risk:
    counts = {name: int(flag.sum()) for name, flag in flags.items() if flag.any()}
    return Risk(*mean, len(next(iter(flags.values()))), counts, bound)
