"""ps_mh and mc against enumeration, on CIFAR-10 images and the network `cnn-a-cifar`.

    python -m bench.spatial_accuracy DATA OUT

The first rows look the losses up in the enumeration, which makes many seeds cheap. The last run the
network itself, whose angle is continuous. It resumes from OUT.
"""

import argparse
import functools
import warnings
from pathlib import Path

import torch
from torch import Tensor

import qnorm_cuda as qn

from .enumeration import log_z, looked_up, loss_table
from .store import remembered
from .suite import load_case
from .trust import describe

IMAGES, ANGLES = 8, 120
POWERS = (1, 10, 100, 1000)


def run(method: str, problem: tuple, options: dict, forwards: int) -> tuple[Tensor, Tensor]:
    """log Z_q and the flags, (len(POWERS), B) each. No q of ps_mh shares work with another."""
    if method == "mc":
        together = qn.mc(*problem, POWERS, m=forwards - 2, seed=0, **options)
        return together.log_value, together.flagged
    chosen = qn.Paper(m=forwards // 20, L=20) if method == "Paper" else qn.Adaptive(forwards // 2)
    found = [qn.ps_mh(*problem, q, method=chosen, seed=0, **options) for q in POWERS]
    return torch.stack([f.log_value for f in found]), torch.stack([f.flagged for f in found])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", qn.QNormWarning)
    case = load_case("cnn-a-cifar", arguments.data)
    model, x, y = case.model, case.x, case.y
    keep = functools.partial(remembered, arguments.out)
    tables = torch.stack(
        [
            keep(f"table {i}", functools.partial(loss_table, model, x[i], y[i], ANGLES))
            for i in range(IMAGES)
        ]
    )
    truth = torch.stack([log_z(tables, q) for q in POWERS])

    def report(name: str, problem: tuple, options: dict, method: str, forwards: int) -> None:
        compute = functools.partial(run, method, problem, options, forwards)
        found, flagged = keep(f"{name} {method} {forwards}", compute)
        errors = found - truth.repeat(1, found.shape[1] // IMAGES)
        cells = "".join(f"{error:8.3f}" for error in errors.abs().mean(1))
        flags = describe(errors, flagged) if method == "Adaptive" else ""
        print(f"{name:8}{forwards:7} {method:10}{cells}   {flags}", flush=True)

    print("Mean absolute error of log Z_q at q =", *POWERS)
    for forwards in (500, 2000, 10_000):
        for method in ("Adaptive", "mc", "Paper"):
            report("table", *looked_up(tables, seeds=20), method, forwards)
    for forwards, seeds in ((2000, 3), (10_000, 1)):
        problem = (model, x[:IMAGES].repeat(seeds, 1, 1, 1), y[:IMAGES].repeat(seeds))
        for method in ("Adaptive", "mc"):
            report("network", problem, {"perturbation": qn.Spatial()}, method, forwards)


if __name__ == "__main__":
    main()
