"""What a search in bfloat16 costs in accuracy, on the standard MNIST network.

python -m bench.precision DATA
"""

import argparse
import warnings
from pathlib import Path

import torch

import qnorm_cuda as qn

from .suite import Case, load_case

SEEDS = range(3)


def mean_value(case: Case, q: float, **options: object) -> float:
    problem = (case.model, case.x, case.y)
    if q == float("inf"):
        return float(qn.pgd(*problem, eps=case.eps, **options))
    return float(qn.ps_hmc(*problem, q, eps=case.eps, **options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    case = load_case("mnist", parser.parse_args().data)
    warnings.simplefilter("ignore", qn.QNormWarning)
    for q in (*case.powers, float("inf")):
        for precision in ("full", "bf16"):
            values = torch.tensor([mean_value(case, q, seed=s, precision=precision) for s in SEEDS])
            print(f"q = {q}, {precision}: {values.mean():.4g} ± {values.std():.2g}", flush=True)


if __name__ == "__main__":
    main()
