"""Tiny data sets in the real formats. The class sets the brightness, so they can be learnt."""

import gzip
import struct

import numpy as np

from qnorm_cuda.zoo.datasets import SHAPES


def made_up(name, count, start=0):
    """With no random numbers, so that frozen runs keep matching them."""
    labels = (np.arange(start, start + count) * 7 % 10).astype(np.uint8)
    size = np.prod(SHAPES[name])
    texture = np.arange(start * size, (start + count) * size) ** 2 % 61
    pixels = texture.reshape(count, *SHAPES[name]) + 20 * labels[:, None, None, None]
    return pixels.astype(np.uint8), labels


def write_idx(folder, train=40, test=10, packed=False, dot="-"):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, (pixels, labels) in (
        ("train", made_up("mnist", train)),
        ("t10k", made_up("mnist", test, train)),
    ):
        for kind, array in (("images", pixels[:, 0]), ("labels", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            path = folder / f"{prefix}-{kind}{dot}idx{array.ndim}-ubyte{'.gz' * packed}"
            path.write_bytes((gzip.compress if packed else bytes)(header + array.tobytes()))
    return folder


def cifar_batches(each=8, test=10):
    for number in range(5):
        yield f"data_batch_{number + 1}", *made_up("cifar10", each, number * each)
    yield "test_batch", *made_up("cifar10", test, 5 * each)


def write_binary_batches(folder, **sizes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, pixels, labels in cifar_batches(**sizes):
        np.hstack([labels[:, None], pixels.reshape(len(labels), -1)]).tofile(folder / f"{name}.bin")
    return folder
