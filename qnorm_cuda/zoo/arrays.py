"""Examples that are rows of arrays: in memory, or streamed from an .npz file."""

import math
import numbers
import reprlib
import weakref
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..messages import UsageError
from .examples import OTHER_TASKS, Example, Examples, Label, LabelCell, checksum, printable, some

INPUT_NAMES = ("x", "images", "image", "inputs", "data", "arr_0")
LABEL_NAMES = ("y", "labels", "label", "targets", "target", "arr_1")
CHANNELS = (1, 3, 4)
DAMAGE = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)
SUM_TOLERANCE = 0.02  # of a row of probabilities, which may be rounded to bfloat16

LabelReader = Callable[[Any, int, int], Sequence[Label | Tensor]]


def read_labels(y: Any, count: int, first: int = 0) -> list[Label]:
    """`count` labels, from indices, names, or rows of probabilities or votes.

    Of a row, the top class counts. Messages number the rows from `first`.
    """
    if isinstance(y, Tensor):
        y = y.detach().cpu().double()
    try:
        labels = np.atleast_1d(np.asarray(y))
    except ValueError:  # rows of unequal lengths, the longer of which are named below
        labels = np.fromiter((row[0] if np.shape(row) == (1,) else row for row in y), object)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if len(labels) != count:
        raise UsageError(
            f"{count} inputs need {count} class labels, but from row {first} these have shape "
            f"{labels.shape}: {OTHER_TASKS}"
        )
    if labels.dtype.kind not in "buif":
        return [_read_text(label, row) for row, label in enumerate(labels.tolist(), first)]
    if labels.ndim == 1:
        is_whole = np.isfinite(labels) & (labels == np.floor(labels.astype(float)))
        _require(is_whole, labels, first, "is not a class index")
        return labels.astype(np.int64).tolist()
    rows = labels.reshape(count, math.prod(labels.shape[1:]))
    is_soft = abs(rows.sum(1, dtype=float) - 1) < SUM_TOLERANCE
    is_votes = (rows.astype(float) % 1 == 0).all(1) & (rows.max(1, initial=0) > 1)
    fault = "is not one class, nor a row of votes or of probabilities that sum to 1"
    _require((is_soft | is_votes) & (rows >= 0).all(1) & (labels.ndim == 2), labels, first, fault)
    return rows.argmax(1).tolist()


def read_targets(y: Any, count: int, first: int = 0) -> Sequence[Label | Tensor]:
    """`count` targets for the user's own loss. Numbers keep their shape, and text is a label."""
    if not isinstance(y, Tensor):
        try:
            y = np.asarray(y)
        except ValueError:
            raise UsageError(f"from row {first}, the targets differ in shape: pad them") from None
        if y.dtype.kind in "US":
            return read_labels(y, count, first)
        if y.dtype.kind not in "buif":
            raise UsageError(f"from row {first}, the targets are not one array of numbers")
        y = _as_target(y)
    if y.dim() == 0 or len(y) != count:
        raise UsageError(
            f"{count} inputs need {count} targets, but from row {first} these have shape "
            f"{tuple(y.shape)}"
        )
    return y.detach().to("cpu", copy=True).unbind()


def _as_target(values: np.ndarray) -> Tensor:
    """NumPy's default float becomes torch's, which the model's outputs will have."""
    target = torch.from_numpy(np.array(values, values.dtype.newbyteorder("=")))
    return target.to(torch.get_default_dtype()) if target.is_floating_point() else target


def _require(is_valid: np.ndarray, labels: np.ndarray, first: int, fault: str) -> None:
    if not is_valid.all():
        row = int(is_valid.argmin())
        shown = np.array2string(np.asarray(labels[row]), threshold=10, precision=6)
        shown = f"of shape {labels.shape[1:]}" if labels.ndim > 2 else shown
        raise UsageError(f"in row {first + row}, the label {shown} {fault}: {OTHER_TASKS}")


def _read_text(label: object, row: int) -> LabelCell:
    if not isinstance(label, str | bytes | numbers.Real):
        shown = reprlib.repr(label)
        raise UsageError(f"in row {row}, the label {shown} is not one class: {OTHER_TASKS}")
    try:
        return LabelCell(label.decode() if isinstance(label, bytes) else str(label), f"row {row}")
    except UnicodeDecodeError:
        raise UsageError(
            f"in row {row}, the label {label!r} is not UTF-8 text: save the labels as strings"
        ) from None


