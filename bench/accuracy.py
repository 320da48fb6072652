"""Error against passes in the ℓ∞ box, on exact targets and real networks.

    python -m bench.accuracy DATA OUT [--cases two-modes mnist ...]

It resumes from OUT. See docs/benchmarks.md for DATA and for what the figures mean.
"""

import argparse
import functools
import importlib.util
import warnings
from pathlib import Path

from torch import Tensor

import qnorm_cuda as qn

from .counting import PassCounter
from .store import remembered
from .suite import CASES, Case, load_case, reference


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
        truth = reference(case, q, data, out)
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
