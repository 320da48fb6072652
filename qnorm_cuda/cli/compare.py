"""Put several evaluations in one table, and on one plot."""

import argparse
from pathlib import Path

from ..workflows.evaluation.loading import compare
from ..workflows.evaluation.measurements import PLOTS
from ..workflows.evaluation.table import SIZES

DEFAULT_OUT = Path("comparison.html")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", help="the --out folders of `evaluate`, or saved results")
    add(
        "--out",
        type=Path,
        action="append",
        metavar="FILE",
        help=f"a page ({DEFAULT_OUT}), the plot as .png, .svg or .pdf, or the table as .csv, .md "
        "or .tex; give it again for more files",
    )
    add(
        "--columns", nargs="+", metavar="FIGURE", help="for a row a model, as robust_accuracy (all)"
    )
    add("--intervals", action=argparse.BooleanOptionalAction, help="(with --columns)")
    add("--against", choices=PLOTS | SIZES, help="(the size if a model has several, and else q)")
    add("--show", metavar="FIGURE", help="to plot against the size, as Z_100 (robust_accuracy)")


def run(arguments: argparse.Namespace) -> int:
    paths = arguments.out or [DEFAULT_OUT]
    comparison = compare(*arguments.runs, columns=arguments.columns, intervals=arguments.intervals)
    for path in paths:
        comparison.save(path, against=arguments.against, show=arguments.show)
    print(f"{comparison}\n\nWritten: {', '.join(map(str, paths))}")
    return 0