class Arrays(Examples):
    """The rows of an array of inputs, with their labels if `y` is not None."""

    def __init__(self, x: Any, y: Any, description: str, read: LabelReader = read_labels) -> None:
        self.description, self.count, self._x = description, len(x), x
        self._labels = None if y is None else read(y, len(x), 0)
        self.labels = {label for label in self._labels or () if not isinstance(label, Tensor)}

    def read(self, index: int) -> Example:
        return Example(self._input(index), None if self._labels is None else self._labels[index])

    def fingerprint(self, indices: Sequence[int]) -> str:
        return checksum(part for index in indices for part in self.read(index))

    def _input(self, index: int) -> Tensor:
        row = self._x[index]
        return row if isinstance(row, Tensor) else torch.from_numpy(np.array(row))


class Npz(Arrays):
    """The arrays of an .npz file. Its images may be (N, H, W), (N, H, W, C) or (N, C, H, W)."""

    def __init__(self, path: Path, split: str, read: LabelReader = read_labels) -> None:
        try:
            with zipfile.ZipFile(path) as archive:  # its file stays open for as long as x's is
                members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
                inputs, labels = _choose(path, list(members), split)
                x = StoredRows(archive, members[inputs])
                y = StoredRows(archive, members[labels]).whole() if labels else None
        except UsageError:
            raise
        except DAMAGE as error:
            raise UsageError(
                f"{path} is damaged, or is not an .npz file ({error}): save it with "
                "numpy.savez(path, x=images, y=labels)"
            ) from error
        try:
            super().__init__(x, y, printable(str(path)), read)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
        self._sums = [archive.getinfo(members[name]).CRC for name in (inputs, labels) if name]

    def fingerprint(self, indices: Sequence[int]) -> str:
        return checksum(self._sums)

    def _input(self, index: int) -> Tensor:
        row = super()._input(index)
        if row.dim() == 2:
            return row[None]
        is_last = row.dim() == 3 and row.shape[2] in CHANNELS and row.shape[0] not in CHANNELS
        return row.permute(2, 0, 1) if is_last else row


def has_both_splits(path: Path) -> bool:
    """Whether a sound .npz file names training arrays, and others for testing."""
    with zipfile.ZipFile(path) as archive:
        names = {name.removesuffix(".npy").lower() for name in archive.namelist()}
    tests = {form for name in INPUT_NAMES for form in (f"{name}_test", f"test_{name}")}
    return bool(names & tests)


def _choose(path: Path, names: list[str], split: str) -> tuple[str, str | None]:
    def find(wanted: Sequence[str]) -> str | None:
        forms = (form for name in wanted for form in (f"{name}_{split}", f"{split}_{name}", name))
        return next((form for form in forms if form in names), None)

    inputs, labels = find(INPUT_NAMES), find(LABEL_NAMES)
    if len(names) == 1:
        return names[0], None
    if inputs is None or labels is None:
        raise UsageError(
            f"{path} holds the arrays {some(names, 6)}, and it is unclear which to use: "
            "name the inputs x and the labels y"
        )
    return inputs, labels


class StoredRows:
    """One array of an .npz file, read a row at a time. `numpy.load` would read all of it."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        self._file, self._source = archive.open(member), f"{member} in {archive.filename}"
        weakref.finalize(self, self._file.close)
        formats = np.lib.format
        is_first = formats.read_magic(self._file) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        self._shape, by_column, self._dtype = read_header(self._file)
        if self._dtype.hasobject or not self._shape:
            raise UsageError(
                f"{self._source} holds Python objects or a lone value. Objects are not loaded, "
                "since that could run code: save an array of numbers or strings"
            )
        self._start = self._file.tell()
        self._loaded = self.whole() if by_column else None  # its rows are not stored together

    def __len__(self) -> int:
        return self._shape[0]

    def whole(self) -> np.ndarray:
        self._file.seek(0)
        return np.lib.format.read_array(self._file, allow_pickle=False)

    def __getitem__(self, index: int) -> np.ndarray:
        if self._dtype.kind not in "buif":
            raise UsageError(f"{self._source} should hold the inputs, but is of type {self._dtype}")
        native = self._dtype.newbyteorder("=")
        if self._loaded is not None:
            return self._loaded[index].astype(native)
        size = math.prod(self._shape[1:]) * self._dtype.itemsize
        try:
            self._file.seek(self._start + index * size)
            row = np.frombuffer(self._file.read(size), self._dtype).reshape(self._shape[1:])
        except DAMAGE as error:
            raise UsageError(f"{self._source} is damaged ({error}): save it again") from error
        return row.astype(native)
