"""From settings to a loss: `(model, x, y, index=...)` to a differentiable value an example."""

import math
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...api import (
    Adaptive,
    Graphs,
    InOwnMode,
    MonteCarlo,
    Paper,
    QNormLoss,
    Spatial,
    pgd,
    without_collectives,
)
from .settings import Settings


class CleanLoss(nn.Module):
    def forward(self, model: nn.Module, x: Tensor, y: Tensor, *, index: Tensor) -> Tensor:
        return cross_entropy(model(x), y, reduction="none")


class ReleasedAttackLoss(nn.Module):
    """The authors' adversarial training, whose attack runs in the model's own mode."""

    def __init__(self, settings: Settings, seed: Callable[[], int], graphs: bool) -> None:
        super().__init__()
        self.settings, self.seed, self.graphs = settings, seed, graphs and Graphs()

    def forward(self, model: nn.Module, x: Tensor, y: Tensor, *, index: Tensor) -> Tensor:
        attacked = pgd(
            InOwnMode(without_collectives(model)),
            x,
            y,
            eps=self.settings.eps,
            steps=self.settings.steps,
            variant="released",
            seed=self.seed(),
            index=index,
            batch_size=self.settings.chunk or len(x),
            graphs=self.graphs,
        )
        return cross_entropy(model(attacked.worst_input), y, reduction="none")


def make_objective(
    settings: Settings, q: Callable[[], float], seed: Callable[[], int], graphs: bool = False
) -> nn.Module:
    """`q` and `seed` give their values at the current step."""
    if settings.objective == "standard":
        return CleanLoss()
    if settings.objective == "pgd" and settings.attack == "released":
        return ReleasedAttackLoss(settings, seed, graphs)
    in_ball = settings.perturbation == "linf"
    return QNormLoss(
        math.inf if settings.objective == "pgd" else lambda calls: q(),
        eps=settings.eps if in_ball else None,
        perturbation=None if in_ball else Spatial(),
        method=method_of(settings),
        reduction="none",
        seed=settings.seed,
        batch_size=settings.chunk,
        graphs=graphs,
    )


def method_of(settings: Settings) -> Adaptive | MonteCarlo | Paper:
    if settings.objective == "mc":
        return MonteCarlo(settings.m)
    if settings.objective == "ps":
        return Paper(settings.m, settings.L, settings.rho)
    return Adaptive(int(settings.passes))
