"""What each table and figure trains and measures, at the paper's full settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..api import ATTACK_BUDGET, HMC_METHOD, MH_METHOD
from .measures import TITLES, Measure
from .recipes import POWERS

AS_PUBLISHED, CORRECTED = "as published", "corrected"
ITERATIONS = (20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000)
ONE_BATCH = 128


class Column(NamedTuple):
    """The mean of `figure` over the images; of several measures, the largest such mean."""

    part: str
    title: str
    measures: tuple[Measure, ...]
    figure: str
    published: str = ""  # the published column that it stands beside
    iterations: int = 0  # where it lies on a figure's curve


@dataclass(frozen=True)
class Experiment:
    name: str  # such as "table 4"
    caption: str
    rows: dict[str, str]  # each row's recipe
    columns: list[Column]
    seeds: int = 3

    @property
    def is_figure(self) -> bool:
        return self.name.startswith("figure")

    @property
    def measures(self) -> list[Measure]:
        return list(dict.fromkeys(m for column in self.columns for m in column.measures))

    def with_each(self, change: Callable[[Measure], Measure]) -> "Experiment":
        columns = [c._replace(measures=tuple(map(change, c.measures))) for c in self.columns]
        return replace(self, columns=columns)

    def as_stored_by(self, protocol: int) -> "Experiment":
        """With the measures by which to find a protocol's cells. The first had no `attack`."""
        return self.with_each(
            lambda m: replace(m, protocol=protocol, attack=m.attack if protocol > 1 else 0)
        )


def rows_of(family: str, mc: tuple[int, ...], ps: tuple[int, ...] = ()) -> dict[str, str]:
    rows = {"Standard": f"{family}-standard"}
    rows |= {f"MC q={q}": f"{family}-mc-{q}" for q in mc}
    return rows | {f"PS q={q}": f"{family}-ps-{q}" for q in ps}


def loss_columns(draws: int, path: Measure, budget: int, attack: Measure | None) -> list[Column]:
    """With no attack, the adversarial loss is the largest that the samplers saw."""
    clean, plain = Measure("clean", (), path.images), Measure("mc", POWERS, path.images, m=draws)
    paths = tuple(replace(path, q=(q,)) for q in POWERS)
    adaptive = (Measure("adaptive", POWERS, path.images, budget=budget),)
    released = (attack,) if attack else paths
    projected = (replace(attack, kind="projected"),) if attack else adaptive
    return [
        Column(AS_PUBLISHED, "Clean", (clean,), "loss", "clean_loss"),
        *(Column(AS_PUBLISHED, f"MC q={q}", (plain,), str(q), f"mc {q}") for q in POWERS),
        *(Column(AS_PUBLISHED, f"PS q={p.q[0]}", (p,), str(p.q[0]), f"ps {p.q[0]}") for p in paths),
        Column(AS_PUBLISHED, "Adversarial", released, "worst", "adversarial_loss"),
        *(Column(CORRECTED, f"q={q}", adaptive, str(q), f"ps {q}") for q in POWERS),
        Column(CORRECTED, "Adversarial", projected, "worst", "adversarial_loss"),
    ]


def accuracy_columns(attack: Measure) -> list[Column]:
    projected = replace(attack, kind="projected", attack=ATTACK_BUDGET)
    return [
        Column(AS_PUBLISHED, "Clean", (Measure("clean"),), "accuracy"),
        Column(AS_PUBLISHED, "Robust", (attack,), "accuracy", "robust_accuracy"),
        Column(CORRECTED, "Robust", (projected,), "accuracy", "robust_accuracy"),
    ]


def curve_columns(powers: tuple[int, ...], steps: int, pass_cost: int) -> list[Column]:
    """An iteration is one call of the model, and `pass_cost` of them make a pass."""
    return [
        Column(f"q = {q}", TITLES[measure.kind], (measure,), str(q), iterations=calls)
        for count in ITERATIONS
        if count >= 2 * steps
        for q in powers
        for measure, calls in (
            (Measure("mc", powers, ONE_BATCH, m=count), count),
            (Measure("ps", (q,), ONE_BATCH, m=count // steps, L=steps), count // steps * steps),
            (Measure("adaptive", (q,), ONE_BATCH, budget=count // pass_cost), count),
        )
    ]


MNIST_ROWS = rows_of("mnist", mc=POWERS, ps=POWERS) | {"PGD-50": "mnist-pgd"}
MNIST_ATTACK = Measure("released", steps=100, restarts=1)
CIFAR10_ATTACK = Measure("released", steps=50, restarts=10)

_ALL = (
    Experiment(
        "table 4",
        "Mean loss on MNIST under ℓ∞ perturbations",
        MNIST_ROWS,
        loss_columns(2000, Measure("ps", m=100, L=20), HMC_METHOD.budget, MNIST_ATTACK),
    ),
    Experiment(
        "table 5",
        "Accuracy in percent on MNIST under ℓ∞ perturbations",
        MNIST_ROWS,
        accuracy_columns(MNIST_ATTACK),
    ),
    Experiment(
        "table 6",
        "Mean loss on CIFAR-10 under ℓ∞ perturbations",
        rows_of("cifar10", mc=POWERS) | {"PGD-10": "cifar10-pgd"},
        loss_columns(500, Measure("ps", m=50, L=10), HMC_METHOD.budget, CIFAR10_ATTACK),
    ),
    Experiment(
        "table 7",
        "Mean loss on CIFAR-10 under spatial transforms",
        rows_of("spatial", mc=POWERS[:3]),
        loss_columns(500, Measure("ps", images=1000, m=500, L=20), MH_METHOD.budget, None),
    ),
    Experiment(
        "figure 2",
        "Estimates against iterations on CIFAR-10 under ℓ∞ perturbations",
        {"Standard": "cifar10-standard"},
        curve_columns((10, 1000), steps=10, pass_cost=1),
        seeds=1,
    ),
    Experiment(
        "figure 3",
        "Estimates against iterations on CIFAR-10 under spatial transforms",
        {"Standard": "spatial-standard"},
        curve_columns((1, 100), steps=20, pass_cost=2),
        seeds=1,
    ),
)
EXPERIMENTS = {experiment.name: experiment for experiment in _ALL}
