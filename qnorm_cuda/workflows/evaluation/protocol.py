"""What is measured on each example."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...api import (
    LEAST_ATTACK_BUDGET,
    LEAST_BUDGET,
    LEAST_TAIL_BUDGET,
    Adaptive,
    BackendChoice,
    Bounds,
    Estimate,
    Forward,
    Graphs,
    L2Ball,
    LinfBall,
    LossFunction,
    MonteCarlo,
    OutputKind,
    PerChannel,
    Perturbation,
    Pgd,
    Powers,
    Precision,
    attack,
    check_shortcuts,
    cvar,
    describe,
    failure_probability,
    map_tensors,
    mc,
    pgd,
    predict,
    ps_hmc,
    ps_mh,
    read_q,
)
from ...messages import (
    MOST_PASSES,
    UsageError,
    brief,
    require_choice,
    require_count,
    require_positive,
    require_whole,
)
from ...zoo.examples import checksum
from ..folders import PROTOCOL
from ..sweep import Columns
from .risks import risk_columns
from .table import SIZES

FLAGS_OF_THE_MODEL = ("nan", "no_gradient")  # which no budget would clear


def finite_powers(q: Powers) -> tuple[float, ...]:
    """In rising order. The worst case is always measured, so inf adds nothing."""
    try:
        given = read_q(q)
    except ValueError as error:
        raise UsageError(str(error)) from None
    powers = set(given if isinstance(given, tuple) else [given]) - {math.inf}
    if not powers:
        raise UsageError("q must include a finite number; the worst case is measured in any case")
    return tuple(sorted(powers))


def uses_gradient(perturbation: Perturbation | None) -> bool:
    return perturbation is None or perturbation.has_gradient


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """The arguments of the estimators that `evaluate` calls on each batch.

    `eps` is None where there is a `perturbation`. It, `bounds` and `extra` may have a row for each
    example of the whole data set, from which `for_examples` picks a batch's.
    """

    q: tuple[float, ...]
    eps: PerChannel | None
    perturbation: Perturbation | None
    budget: int
    tolerance: float | None
    draws: int
    steps: int
    attack_budget: int
    rho: tuple[float, ...]  # with none, no failure probability is measured
    alpha: float | None  # and with None, no CVaR
    risk_budget: int
    bounds: Bounds
    outputs: OutputKind
    seed: int
    backend: BackendChoice
    batch_size: int | None
    extra: Mapping[str, Tensor] = field(default_factory=dict)
    loss: LossFunction | None = None  # with one, there are no classes and no accuracies
    graphs: Graphs | None = None  # shared by all the batches
    compile: bool = False
    precision: Precision = "full"

    def __post_init__(self) -> None:
        if self.eps is not None and self.perturbation is not None:
            raise UsageError("give eps or another perturbation (--spatial), not both")
        require_count("budget", self.budget, LEAST_BUDGET)
        if self.tolerance is not None:
            require_positive("tolerance", self.tolerance)
        require_count("draws", self.draws, 2, MOST_PASSES)
        require_count("steps", self.steps, 1)
        require_count("attack_budget", self.attack_budget, LEAST_ATTACK_BUDGET)
        require_count("risk_budget", self.risk_budget, LEAST_TAIL_BUDGET)
        require_whole("seed", self.seed, -(2**63))
        if self.batch_size is not None:
            require_whole("batch_size", self.batch_size, 1)
        require_choice("outputs", self.outputs, ("logits", "probabilities"))
        check_shortcuts(self.compile, self.precision)

    def for_examples(self, indices: list[int], x: Tensor, count: int | None) -> "Protocol":
        """For inputs x, which are at these `indices` among `count` examples, if that is known."""

        def pick(name: str, rows: Any) -> Any:
            if len(rows) <= max(indices) or count not in (None, len(rows)):
                raise UsageError(
                    f"{name} has {len(rows):,} rows, but it needs one for each of the data's "
                    f"{f'{count:,} ' if count else ''}examples, in their order"
                )
            return [rows[i] for i in indices] if isinstance(rows, Sequence) else rows[indices]

        return replace(
            self._with_each_side(lambda v: _numbers(pick("eps, sigma or bounds", v)), x.dim()),
            extra={name: pick(f"extra[{name!r}]", rows) for name, rows in self.extra.items()},
        )

    def _with_each_side(self, change: Callable[[Any], Any], dimensions: int) -> "Protocol":
        """Changes whichever of eps, sigma and the bounds differ by example."""

        def changed(value: Any) -> Any:
            has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
            # One row tells, and converting them all for each batch would take the square.
            is_by_example = has_rows and len(value) > 1 and _numbers(value[:1]).dim() == dimensions
            return change(value) if is_by_example else value

        bounds: Any = self.bounds if self.bounds is None else tuple(map(changed, self.bounds))
        noise: Any = self.perturbation
        if sizes := {name: changed(getattr(noise, name)) for name in SIZES if hasattr(noise, name)}:
            noise = replace(noise, **sizes)
        return replace(self, eps=changed(self.eps), perturbation=noise, bounds=bounds)

    def settings(self, dimensions: int) -> dict[str, Any]:
        """All that changes the results of inputs with so many dimensions, as JSON can hold it."""
        short = self._with_each_side(
            lambda v: f"{brief(v)} ({checksum([_numbers(v)])})", dimensions
        )
        extra = {name: checksum([rows]) for name, rows in self.extra.items()}
        return {
            "protocol": PROTOCOL,
            "extra": extra or None,
            "q": list(self.q),
            "perturbation": "linf" if self.perturbation is None else describe(short.perturbation),
            "gradient": uses_gradient(self.perturbation),
            "eps": _plain(short.eps),
            "size": size_argument(self.perturbation),
            "loss": None if self.loss is None else describe(self.loss),
            "budget": int(self.budget),
            "tolerance": self.tolerance and float(self.tolerance),
            "draws": int(self.draws),
            "steps": int(self.steps) if self.is_ball else None,
            "attack_budget": int(self.attack_budget) if self.attacks else None,
            "failure_probability": True if self.rho else None,  # rho itself may change
            "alpha": self.alpha,
            "risk_budget": int(self.risk_budget) if self.tails else None,
            "bounds": None if short.bounds is None else [_plain(side) for side in short.bounds],
            "outputs": self.outputs,
            "precision": self.precision,
            "seed": int(self.seed),
        }

    @property
    def has_worst_case(self) -> bool:
        """Unbounded noise has none, and so no adversarial loss or robust accuracy."""
        return self.perturbation is None or self.perturbation.has_worst_case

    @property
    def is_ball(self) -> bool:
        """Whether `pgd` and `attack` can search it. Elsewhere q = inf stands in for them."""
        return self.perturbation is None or isinstance(self.perturbation, LinfBall | L2Ball)

    @property
    def attacks(self) -> bool:
        return self.is_ball and self.loss is None

    @property
    def tails(self) -> int:
        """How many estimators get the risk budget."""
        return bool(self.rho) + bool(self.alpha)

    @property
    def powers(self) -> tuple[float, ...]:
        return (*self.q, math.inf) if self.has_worst_case and not self.is_ball else self.q

    @property
    def passes(self) -> int:
        """The most that one example costs."""
        norms = Adaptive(self.budget).passes(len(self.powers), uses_gradient(self.perturbation))
        ascent = self.is_ball * (Pgd(self.steps).passes(1, True) + (self.precision != "full") / 2)
        others = MonteCarlo(self.draws).passes(1, False) + self.attacks * self.attack_budget
        others += self.tails * self.risk_budget
        searches = 2 + self.is_ball + self.attacks + self.tails
        answers = (self.loss is None) * (1 + searches) / 2  # at the clean and the worst inputs
        return math.ceil(norms + ascent + others + answers)

    def logits(self, model: Forward, x: Tensor) -> Tensor:
        return predict(model, x, dict(self.extra), self.outputs, self.batch_size)

    def rehearse(self, model: Forward, x: Tensor, y: Tensor, effort: int) -> Estimate:
        """A short run of the same kind, to find faults and to time a pass."""
        options = self._options(None)
        options["compile"] = False  # these shapes would not come again
        options["precision"] = self.precision
        if self.is_ball:
            return pgd(model, x, y, steps=effort, **options)
        return self._estimator(model, x, y, 1, method=Adaptive(LEAST_BUDGET), **options)

    def behaviour(self, model: Forward, x: Tensor, y: Tensor) -> dict[str, list[float]]:
        """The loss at one fixed draw of each example, and how far that draw lies from it."""
        options: dict[str, Any] = self._options(None) | {"compile": False, "graphs": False}
        drawn = mc(model, x, y, 1, m=1, **options)
        distance = (drawn.worst_input - x.to(drawn.worst_input)).abs().flatten(1).mean(1)
        logs = {
            "loss": drawn.log_value,
            "clean loss": drawn.clean_loss.log(),
            "perturbation's size": distance.log(),
        }
        if self.loss is not None:
            del logs["clean loss"]  # that of a close fit is all rounding
        return {name: values.tolist() for name, values in logs.items()}

    def loss_value(self, model: Forward, x: Tensor, y: Tensor) -> float | None:
        """The user's loss of made-up outputs, which tells two losses apart whatever the model."""
        if (loss := self.loss) is None:
            return None
        calls = []

        def recorded(outputs: Any, targets: Tensor) -> Tensor:
            calls.append((map_tensors(_made_up, outputs), targets))
            return loss(outputs, targets)

        replace(self, loss=recorded).behaviour(model, x, y)
        value = loss(*calls[0])[0].item()
        return value if math.isfinite(value) else None

    def measure(
        self, model: Forward, x: Tensor, y: Tensor | None, index: Tensor
    ) -> tuple[Columns, Tensor]:
        """Each example's results, and its worst input. With no y, the prediction is the label."""
        predicted = self.logits(model, x).argmax(1) if self.loss is None else None
        y = predicted if y is None else y
        assert y is not None
        estimates = self._estimates(model, x, y, index)
        noise, norms, searches = estimates["noise"], estimates["norms"], list(estimates.values())
        worst_loss, winners = torch.stack([found.worst_loss.cpu() for found in searches]).max(0)
        best = [(searches[winner], row) for row, winner in enumerate(winners.tolist())]
        worst_input = torch.stack([found.worst_input[row] for found, row in best])
        assert norms.stderr is not None
        columns: dict[str, Any] = {
            "clean_loss": noise.clean_loss,
            "log_value": norms.log_value[: len(self.q)].T,
            "stderr": norms.stderr[: len(self.q)].T,
            "flags": _flag_names(norms, searches, len(self.q)),
            "worst_loss": worst_loss,
            "worst_transform": [
                {name: values[row].tolist() for name, values in found.worst_transform.items()}
                for found, row in best
            ],
            **risk_columns(estimates),
        }
        if predicted is not None:
            share = noise.diagnostics["accuracy"].cpu()
            answers = torch.stack([self.logits(model, s.worst_input).argmax(1) for s in searches])
            worst_predicted = answers.gather(0, winners[None])[0]
            columns |= {"label": y, "predicted": predicted, "worst_predicted": worst_predicted}
            columns["random_accuracy"] = share
            if self.has_worst_case:
                verdicts = [predicted == y, share == 1, *(answers == y)]
                nans = (s.flags["nan"] for s in searches if "nan" in s.flags)
                verdicts += [~torch.atleast_2d(flag).any(0) for flag in nans]
                verdicts += [s.diagnostics["robust"] for s in searches if "robust" in s.diagnostics]
                verdicts += [columns["no_failure"]] if self.rho else []
                columns["robust"] = torch.stack([each.cpu() for each in verdicts]).all(0)
        return columns, worst_input

    def _estimates(
        self, model: Forward, x: Tensor, y: Tensor, index: Tensor
    ) -> dict[str, Estimate]:
        options = self._options(index)
        noise = mc(model, x, y, 1, m=self.draws, **options)
        options["precision"] = self.precision  # of no use to mc
        method = Adaptive(self.budget, self.tolerance)
        norms = self._estimator(model, x, y, self.powers, method=method, **options)
        found = {"noise": noise, "norms": norms}
        if self.is_ball:  # for the largest loss, which `attack` does not aim at
            found["pgd"] = pgd(model, x, y, steps=self.steps, **options)
        if self.attacks:
            found["attack"] = attack(model, x, y, budget=self.attack_budget, **options)
        options["method"] = Adaptive(self.risk_budget)
        if self.rho:
            found["failure"] = failure_probability(model, x, y, **options)
        if self.alpha:
            found["cvar"] = cvar(model, x, y, self.alpha, **options)
        return found

    @property
    def _estimator(self) -> Callable[..., Estimate]:
        return ps_hmc if uses_gradient(self.perturbation) else ps_mh

    def _options(self, index: Tensor | None) -> dict[str, Any]:
        noise = (
            {"eps": self.eps} if self.perturbation is None else {"perturbation": self.perturbation}
        )
        return {
            **noise,
            "bounds": self.bounds,
            "outputs": self.outputs,
            "loss": self.loss,
            "extra": self.extra,
            "seed": self.seed,
            "index": index,
            "batch_size": self.batch_size,
            "backend": self.backend,
            "graphs": self.graphs or False,
            "compile": self.compile,
        }


