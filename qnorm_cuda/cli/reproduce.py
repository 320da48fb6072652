"""Train and measure what one of the paper's tables or figures needs, and write it out."""

import argparse
from pathlib import Path

from ..messages import UsageError
from ..paper.experiments import EXPERIMENTS
from ..paper.reproduce import Reproduction
from ..paper.scale import FIXED_BY_ROW, QUICK, Scale, choose_rows
from ..workflows.ranks import join_ranks
from .common import add_job_arguments, count, fraction
from .settings import add_setting_flags, setting_flags

MOST = {"seeds": 1000, "effort": 1000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    for kind in ("table", "figure"):
        numbers = [int(name.split()[1]) for name in EXPERIMENTS if name.startswith(kind)]
        which.add_argument(f"--{kind}", type=int, choices=numbers)
    add_job_arguments(parser)
    add = parser.add_argument
    add("--checkpoints", type=Path, metavar="DIR", help="measure the authors' runs; do not train")
    add("--merge", type=Path, nargs="+", metavar="DIR", help="take in runs; compute only --rows")
    add("--dry-run", action="store_true", help="print the cost, and stop")

    add = parser.add_argument_group("scaling down").add_argument
    add("--quick", action="store_true", help="a small size that takes minutes on a CPU")
    add("--rows", nargs="+", metavar="ROW", help="such as standard, mc-10, ps or pgd (all)")
    add("--seeds", type=count, metavar="N", help="how many (3 for tables, 1 for figures)")
    add("--test-limit", type=count, metavar="N", help="test images (--limit, or as published)")
    add("--ps-limit", type=count, metavar="N", help="test images for the path samplers")
    add("--effort", type=fraction, metavar="X", help="the share of the paper's sampling cost (1)")
    add_setting_flags(parser, leave_out=FIXED_BY_ROW)


def run(arguments: argparse.Namespace) -> int:
    name = f"table {arguments.table}" if arguments.table else f"figure {arguments.figure}"
    if arguments.effort == 0:
        raise UsageError("--effort must be above 0: 1 is the paper's, and 0.1 about a tenth of it")
    for flag, most in MOST.items():
        if (value := getattr(arguments, flag) or 0) > most:
            raise UsageError(f"--{flag} is {value:,}, but the limit is {most:,}: lower it")
    sizes = (arguments.seeds, arguments.test_limit, arguments.ps_limit, arguments.effort)
    scale = Scale(setting_flags(arguments), *sizes)
    scale, full = scale.or_else(QUICK) if arguments.quick else scale, EXPERIMENTS[name]
    rows = [] if arguments.merge and not arguments.rows else choose_rows(full, arguments.rows)
    with join_ranks(arguments.device) as ranks:
        flags = (arguments.out, arguments.data, arguments.checkpoints, arguments.graphs)
        Reproduction(full, scale, ranks, *flags).run(rows, arguments.merge or (), arguments.dry_run)
    return 0
