"""Types of argument that the subcommands share."""

import argparse
import math
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ..workflows.evaluation.table import SIZES
from ..zoo.arrays import LAYOUTS

LIST_FLAGS = [f"--{name}" for name in (*SIZES, "rho")]
NUMBERS = re.compile(r"\.?\d[\d.,/eE+-]*")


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


def fractions(text: str) -> list[float]:
    return [fraction(part) for part in text.split(",") if part] or [fraction(text)]


def join_sizes(words: Sequence[str]) -> list[str]:
    """Turns `--eps 1 2` into `--eps 1,2`. With nargs, a model's name could not follow the flag."""
    joined: list[str] = []
    for word in words:
        if len(joined) > 1 and joined[-2] in LIST_FLAGS and NUMBERS.fullmatch(word):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


def column(text: str) -> int | str:
    return count(text) if text.isdecimal() else text


def sides(text: str) -> list[int]:
    return [count(side) for side in text.lower().replace("×", "x").split("x")]


def add_reading_arguments(add: Callable[..., object]) -> None:
    """Adds the flags that say how to read a user's model and data."""
    add("--labels", metavar="FILE", help="a CSV or .npy file of labels; `none` to use predictions")
    add("--label-column", type=column, metavar="COLUMN", help="its heading, or its number from 1")
    add("--skip-unlabelled", action="store_true", help="leave out images that the table lacks")
    add("--first-label", type=int, metavar="N", help="the data's index for the first class (0)")
    add("--layout", choices=LAYOUTS, help="whether a file's arrays are images, or stay as stored")
    add("--classes", type=Path, metavar="FILE", help="the model's class names, one on each line")
    add("--size", type=sides, help="as 224 or 1x28x28, for a model with no preprocessing")
    add("--bounds", type=float, nargs=2, default=(0, 1), metavar=("LOW", "HIGH"), help="(0 1)")
    add("--unbounded", dest="bounds", action="store_const", const=None, help="inputs of any range")
    add("--outputs", choices=("logits", "probabilities"), default="logits", help="(logits)")
    add("--loss", metavar="MODULE:FUNCTION", help="from (outputs, y) to a value for each example")


def import_from_here() -> None:
    """So that a user's module is found, as `python -m` would have it."""
    sys.path.append(str(Path.cwd()))


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of the commands that train on MNIST or CIFAR-10."""
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the run's folder")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the data; else it is downloaded")
    add_device_arguments(parser.add_argument)


def add_device_arguments(add: Callable[..., object]) -> None:
    add("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")
    add(
        "--graphs",
        action=argparse.BooleanOptionalAction,
        default="auto",
        help="replay the samplers' steps as CUDA graphs; by default, where that is safe",
    )