def _flag_names(norms: Estimate, searches: list[Estimate], powers: int) -> list[list[list[str]]]:
    """For each example and q. Some flags count whichever search met them."""
    flags = dict(norms.flags)
    for name in FLAGS_OF_THE_MODEL:
        if seen := [torch.atleast_2d(each.flags[name]) for each in searches if name in each.flags]:
            flags[name] = torch.cat(seen).any(0).expand(powers, -1)
    lists = {name: flag.tolist() for name, flag in sorted(flags.items())}
    return [
        [[name for name, flag in lists.items() if flag[q][row]] for q in range(powers)]
        for row in range(len(norms.clean_loss))
    ]


def _made_up(outputs: Tensor) -> Tensor:
    """The same values in every row, within the range of logits and of probabilities."""
    if not (outputs.is_floating_point() and outputs.dim()):
        return outputs
    row = torch.linspace(0.1, 0.9, outputs[0].numel(), device=outputs.device)
    return row.to(outputs.dtype).view(outputs.shape[1:]).expand_as(outputs).clone()


def _numbers(value: Any) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"eps and bounds must be made of numbers, got {value!r}") from None


def _plain(value: PerChannel | None) -> Any:
    if value is None or isinstance(value, str):
        return value
    numbers = _numbers(value)
    return numbers.tolist() if numbers.isfinite().all() else str(numbers.tolist())


def size_argument(perturbation: Perturbation | None) -> list[Any] | None:
    """The name and value of its argument, if one number says how large it is."""
    sizes = ((name, getattr(perturbation, name, None)) for name in SIZES)
    return next(([name, float(v)] for name, v in sizes if isinstance(v, int | float)), None)
