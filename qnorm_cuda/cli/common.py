"""What the subcommands share."""

import argparse
import importlib.util

import torch


class UsageError(Exception):
    """Something that the user can fix. It is printed without a traceback."""


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"this command needs {' and '.join(missing)}: run `pip install {' '.join(missing)}`, "
            f'or `pip install ".[{extra}]"` in the checkout'
        )


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
