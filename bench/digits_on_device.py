"""`ps_hmc` on real digits on a device, against the CPU: `python -m bench.digits_on_device`.

Both sides get the same random numbers. Rounding still parts their chains, so they are to agree as
well as two seeds do.
"""

import argparse
import copy
import sys
import warnings

import torch

import qnorm_cuda as qn

from .speed.problems import trained_on_digits

POWERS = (1, 10, 100, 1000)
MOST_STANDARD_ERRORS = 4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", type=torch.device, nargs="?", default="cuda")
    problem = trained_on_digits(parser.parse_args().device)
    on_cpu = copy.deepcopy(problem.model).cpu(), problem.x.cpu(), problem.y.cpu()
    warnings.filterwarnings("ignore", category=qn.QNormWarning)
    found, expected, other_seed = (
        qn.ps_hmc(*arguments, POWERS, eps=problem.eps, seed=seed, backend="native").log_value.cpu()
        for arguments, seed in ((problem.arguments, 0), (on_cpu, 0), (on_cpu, 1))
    )
    gaps, seed_gaps = found - expected, other_seed - expected
    allowed = MOST_STANDARD_ERRORS * seed_gaps.square().mean(1).sqrt() / len(problem.x) ** 0.5

    print(f"\n{problem.name}: mean Z_q, and the mean gap in an example's log Z_q\n")
    print(f"| q | On {problem.x.device.type} | On the CPU | Gap | Gap between two seeds |")
    print("|---|---|---|---|---|")
    columns = (found.exp(), expected.exp(), gaps.abs(), seed_gaps.abs())
    for q, *cells in zip(POWERS, *(column.mean(1) for column in columns), strict=True):
        print("| {} | {:.4g} | {:.4g} | {:.2g} | {:.2g} |".format(q, *cells))
    return int(not (gaps.mean(1).abs() <= allowed).all())


if __name__ == "__main__":
    sys.exit(main())
