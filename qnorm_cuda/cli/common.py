"""Types of argument that the subcommands share."""

import argparse
import math
from collections.abc import Callable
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
    """Adds the flags of the commands that train on MNIST or CIFAR-10."""
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the run's folder")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the data; else it is downloaded")
    add_device_arguments(parser.add_argument)


def add_device_arguments(add: Callable[..., object]) -> None:
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    add("--graphs", action="store_true", help="replay the samplers' steps as CUDA graphs")
