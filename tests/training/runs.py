"""Tiny training runs."""

import csv
import time

import torch

from ..processes import command

TINY = ("--widths", 2, "--blocks", 1, "--batch-size", 12, "--epochs", 2, "--budget", 3)
KEPT = "--keep-tilts"  # which a run of so few epochs would not do unasked


def train(data, out, *flags, recipe="cifar10-adaptive"):
    return command("train", recipe, "--data", data, "--out", out, *TINY, *flags)


def stored(out, name="model.pth"):
    return torch.load(out / name, weights_only=True)


def metrics(out):
    with (out / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{k: float(row[k]) for k in row if k not in ("seconds", "attack")} for row in rows]


def assert_same_run(found, expected):
    torch.testing.assert_close(stored(found)["model"], stored(expected)["model"], rtol=0, atol=0)
    assert metrics(found) == metrics(expected)


def wait_for(path, process):
    while not path.exists():
        assert process.is_alive()
        time.sleep(0.002)
