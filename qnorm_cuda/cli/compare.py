"""Draw several evaluations on one curve."""

import argparse
import sys
from pathlib import Path

from ..messages import UsageError, require_extra
from ..workflows.evaluation.results import read_results

SUFFIXES = (".html", ".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", help="the --out folders of `evaluate`")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("comparison.html"),
        metavar="FILE",
        help="a page, or the curve alone as .png, .svg or .pdf (%(default)s)",
    )


def run(arguments: argparse.Namespace) -> int:
    require_extra("evaluate", "jinja2", "matplotlib")
    from ..workflows.evaluation.report import distinct_names, unlike, write_comparison

    out = arguments.out
    if out.suffix.lower() not in SUFFIXES or not out.parent.is_dir():
        raise UsageError(
            f"--out must be a file in an existing folder that ends in one of "
            f"{', '.join(SUFFIXES)}, got {out}"
        )
    runs = [read_results(path) for path in arguments.runs]
    for warning in unlike(runs):
        print(f"qnorm-cuda: warning: {warning}", file=sys.stderr)
    write_comparison(runs, distinct_names(runs, arguments.runs), out)
    print(f"The comparison is {out}")
    return 0
