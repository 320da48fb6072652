"""Whether the default method's error bars and flags can be trusted, on the standard MNIST network.

python -m bench.trust DATA
"""

import argparse
import math
import warnings
from pathlib import Path

import torch

import qnorm_cuda as qn

from .suite import load_case, reference

SEEDS = range(100, 108)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    warnings.simplefilter("ignore", qn.QNormWarning)
    case = load_case("mnist", data)
    problem = (case.model, case.x, case.y)

    def gather(run, *names):
        found = [run(seed) for seed in SEEDS]
        return (torch.stack([getattr(each, name) for each in found]) for name in names)

    def adaptive(q, budget):
        return lambda seed: qn.ps_hmc(
            *problem, q, eps=case.eps, seed=seed, method=qn.Adaptive(budget)
        )

    for name, run in {
        "Adaptive": adaptive(1, 200),
        "mc": lambda seed: qn.mc(*problem, 1, eps=case.eps, seed=seed, m=398),
    }.items():
        values, stderr = gather(run, "log_value", "stderr")
        print(
            f"q = 1, 200 passes, {name}: sd {values.std(0).mean():.3f}, stderr {stderr.mean():.3f}"
        )

    truths = {q: reference(case, q, data) for q in case.powers}
    for budget in (30, 200):
        pooled = []
        for q, truth in truths.items():
            values, stderr, flagged = gather(adaptive(q, budget), "log_value", "stderr", "flagged")
            low = values - truth < math.log(0.9)
            pooled.append((low, flagged))
            shares = values.exp().mean(1) / truth.exp().mean()
            print(
                f"q = {q}, {budget} passes: mean Z {shares.min():.1%} to {shares.max():.1%}, "
                f"sd {values.std(0).mean():.3f}, stderr {stderr.mean():.3f},",
                describe(low, flagged),
                flush=True,
            )
        print(f"all q, {budget} passes: {describe(*map(torch.cat, zip(*pooled, strict=True)))}")


def describe(low: torch.Tensor, flagged: torch.Tensor) -> str:
    if not low.any():
        return f"none low; flagged {flagged.float().mean():.0%}"
    caught, false = (flagged[rows].float().mean() for rows in (low, ~low))
    return (
        f"{low.float().mean():.0%} low; flagged {caught:.0%} of those and {false:.0%} of the rest"
    )


if __name__ == "__main__":
    main()
