"""The targets of the accuracy benchmarks: exact ones, and real networks with references."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import qnorm_cuda as qn

from . import networks, outside
from .exact import (
    Awkward,
    ExactTarget,
    chain,
    equal_rivals,
    linear_modes,
    peak,
    ripples,
    small_network,
)
from .independent_search import search_all_classes
from .store import remembered

EXAMPLES = {"mnist": 64, "mnist-robust": 32, "cifar10": 16}
OUTSIDE = {"cnn-a-mnist": 0.3, "cnn-a-cifar": 8 / 255, "two-layer": 0.18}  # and their eps
EXACT = {
    "two-modes": lambda: linear_modes(2),
    "quadrature": small_network,
    "chain": lambda: chain(50, 0.1),
    "peak": lambda: peak(50, 0.1),
    "rivals": lambda: equal_rivals(30, 20, 0.3),
}
CASES = (*EXACT, *EXAMPLES, *OUTSIDE, "imagenet")

# By family: the arguments of the targets that the flags were calibrated on, and of those held out.
FAMILIES: dict[str, tuple[Any, list[tuple], list[tuple]]] = {
    "modes": (linear_modes, [(2, 784)], [(2, 100, 8, 0.4, 1), (2, 3000, 4, 0.05, 2)]),
    "quadrature": (small_network, [(8, 0)], [(12, 1)]),
    "chain": (chain, [(50, 0.1), (10, 0.3)], [(20, 0.2), (120, 0.03)]),
    "peak": (peak, [(50, 0.1), (6, 0.5)], [(16, 0.3), (200, 0.03)]),
    "ripples": (ripples, [(40, 0.03), (6, 0.2)], [(14, 0.1, 1), (100, 0.01, 2)]),
    "rivals": (
        equal_rivals,
        [(30, 20, 0.3), (5, 40, 0.1), (8, 10, 0.5), (60, 15, 0.2), (15, 16, 0.35), (4, 12, 0.3)],
        [(20, 12, 0.45), (50, 24, 0.2), (6, 25, 0.2)],
    ),
}
COPIES = 24  # of an exact target's examples in all, each with random numbers of its own


@dataclass(frozen=True)
class Case:
    name: str
    model: nn.Module
    x: Tensor
    y: Tensor
    eps: float
    exact: ExactTarget | None = None
    powers: tuple[int, ...] = (10, 100, 1000)
    budgets: tuple[int, ...] = (30, 200, 2000)
    longest: int = 5000

    def estimate(self, q: float, method: Any, seed: int) -> qn.Estimate:
        return qn.ps_hmc(self.model, self.x, self.y, q, eps=self.eps, method=method, seed=seed)


def exact_case(name: str, target: ExactTarget, examples: int = 8) -> Case:
    copies = max(1, examples // len(target.x))
    x, y = target.x.repeat(copies, 1), target.y.repeat(copies)
    return Case(name, target.model, x, y, target.eps, target, (1, 10, 100, 1000))


def load_case(name: str, data: Path) -> Case:
    if name in EXACT:
        case = exact_case(name, EXACT[name]())
        return replace(case, budgets=(30, 200, 1000)) if isinstance(case.exact, Awkward) else case
    if name in EXAMPLES:
        model, x, y = networks.load(name, data)
        count = EXAMPLES[name]
        return Case(name, model, x[:count], y[:count], networks.RECIPES[name].eps)
    if name == "imagenet":
        model, x = networks.imagenet_photos()
        y = model(x).argmax(1)
        return Case(name, model, x, y, 4 / 255, None, (1000,), (200,), longest=1000)
    folder, dataset = data / "outside", "cifar" if name == "cnn-a-cifar" else "mnist"
    model = outside.cnn_a(folder, dataset) if "cnn" in name else outside.two_layer_mnist(folder)
    x, y = outside.verified_images(folder, dataset)
    return Case(name, model, x[:24], y[:24], OUTSIDE[name], longest=2000)


def families(data: Path, held_out: bool) -> Iterator[tuple[str, Case]]:
    """No target, digit or outside network is in both sets."""
    for family, (make, *sets) in FAMILIES.items():
        for arguments in sets[held_out]:
            yield family, exact_case(f"{family} {arguments}", make(*arguments), COPIES)
    mnist = load_case("mnist", data)
    if held_out:
        x, y = (part[len(mnist.x) :][:32] for part in networks.read_mnist(data, train=False))
        mnist = replace(mnist, name="later digits", x=x, y=y, longest=2000)
    yield "mnist", mnist
    for name in ["cnn-a-cifar", "two-layer"] if held_out else ["cnn-a-mnist"]:
        yield name, (case := load_case(name, data))
    yield "two classes", by_parity(case)
    if not held_out:
        yield "two classes", by_parity(replace(mnist, x=mnist.x[:12], y=mnist.y[:12], longest=1500))


def by_parity(case: Case) -> Case:
    model = nn.Sequential(case.model, Parity())
    return replace(case, name=f"{case.name} parity", model=model, y=case.y % 2)


class Parity(nn.Module):
    """Even digits against odd ones: the search is given no rival classes to tell modes apart by."""

    def forward(self, logits: Tensor) -> Tensor:
        return logits.unflatten(1, (-1, 2)).logsumexp(1)


def reference(case: Case, q: float, data: Path, out: Path) -> Tensor:
    """The exact log Z_q, or best known values, or each example's higher of two long runs."""
    return remembered(out, f"{case.name} {q}", functools.partial(_find, case, q, data))


def _find(case: Case, q: float, data: Path) -> Tensor:
    if case.exact:
        return case.exact.log_z(q).repeat(len(case.x) // len(case.exact.x))
    if (known := data / f"{case.name}-best-known.csv").exists():
        rows = np.loadtxt(known, delimiter=",", skiprows=1)
        return torch.tensor(rows[rows[:, 1] == q, 2])
    longest = case.estimate(q, qn.Adaptive(case.longest), 1).log_value
    if case.name == "imagenet":
        return longest
    torch.manual_seed(0)
    return longest.maximum(search_all_classes(case.model, case.x, case.y, q, case.eps))
