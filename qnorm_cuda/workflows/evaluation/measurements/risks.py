"""The risks of one random perturbation: the chance of failure, ProbAcc and CVaR.

ProbAcc is how often the chance is at most ρ. A search estimates each chance, however small, but may
miss a way to fail. Plain draws cannot, so they go on until a sequential test has settled each ρ.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .... import api
from ....messages import MOST_PASSES, UsageError, require_count, require_positive
from ...journal import Row
from ..batch import Batch, Sight
from ..measurement import Exhibit, Measurement, Plot, setting
from ..summary import (
    IF_RIGHT,
    WITHHELD,
    Z_95,
    Examples,
    Mean,
    Risk,
    Summary,
    errors_of,
    mean_of,
    right_when_clean,
    risk_of,
    share_of,
)

RHO, CONFIDENCE = (0.1, 0.01, 1e-6), 0.95
MARKOV_95 = 0.05  # an unbiased estimate times this is a lower bound, at 95% confidence
PATIENCE = 100  # over ρ, the most draws at ρ: enough to prove a chance of about 0.6ρ
LEAST_RHO, RHO_POINTS, MOST_CLASSES = 1e-30, 600, 12


def read_share(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise UsageError(f"{name} must lie between 0 and 1, as 0.01 does, got {value!r}")
    return float(value)


def conventions(examples: Examples) -> dict[str, Examples]:
    """All the examples, and those that are right when clean, by the ending of their keys."""
    found = {"": {name: column for name, column in examples.items() if column.dim() == 1}}
    if "predicted" in examples and (right := right_when_clean(examples)).any():
        found[IF_RIGHT] = {name: column[right] for name, column in found[""].items()}
    return found


def round_size(number: int) -> int:
    """Rounds start small, so that the first to fail holds about one failure: a typical one."""
    return int(min(4 * 2.0**number, 64 * 1.25**number))


def failure_range(examples: Examples) -> tuple[Tensor, Tensor]:
    """Where each chance of failure may lie. A flagged one has only its two bounds to go by."""
    value, reach = examples["failure_probability"], Z_95 * examples["failure_stderr"]
    log_value, bound = examples["failure_log_value"], examples["failure_upper_bound"]
    is_trusted = log_value.isfinite() & reach.isfinite() & ~examples["failure_flagged"]
    low = (log_value - reach).exp().where(is_trusted, MARKOV_95 * value.nan_to_num())
    return low.fmin(bound), (log_value + reach).exp().where(is_trusted, bound).fmin(bound)


def draw(axes: Any, runs: list[tuple[str, Summary]]) -> None:
    def share(values: Tensor) -> np.ndarray:
        return np.sort(values.clamp_max(1).numpy()).searchsorted(rho, "right") / len(values)

    chances = np.concatenate([run.examples["failure_probability"] for _, run in runs])
    least = max(LEAST_RHO, chances[chances > 0].min(initial=1e-6) / 10)
    rho, curves = np.geomspace(least, 1, RHO_POINTS), []
    for number, (name, run) in enumerate(runs):
        examples, colour = run.examples, {"color": f"C{number}"}
        band = [share(end) for end in failure_range(examples)]
        lines: list[Any] = [("all", examples["failure_probability"], band, "-")]
        if right := conventions(examples).get(IF_RIGHT):
            lines.append(("right when clean", right["failure_probability"], None, "--"))
        lines.append(("proved", examples["failure_upper_bound"], None, ":"))
        for scope, values, ends, dashes in lines:
            title, style = f"{name} ({scope})" if name else scope, colour | {"linestyle": dashes}
            curves.append(api.Curve(title, rho, share(values), ends, style=style))
    api.plot_curves(axes, curves, "ρ", "ProbAcc", is_share=True)
    axes.set(xscale="log", xlim=(least, 1))


def likeliest(row: Row) -> tuple[float, ...]:
    is_right = row.get("predicted") == row.get("label")
    return is_right, row["failure_is_typical"], np.nan_to_num(row["failure_probability"])


@dataclass
class Chance(Measurement):
    rho: Sequence[float] = setting(RHO, "add ProbAcc at these (0.1 0.01 1e-6)", True, True)
    threshold: float | None = setting(None, "a failure is a loss above this", asks=True)
    risk_budget: int = setting(api.TAIL_METHOD.budget, "passes an example for each risk (2000)")
    proof_draws: int = setting(100_000, "most plain draws an example (100000)", may_change=True)

    asked_as, order = "risks", 30
    columns: ClassVar = {
        **dict.fromkeys(("failure_probability", "failure_log_value"), float),
        **dict.fromkeys(("failure_stderr", "failure_upper_bound"), float),
        **dict.fromkeys(("failure_flagged", "no_failure"), bool),
        **dict.fromkeys(("plain_draws", "plain_failures", "failure_class"), int),
    }
    meanings: ClassVar = {
        "no_failure": "No draw failed, which counts as a chance of 0. An attack may still succeed.",
        "rough": "The value rests on a few draws, or the search may have missed a way to fail, so "
        "it may be far off: raise --risk-budget.",
        "too_close": "The chance of failure could lie on either side of ρ. It counts by its "
        "estimate.",
        "unproven": "No draw failed, which counts as under ρ, but the plain draws are too few to "
        "prove that: it takes about 4 / ρ, and --proof-draws is the limit.",
    }
    plot = Plot(
        "rho",
        "How likely a failure is",
        "ProbAcc is the share of examples whose chance of failure, under one random perturbation, "
        "is at most ρ. Higher is better. Papers differ on whether to count the examples that are "
        "wrong when clean, so it is given both ways. The band spans the examples that could lie on "
        "either side of ρ. The proved share rests on plain draws, at 95% confidence for each.",
        lambda run: "failure_probability" in run.examples,
        draw,
    )
    exhibit = Exhibit(
        "failure",
        "Typical failures",
        "These are the likeliest to fail, of those that are right when clean. Each stands beside a "
        "random perturbation under which it failed. Where plain draws met none, the search's "
        "stands in, and is more extreme than a typical one.",
        likeliest,
    )

    def __post_init__(self) -> None:
        given = self.rho.tolist() if hasattr(self.rho, "tolist") else self.rho
        each = given if isinstance(given, list | tuple) and given else [given]
        self.rho = sorted({read_share("rho", value) for value in each}, reverse=True)
        if self.threshold is not None:
            require_positive("threshold", self.threshold)
        require_count("risk_budget", self.risk_budget, api.LEAST_TAIL_BUDGET)
        require_count("proof_draws", self.proof_draws, 0, MOST_PASSES)

    def obstacle(self) -> str | None:
        if self.conditions.has_classes or self.threshold:
            return None
        return "with a loss there are no classes: give threshold, the loss that counts as a failure"

    def passes(self) -> float:
        none = torch.zeros(1, device="cpu")
        draws = [self._limit(rho) for rho in self.rho if self._could_prove(none, rho)]
        return self.risk_budget + max(self._draws_for_a_picture, *draws, 0) / 2

    def measure(self, batch: Batch) -> None:
        if new := batch.only("failure_probability" not in row for row in batch.rows):
            self._estimate(new)
        while (is_open := self._is_open(batch)).any():
            rounds = batch.column("rounds")
            if due := batch.only(is_open & (rounds == rounds[is_open].min())):
                self._draw(due)
        failures, draws = batch.column("plain_failures"), batch.column("plain_draws")
        low, high = api.anytime_bounds(failures, draws, CONFIDENCE)
        batch.record(failure_upper_bound=high)
        is_refuted = (failures > 0) & ~(batch.column("failure_probability") >= MARKOV_95 * low)
        if missed := batch.only(is_refuted):  # the search did not find what plain draws did
            value, yes = (failures / draws)[is_refuted], is_refuted[is_refuted]
            missed.record(failure_probability=value, failure_log_value=value.log())
            missed.record(failure_stderr=failures[is_refuted].rsqrt())
            missed.record(failure_flagged=yes, no_failure=~yes)

    def summarise(self, examples: Examples) -> dict[str, Any]:
        both = conventions(examples).items()
        return {"risks": {k + end: risk for end, some in both for k, risk in self.figures(some)}}

    def figures(self, examples: Examples) -> Iterator[tuple[str, Risk]]:
        value, unseen = examples["failure_probability"].clamp_max(1), examples["no_failure"]
        flags = {"no_failure": unseen, "rough": examples["failure_flagged"]}
        (low, high), bound = failure_range(examples), examples["failure_upper_bound"]
        errors = (high - low).where(flags["rough"], errors_of(value, examples["failure_stderr"]))
        if value.any():
            yield "failure_probability", risk_of(mean_of(value, errors), None, **flags)
            yield "stays_right", risk_of(share_of(1 - value, errors), None, **flags)
        else:
            most = float(bound.mean())
            yield "failure_probability", risk_of(Mean(0.0, None, None), most, **flags)
            yield "stays_right", risk_of(share_of(1 - value), 1 - most, **flags)
        for rho in self.rho:
            is_open, proved = (low <= rho) & (rho < high), bound <= rho
            doubts = {"too_close": is_open & ~unseen, "unproven": is_open & unseen}
            share = WITHHELD if value.isnan().any() else share_of((value <= rho) | proved)
            yield f"ProbAcc_{rho:g}", risk_of(share, None, **doubts)
            yield f"ProbAcc_{rho:g}_proved", Risk(*share_of(proved), len(proved), {})

    def tables(self, examples: Examples, class_name: Callable[[int], str]) -> Any:
        if not (right := conventions(examples).get(IF_RIGHT)):
            return []
        labels, ends = right["label"], right["failure_class"]
        chance = right["failure_probability"].clamp_max(1)
        sizes, rows = labels.bincount(), []
        means = labels.bincount(chance) / sizes.clamp_min(1)
        for label in means.argsort(descending=True, stable=True)[:MOST_CLASSES].tolist():
            # Each example's one failure stands for all of its chance.
            own = (labels == label) & (ends >= 0)
            shares = ends[own].bincount(chance[own].nan_to_num(), 1) / (means * sizes)[label]
            top = shares.topk(min(3, int((shares >= 0.01).sum()))).indices.tolist()
            into = ", ".join(f"{class_name(end)} ({shares[end]:.0%})" for end in top)
            mean = api.shown(float(means[label]), ".3g") if means[label] else "none found"
            rows += [(class_name(label), into, f"{sizes[label]:,}", mean)] * bool(sizes[label])
        note = "Of the examples that are right when clean. The shares rest on one failure of each."
        headings = ("class", "falls into", "examples", "chance of failure")
        return [api.Table(headings, rows, 2, [note], "The classes that are likeliest to fail")]

    def _estimate(self, batch: Batch) -> None:
        method = api.Adaptive(self.risk_budget)
        found, sights = batch.search(
            api.failure_probability, threshold=self.threshold, method=method
        )
        doubts = [flag for name, flag in found.flags.items() if name != "no_failure"]
        batch.record(
            failure_probability=found.value,
            failure_log_value=found.log_value,  # the value itself ends at 1e-308
            failure_stderr=found.stderr,
            failure_flagged=torch.stack(doubts).any(0),
            no_failure=found.flags["no_failure"],
        )
        for row in batch.rows:
            row |= dict.fromkeys(("plain_failures", "plain_draws", "rounds"), 0)
            row |= {"failure_class": -1, "failure_is_typical": False}
        self._count(batch, found, sights, is_typical=False)

    def _draw(self, batch: Batch) -> None:
        """One more round, for examples that have all had the same rounds."""
        number, limit = batch.rows[0]["rounds"], max(map(self._limit, self.rho))
        left = max(limit, self._draws_for_a_picture) - int(batch.column("plain_draws").max())
        arguments = {
            "method": api.MonteCarlo(min(round_size(number), left)),
            "seed": int(self.conditions.options["seed"] or 0) + 1 + number,
            "precision": "full",
        }
        found, sights = batch.search(api.failure_probability, threshold=self.threshold, **arguments)
        batch.record(rounds=[number + 1] * len(batch.rows))
        self._count(batch, found, sights, is_typical=True)

    def _count(
        self, batch: Batch, found: api.Estimate, sights: list[Sight], is_typical: bool
    ) -> None:
        """Adds an estimate's plain draws to each example's, and keeps a failure to show."""
        for name in ("plain_failures", "plain_draws"):
            batch.record(**{name: batch.column(name).long() + found.diagnostics[name].cpu()})
        batch.mark_broken(() if self.threshold else (~found.flags["no_failure"]).tolist())
        for row, sight in zip(batch.rows, sights, strict=True):
            is_wrong = sight.predicted != row.get("label")
            fails = sight.loss > self.threshold if self.threshold else is_wrong
            if fails and not row["failure_is_typical"]:
                row["failure_class"] = sight.predicted if is_wrong else -1
                row["failure_is_typical"] = is_typical
                title = "A random draw" if is_typical else "The search's"
                batch.sights["failure"][row["index"]] = sight._replace(title=title)

    def _is_open(self, batch: Batch) -> Tensor:
        """Which examples more draws could settle at some ρ, or give a typical failure."""
        failures, draws = batch.column("plain_failures"), batch.column("plain_draws")
        low, high = api.anytime_bounds(failures, draws, CONFIDENCE)
        is_open = batch.column("failure_probability") * self.risk_budget >= 1
        is_open &= (batch.column("failure_is_typical") == 0) & (draws < self._draws_for_a_picture)
        for rho in self.rho:
            has_room = (draws < self._limit(rho)) & self._could_prove(failures, rho)
            is_open |= (low <= rho) & (rho < high) & has_room
        return is_open

    def _could_prove(self, failures: Tensor, rho: float) -> Tensor:
        draws = torch.full_like(failures, self._limit(rho))
        return api.anytime_bounds(failures, draws, CONFIDENCE)[1] <= rho

    def _limit(self, rho: float) -> int:
        return math.ceil(min(self.proof_draws, PATIENCE / rho))

    @property
    def _draws_for_a_picture(self) -> int:
        return min(self.proof_draws, self.risk_budget)


@dataclass
class Cvar(Measurement):
    """The mean loss over each example's worst perturbations."""

    alpha: float = setting(0.05, "add CVaR, over this worst share (0.05)", asks=True)
    risk_budget: int = setting(api.TAIL_METHOD.budget, "passes an example for each risk (2000)")

    asked_as, order = "risks", 40
    columns: ClassVar = {"cvar": float, "cvar_stderr": float, "cvar_flagged": bool}

    def __post_init__(self) -> None:
        self.alpha = read_share("alpha", self.alpha)
        require_count("risk_budget", self.risk_budget, api.LEAST_TAIL_BUDGET)

    def passes(self) -> float:
        return self.risk_budget + self.conditions.has_classes / 2

    def measure(self, batch: Batch) -> None:
        found, _ = batch.search(api.cvar, alpha=self.alpha, method=api.Adaptive(self.risk_budget))
        batch.record(cvar=found.value, cvar_stderr=found.stderr, cvar_flagged=found.flagged)

    def summarise(self, examples: Examples) -> dict[str, Any]:
        risks = {}
        for ending, some in conventions(examples).items():
            mean = mean_of(some["cvar"], errors_of(some["cvar"], some["cvar_stderr"]))
            risks[f"CVaR_{self.alpha:g}{ending}"] = risk_of(mean, rough=some["cvar_flagged"])
        return {"risks": risks}
