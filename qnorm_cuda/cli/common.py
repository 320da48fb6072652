"""Types of argument that the subcommands share."""

import argparse
import math
from pathlib import Path


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def fraction(text: str) -> float:
    top, slash, bottom = text.partition("/")
    try:
        value = float(top) / float(bottom if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number like 0.3 or 8/255, got {text!r}")
    return value


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """For the commands that train on MNIST or CIFAR-10."""
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the run's folder")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the data; else it is downloaded")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
