"""From an array to one label for each example, or one target for the user's own loss."""

import math
import numbers
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..messages import UsageError
from .examples import OTHER_TASKS, Label, LabelCell

SUM_TOLERANCE = 0.02  # of a row of probabilities, which may be rounded to bfloat16

# It takes the array, the number of examples, and the number that messages give to the first.
LabelReader = Callable[[Any, int, int], Sequence[Label | Tensor]]


def read_labels(y: Any, count: int, first: int) -> list[Label]:
    """From indices, names, or rows of probabilities or votes, of which the top class counts."""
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
    rows = labels.reshape(count, math.prod(labels.shape[1:])).astype(float)
    is_valid = (np.isfinite(rows) & (rows == np.floor(rows))).all(1)
    fault = "is not a class index"
    if labels.ndim > 1:
        is_votes = is_valid & (rows.max(1, initial=0) > 1)
        is_soft = abs(rows.sum(1) - 1) < SUM_TOLERANCE
        is_valid = (is_soft | is_votes) & (rows >= 0).all(1) & (labels.ndim == 2)
        fault = "is not one class, nor a row of votes or of probabilities that sum to 1"
    if not is_valid.all():
        row = int(is_valid.argmin())
        shown = np.array2string(np.asarray(labels[row]), threshold=10, precision=6)
        shown = f"of shape {labels.shape[1:]}" if labels.ndim > 2 else shown
        raise UsageError(f"in row {first + row}, the label {shown} {fault}: {OTHER_TASKS}")
    return (labels.astype(np.int64) if labels.ndim == 1 else rows.argmax(1)).tolist()


def read_targets(y: Any, count: int, first: int) -> Sequence[Label | Tensor]:
    """Numbers keep their shape, and text is a label."""
    if not isinstance(y, Tensor):
        try:
            y = np.asarray(y)
        except ValueError:
            raise UsageError(f"from row {first}, the targets differ in shape: pad them") from None
        if y.dtype.kind in "US":
            return read_labels(y, count, first)
        y = to_tensor(y, f"from row {first}, the targets")
        # NumPy's default float becomes torch's, which the model's outputs will have.
        y = y.to(torch.get_default_dtype()) if y.is_floating_point() else y
    if y.dim() == 0 or len(y) != count:
        raise UsageError(
            f"{count} inputs need {count} targets, but from row {first} these have shape "
            f"{tuple(y.shape)}"
        )
    return y.detach().to("cpu", copy=True).unbind()


def to_tensor(values: np.ndarray, what: str) -> Tensor:
    if values.dtype.kind not in "buif":
        raise UsageError(f"{what} are not one array of numbers, but of type {values.dtype}")
    return torch.from_numpy(np.array(values, values.dtype.newbyteorder("=")))


def _read_text(label: object, row: int) -> LabelCell:
    if not isinstance(label, str | bytes | numbers.Real):
        shown = reprlib.repr(label)
        raise UsageError(f"in row {row}, the label {shown} is not one class: {OTHER_TASKS}")
    try:
        return LabelCell(label.decode() if isinstance(label, bytes) else str(label), f"row {row}")
    except UnicodeDecodeError:
        raise UsageError(f"in row {row}, the label {label!r} is not UTF-8: save strings") from None
