"""How the time and memory of `evaluate` grow with the examples.

    python -m bench.evaluate_scaling [COUNT]

Each run is a process of its own, on a folder of random 32×32 PNG files. The model is small and the
budget the least, so that whatever else grows with the examples has nowhere to hide.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import qnorm_cuda as qn


def save_images(folder, count):
    folder.mkdir()
    generator = np.random.default_rng(0)
    for number in range(count):
        pixels = generator.integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")


def measure(folder):
    """CPU seconds, which other jobs on the machine disturb less than they do the clock, and MiB."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(1800, 10))
    options = {"budget": 5, "draws": 4, "steps": 2, "progress": False}
    qn.evaluate(model, folder / "images/0.png", out=folder / "warm-up", **options)
    start = time.process_time()
    qn.evaluate(model, folder / "images", out=folder / "run", **options)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(count):
    print("| Examples | CPU seconds | Peak memory, MiB |\n|---|---|---|")
    for examples in (count, 10 * count):
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, spawn) as process:
            save_images(Path(name, "images"), examples)
            seconds, memory = process.submit(measure, Path(name)).result()
        print(f"| {examples:,} | {seconds:.1f} | {memory:.0f} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
