"""Examples that are rows of arrays: in memory, in an .npz file, or in two .npy files."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..messages import UsageError
from .examples import Example, Examples, checksum, printable, some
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

    def fingerprint(self, indices: Sequence[int]) -> str:
        return checksum(part for index in indices for part in self.read(index)[:2])


class ArrayFile(Arrays):
    """An .npz file, whose checksums NumPy checks as it loads, or an .npy file, which it maps."""

    def __init__(self, path: Path, labels: Path | None, split: str, read: LabelReader) -> None:
        self._sums: list[int] = []
        if path.suffix.lower() == ".npy":
            x, y = _mapped(path), labels and _mapped(labels)
        else:
            with _opened(path) as archive:
                names = _choose(path, archive.files, split)
                x, y = archive[names[0]], archive[names[1]] if names[1:] else None
                self._sums = [archive.zip.getinfo(f"{name}.npy").CRC for name in names]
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


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # the zip file, its compression and NumPy each have their own
        raise UsageError(
            f"{path} is damaged or missing, or holds Python objects, which could run code "
            f"({error}): save arrays of numbers or strings with numpy.save or numpy.savez"
        ) from error


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with _reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        yield archive


def _mapped(path: Path) -> np.ndarray:
    with _reading(path):
        return np.lib.format.open_memmap(path, "r")


def has_both_splits(path: Path) -> bool:
    """Whether an .npz file has inputs for testing, beside those for training."""
    with _opened(path) as archive:
        return bool(_find(archive.files, INPUT_NAMES, ("{}_test", "test_{}")))


def _find(names: list[str], wanted: Sequence[str], forms: Sequence[str]) -> list[str]:
    spelt = set(itertools.starmap(str.format, itertools.product(forms, wanted)))
    return [name for name in names if name.lower() in spelt]


def _choose(path: Path, names: list[str], split: str) -> list[str]:
    """The inputs' name and the labels'. A split's inputs never get another's labels."""
    forms = [f"{{}}_{split}", f"{split}_{{}}"]
    forms = forms if _find(names, INPUT_NAMES, forms) else ["{}"]
    # The names that the message asks for settle it, whatever else is there.
    x, y = (
        _find(names, w[:1], forms) or _find(names, w, forms) for w in (INPUT_NAMES, LABEL_NAMES)
    )
    if len(names) != 1 and not len(x) == len(y) == 1:
        raise UsageError(
            f"{path} holds the arrays {some(names, 6)}, and it is unclear which to use: name the "
            f"inputs {forms[0].format('x')} and the labels {forms[0].format('y')}"
        )
    return names if len(names) == 1 else x + y
