"""Error against passes in the ℓ∞ box, on exact targets and real networks.

    python -m bench.accuracy DATA OUT [--cases two-modes mnist ...]

It resumes from OUT. See docs/benchmarks.md for DATA and for what the figures mean.
"""

import argparse
import functools
import importlib.util
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import qnorm_cuda as qn

from . import networks
from .counting import PassCounter
from .exact import ExactTarget, linear_modes, small_network
from .independent_search import search_all_classes
from .store import remembered

EXAMPLES = {"mnist": 64, "mnist-robust": 32, "cifar10": 16}
CASES = ("two-modes", "quadrature", *EXAMPLES, "imagenet")


@dataclass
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


def load_case(name: str, data: Path) -> Case:
    if name in EXAMPLES:
        model, x, y = networks.load(name, data)
        count = EXAMPLES[name]
        return Case(name, model, x[:count], y[:count], networks.RECIPES[name].eps)
    if name == "imagenet":
        model, x = networks.imagenet_photos()
        y = model(x).argmax(1)
        return Case(name, model, x, y, 4 / 255, None, (10, 1000), (30, 200), longest=600)
    target = linear_modes(2) if name == "two-modes" else small_network()
    return Case(name, target.model, target.x, target.y, target.eps, target, (1, 10, 100, 1000))


def measure(case: Case, method: str, q: float, budget: int, seed: int = 0) -> Tensor:
    """log Z_q, with a hook to see that the budget is kept."""
    if method == "BlackJAX SMC":
        from .peer_smc import smc

        assert case.exact
        return smc(case.exact, q, budget)
    model, settings = PassCounter(case.model), {"eps": case.eps, "seed": seed}
    if method == "MC":
        found = qn.mc(model, case.x, case.y, q, m=2 * budget - 2, **settings)
    else:
        steps = min(20, round(budget**0.5 / 2))
        paper = qn.Paper(m=1 + (budget - 2) // steps, L=steps)
        chosen = paper if method == "Paper" else qn.Adaptive(budget)
        found = qn.ps_hmc(model, case.x, case.y, q, method=chosen, **settings)
    assert model.passes <= budget * len(case.x)
    return found.log_value


def reference(case: Case, q: float, data: Path) -> Tensor:
    """The exact log Z_q, or best known values, or each example's higher of two long runs."""
    if case.exact:
        return case.exact.log_z(q)
    if (known := data / f"{case.name}-best-known.csv").exists():
        rows = np.loadtxt(known, delimiter=",", skiprows=1)
        return torch.tensor(rows[rows[:, 1] == q, 2])
    longest = measure(case, "Adaptive", q, case.longest, seed=1)
    if case.name == "imagenet":
        return longest
    torch.manual_seed(0)
    return longest.maximum(search_all_classes(case.model, case.x, case.y, q, case.eps))


def run_case(case: Case, data: Path, out: Path) -> dict[tuple[str, float, int], float]:
    """Prints a table, and returns the mean absolute error of log Z_q by method, q and budget."""
    methods = ["Adaptive", "Paper", "MC"]
    if case.exact and importlib.util.find_spec("blackjax"):
        methods.append("BlackJAX SMC")
    elif case.exact:
        print('BlackJAX is left out: `pip install ".[accuracy]"` adds it.')
    print(f"\n{case.name}: mean Z over the reference's (mean absolute error of log Z)")
    print(f"{'passes':>26}" + "".join(f"{budget:>18}" for budget in case.budgets))
    errors = {}
    for q in case.powers:
        truth = remembered(out, f"{case.name} {q}", functools.partial(reference, case, q, data))
        for method in methods:
            cells = ""
            for budget in case.budgets:
                run = functools.partial(measure, case, method, q, budget)
                found = remembered(out, f"{case.name} {q} {method} {budget}", run).double()
                errors[method, q, budget] = error = float((found - truth).abs().mean())
                cells += f"{found.exp().mean() / truth.exp().mean():9.1%} ({error:6.4f})"
            print(f"q = {q:<6}{method:16}{cells}", flush=True)
    return errors


def plot(errors: dict[str, dict[tuple[str, float, int], float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.2 * len(errors) + 0.6, 5), layout="constrained")
    panels = figure.subplots(2, len(errors), sharex=True, sharey=True, squeeze=False)
    for column, (name, found) in zip(panels.T, errors.items(), strict=True):
        for axes, q in zip(column, (10, 1000), strict=True):
            for method in dict.fromkeys(key[0] for key in found):
                points = [(k[2], max(e, 1e-4)) for k, e in found.items() if k[:2] == (method, q)]
                axes.loglog(*zip(*points, strict=True), "o-", markersize=4, label=method)
            axes.set_title(f"{name}, q = {q}", fontsize=10)
            axes.grid(alpha=0.3)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.supxlabel("passes an example")
    figure.supylabel("mean absolute error of log $Z_q$ (floor $10^{-4}$)")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", qn.QNormWarning)
    errors = {
        name: run_case(load_case(name, arguments.data), arguments.data, arguments.out)
        for name in arguments.cases
    }
    plot(errors, arguments.out / "accuracy.png")


if __name__ == "__main__":
    main()
