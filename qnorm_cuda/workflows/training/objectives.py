"""From settings to a loss: `(model, x, y, index=...)` to a differentiable value an example."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...api import (
    Adaptive,
    Bounds,
    Estimate,
    GraphChoice,
    InOwnMode,
    LossFunction,
    MonteCarlo,
    NoGradient,
    OutputKind,
    Paper,
    QNormLoss,
    Spatial,
    logits_of,
    mc,
    pgd,
    ps_hmc,
    ps_mh,
    read_graphs,
    without_collectives,
)
from ...messages import without_warnings
from .settings import Settings

VALIDATION_METHOD = Adaptive(budget=20)  # its errors are much the same at every epoch


class Scoring(NamedTuple):
    """How a network's inputs and outputs are read. The estimators take the same arguments."""

    loss: LossFunction | None = None
    outputs: OutputKind = "logits"
    bounds: Bounds = (0, 1)

    def logits(self, model: nn.Module, x: Tensor) -> Tensor:
        return logits_of(forward(model, x), len(x), self.outputs)

    def clean_loss(self, model: nn.Module, x: Tensor, y: Tensor, *, index: Tensor) -> Tensor:
        if self.loss is not None:
            return self.loss(forward(model, x), y).reshape(len(x))
        return cross_entropy(self.logits(model, x), y, reduction="none")

    def is_right(self, model: nn.Module, x: Tensor, y: Tensor, *, index: Tensor) -> Tensor:
        best, predicted = self.logits(model, x).max(1)
        return (predicted == y) & ~best.isnan()


def dtype_of(model: nn.Module) -> torch.dtype:
    return next(weight.dtype for weight in model.parameters() if weight.is_floating_point())


def forward(model: nn.Module, x: Tensor) -> Any:
    """In the model's own dtype, as the estimators call it."""
    return model(x.to(dtype_of(model)))


class CleanLoss(nn.Module):
    def __init__(self, scoring: Scoring) -> None:
        super().__init__()
        self.forward = scoring.clean_loss


class ReleasedAttackLoss(nn.Module):
    """The authors' adversarial training, whose attack runs in the model's own mode."""

    def __init__(
        self, settings: Settings, scoring: Scoring, seed: Callable[[], int], graphs: GraphChoice
    ) -> None:
        super().__init__()
        self.scoring = scoring
        self.settings, self.seed, self.graphs = settings, seed, read_graphs(graphs) or False

    def forward(
        self, model: nn.Module, x: Tensor, y: Tensor, *, index: Tensor, eps: float | None = None
    ) -> Tensor:
        attacked = pgd(
            InOwnMode(without_collectives(model)),
            x,
            y,
            eps=self.settings.eps if eps is None else eps,
            steps=self.settings.steps,
            variant="released",
            seed=self.seed(),
            index=index,
            batch_size=self.settings.chunk or len(x),
            graphs=self.graphs,
            **self.scoring._asdict(),
        )
        return self.scoring.clean_loss(model, attacked.worst_input, y, index=index)


def make_objective(
    settings: Settings,
    scoring: Scoring,
    q: Callable[[], float],
    seed: Callable[[], int],
    graphs: GraphChoice = "auto",
    examples: int | None = None,
) -> nn.Module:
    """`q` and `seed` give their values at the current step. It trains on so many `examples`."""
    if settings.objective == "standard":
        return CleanLoss(scoring)
    if settings.has_weak_attack:
        return ReleasedAttackLoss(settings, scoring, seed, graphs)
    in_ball = settings.perturbation == "linf"
    return QNormLoss(
        math.inf if settings.objective == "pgd" else lambda calls: q(),
        eps=settings.eps if in_ball else None,
        perturbation=None if in_ball else Spatial(),
        method=method_of(settings),
        examples=examples if settings.keeps_tilts else None,
        reduction="none",
        seed=settings.seed,
        batch_size=settings.chunk,
        graphs=graphs,
        **scoring._asdict(),
    )


def make_validation(settings: Settings, scoring: Scoring) -> Callable[..., Tensor]:
    """The loss under the run's full noise and q, by a search that owes nothing to its training.

    Its noise is the same at every epoch, so that the comparison is between the weights.
    """
    if settings.objective == "standard" or settings.has_weak_attack:  # the latter as published
        return make_objective(settings, scoring, lambda: settings.q, lambda: 0)
    q = math.inf if settings.objective == "pgd" else settings.q
    options: dict[str, Any] = {"seed": settings.seed}
    options |= scoring._asdict() | {"batch_size": settings.chunk or settings.batch_size}
    search: dict[str, Any] = {**options, "method": VALIDATION_METHOD}

    def estimate(model: nn.Module, x: Tensor, y: Tensor, index: Tensor) -> Estimate:
        if settings.perturbation == "spatial":
            return ps_mh(model, x, y, q, perturbation=Spatial(), index=index, **search)
        try:
            return ps_hmc(model, x, y, q, eps=settings.eps, index=index, **search)
        except NoGradient:  # Monte Carlo trains such a model, and no walk can search a whole ball
            draws = 2 * VALIDATION_METHOD.budget
            return mc(model, x, y, q, eps=settings.eps, m=draws, index=index, **options)

    def measure(model: nn.Module, x: Tensor, y: Tensor, *, index: Tensor) -> Tensor:
        with without_warnings("flags"):
            found = estimate(model, x, y, index)
        if "no_gradient" not in found.flags or "withheld_log_value" not in found.diagnostics:
            return found.value
        # A hinge is flat on the examples that it has learnt best, which must not count against it.
        withheld = found.diagnostics["withheld_log_value"].exp().to(found.value)
        return withheld.where(found.flags["no_gradient"] & found.value.isnan(), found.value)

    return measure


def method_of(settings: Settings) -> Adaptive | MonteCarlo | Paper:
    if settings.objective == "mc":
        return MonteCarlo(settings.m)
    if settings.objective == "ps":
        return Paper(settings.m, settings.L, settings.rho)
    return Adaptive(int(settings.passes))
