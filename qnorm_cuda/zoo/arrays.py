"""Examples that are rows of arrays: in memory, in an .npz file, or in two .npy files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import open_memmap
from torch import Tensor

from ..messages import UsageError
from .examples import Example, Examples, checksum, explained, printable, some
from .labels import LabelReader, read_labels, to_tensor

INPUT_NAMES = ("x", "images", "image", "inputs", "data", "arr_0")
LABEL_NAMES = ("y", "labels", "label", "targets", "target", "arr_1")
CHANNELS = (1, 3, 4)
LAYOUTS = ("images", "stored")


class Arrays(Examples):
    """The rows of an array of inputs, with their labels if `y` is not None."""

    def __init__(self, x: Any, y: Any, description: str, read: LabelReader = read_labels) -> None:
        self.description, self.count, self._x = printable(description), len(x), x
        self._labels = None if y is None else read(y, len(x), 0)
        self.labels = {label for label in self._labels or () if not isinstance(label, Tensor)}

    def read(self, index: int) -> Example:
        row = self._x[index]
        x = row if isinstance(row, Tensor) else to_tensor(np.asarray(row), "the inputs")
        return Example(x, None if self._labels is None else self._labels[index])


class ArrayFile(Arrays):
    """An .npz file, whose checksums NumPy checks as it loads, or an .npy file, which it maps."""

    def __init__(self, path: Path, labels: Path | None, split: str, read: LabelReader) -> None:
        self._sums: list[int] = []
        files = f"{path} or {labels}" if labels else path
        fix = "save numbers or strings with NumPy, and no Python objects, which could run code"
        with explained(f"{files} is damaged or missing", fix):
            if path.suffix.lower() == ".npy":
                x: Any = open_memmap(path, "r")
                y: Any = labels and open_memmap(labels, "r")
            else:
                with np.load(path) as archive:
                    names = _choose(path, archive.files, split)
                    x, y = archive[names[0]], archive[names[1]] if names[1:] else None
                    self._sums = [archive.zip.getinfo(f"{name}.npy").CRC for name in names]
                    self.has_test_set = bool(_find(archive.files, INPUT_NAMES, "test"))
        super().__init__(np.atleast_1d(x), y, str(path), read)

    def fingerprint(self, indices: Sequence[int]) -> str:
        return checksum(self._sums) if self._sums else super().fingerprint(indices)

    def arrange(self, takes_images: bool) -> None:
        """Makes images (C, H, W). Signals and tables can have the same shapes, and keep them."""
        layout, shape = self.choices.layout, self._x.shape[1:]
        is_last = len(shape) == 3 and shape[2] in CHANNELS and shape[0] not in CHANNELS
        if layout is None and (takes_images or self._x.dtype.kind == "u"):
            layout = "images"
        if layout is None and is_last:
            raise UsageError(
                f"{self.description} has rows of shape {shape}. If those are images with their "
                "channels last, give --layout images. To keep that shape, give --layout stored"
            )
        if layout == "images" and len(shape) == 2:
            self._x = self._x[:, None]
        elif layout == "images" and is_last:
            self._x = np.moveaxis(self._x, 3, 1)
            targets: Any = self._labels
            if targets and np.ndim(targets[0]) == 3 and targets[0].shape[:2] == shape[:2]:
                self._labels = [target.permute(2, 0, 1) for target in targets]


def _find(names: list[str], wanted: Sequence[str], split: str) -> list[str]:
    """The names like x, or with a split like x_test or test_x. The first wanted beats the rest."""
    stems = {name: re.subn(f"^{split}_|_{split}$", "", name.lower()) for name in names}
    found = {name: stem for name, (stem, cuts) in stems.items() if cuts == bool(split)}
    first = [name for name in found if found[name] == wanted[0]]
    return first or [name for name in found if found[name] in wanted]


def _choose(path: Path, names: list[str], split: str) -> list[str]:
    """The inputs' name and the labels'. A split's inputs never get another's labels."""
    split = split if _find(names, INPUT_NAMES, split) else ""
    x, y = _find(names, INPUT_NAMES, split), _find(names, LABEL_NAMES, split)
    if len(names) != 1 and not len(x) == len(y) == 1:
        suffix = split and f"_{split}"
        raise UsageError(
            f"{path} holds the arrays {some(names, 6)}, and it is unclear which to use: name the "
            f"inputs x{suffix} and the labels y{suffix}"
        )
    return names if len(names) == 1 else x + y
