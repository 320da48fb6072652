"""`Paper` and `pgd` at the paper's evaluation settings, on the standard MNIST network.

python -m bench.published DATA
"""

import argparse
from pathlib import Path

import qnorm_cuda as qn

from .suite import load_case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    case = load_case("mnist", parser.parse_args().data)
    problem, settings = (case.model, case.x, case.y), {"eps": case.eps, "seed": 0}
    print(qn.ps_hmc(*problem, [100, 1000], method=qn.Paper(m=100, L=20), **settings))
    print(qn.pgd(*problem, steps=100, **settings))


if __name__ == "__main__":
    main()
