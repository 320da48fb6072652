import csv
import os
import signal

import numpy as np
import torch
from PIL import Image
from torch import nn

import qnorm_cuda as qn

QUICK = {"q": [1, 100], "budget": 5, "draws": 4, "steps": 2, "attack_budget": 5, "progress": False}
QUICK_FLAGS = [
    "--q",
    "1",
    "100",
    "--budget",
    "5",
    "--draws",
    "4",
    "--steps",
    "2",
    "--attack-budget",
    "5",
]
COLOURS = ["red", "green", "blue"]


class Colours(nn.Module):
    """Says which channel is brightest. KILL_AFTER calls make it kill its process."""

    def __init__(self):
        super().__init__()
        self.sharpness = nn.Parameter(torch.tensor(10.0))
        self.calls = 0

    def forward(self, images):
        self.calls += 1
        if self.calls == int(os.environ.get("KILL_AFTER", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        return self.sharpness * images.mean((2, 3))


class Decoy(nn.Module):
    """Within 0.3 of (0.5, 0.5), the loss rises towards (0.8, 0.8), where class 0 still wins.

    Class 4 wins in a sliver of the opposite corner.
    """

    def forward(self, inputs):
        x, y = inputs.unbind(1)
        decoy = 0.1 * (x + y) - 0.17
        return torch.stack([0 * x, *[decoy] * 3, 0.1 * (0.401 - x - y)], dim=1)


def quick(model, data, **options):
    return qn.evaluate(model, data, **QUICK | options)


def tinted(count, side=4):
    """Images that `Colours` gets right, as multiples of 1/255, and their labels."""
    y = torch.arange(count) % 3
    noise = torch.randint(100, (count, 3, side, side), generator=torch.Generator().manual_seed(0))
    return (noise + 100 * torch.eye(3)[y, :, None, None]) / 255, y


def save_images(folder, names):
    """The nth image has the nth colour."""
    for name, image in zip(names, tinted(len(names))[0], strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = (image * 255).round().permute(1, 2, 0).numpy().astype(np.uint8)
        Image.fromarray(pixels).save(folder / name, "PNG")
    return folder


def csv_rows(folder):
    with (folder / "examples.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def same_examples(first, second):
    return all(torch.equal(first.examples[k], second.examples[k]) for k in first.examples)
