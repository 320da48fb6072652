"""Named training settings: one for each row of the paper's tables, and ours for each table."""

from dataclasses import replace
from typing import Any

from ..workflows.training.settings import Settings

POWERS = (1, 10, 100, 1000)
HELD_OUT = 1000  # the paper stops PGD early on a validation split, but does not give its size

MNIST = Settings(dataset="mnist", eps=0.3, optimiser="adam", lr=0.001, epochs=10)
OURS: dict[str, Any] = {"warmup": 1, "budget": 3, "keep_tilts": True, "validation": None}
MNIST_ADAPTIVE = replace(MNIST, q=1000, schedule="triangle", lr=0.0015, epochs=8, ramp=4, **OURS)
# Chosen on held-out images. A wider ball makes up for a short search; decay curbs overfitting.
STRONG: dict[str, Any] = {
    "eps": 0.35,
    "q": 3000,
    "epochs": 14,
    "peak": 0.3,
    "weight_decay": 1e-4,
    "validation": 1000,
}
CIFAR10 = Settings(
    dataset="cifar10", eps=0.03, optimiser="sgd", lr=0.1, weight_decay=5e-4, epochs=200
)
SPATIAL = replace(CIFAR10, perturbation="spatial", schedule="triangle", peak=0.4)
RELEASED_PGD: dict[str, Any] = {"objective": "pgd", "attack": "released", "validation": HELD_OUT}

RECIPES = {
    "mnist-standard": replace(MNIST, objective="standard"),
    **{f"mnist-mc-{q}": replace(MNIST, objective="mc", q=q, m=50) for q in POWERS},
    **{f"mnist-ps-{q}": replace(MNIST, objective="ps", q=q, m=25, L=2) for q in POWERS},
    "mnist-pgd": replace(MNIST, steps=50, **RELEASED_PGD),
    "mnist-adaptive": MNIST_ADAPTIVE,
    "mnist-strong": replace(MNIST_ADAPTIVE, **STRONG),
    "cifar10-standard": replace(CIFAR10, objective="standard"),
    **{f"cifar10-mc-{q}": replace(CIFAR10, objective="mc", q=q, m=10) for q in POWERS},
    "cifar10-pgd": replace(CIFAR10, steps=10, **RELEASED_PGD),
    "cifar10-adaptive": replace(CIFAR10, q=100, ramp=20, **OURS),
    "spatial-standard": replace(SPATIAL, objective="standard", epochs=50, augment=True),
    **{f"spatial-mc-{q}": replace(SPATIAL, objective="mc", q=q, m=10) for q in POWERS[:3]},
}


def revised_in(recipe: str) -> list[str]:
    """The settings that our recipe, or a user's network, had other defaults for in version 1."""
    if recipe in RECIPES and not RECIPES[recipe].keep_tilts:
        return []
    more = STRONG if recipe == "mnist-strong" else []
    return ["budget", "keep_tilts", "ramp", "validation", *more]
