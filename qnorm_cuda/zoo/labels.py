"""From an array to one label for each example, or one target for the user's own loss."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..messages import UsageError, brief
from .examples import OTHER_TASKS, Label, LabelCell, explained

SUM_TOLERANCE = 0.02  # of a row of probabilities, which may be rounded to bfloat16

# It takes the array, the number of examples, and the number that messages give to the first.
LabelReader = Callable[[Any, int, int], Sequence[Label | Tensor]]


def read_labels(y: Any, count: int, first: int) -> list[Label]:
    """From indices, names, or rows of probabilities, of which the top class counts."""
    y = y.detach().cpu().double() if isinstance(y, Tensor) else y
    try:
        labels = np.atleast_1d(y)
    except ValueError:  # rows of unequal lengths, the longer of which are named below
        labels = np.fromiter((row[0] if np.shape(row) == (1,) else row for row in y), object)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if len(labels) != count:
        raise UsageError(
            f"{count} inputs need {count} class labels, but from row {first} these have shape "
            f"{labels.shape}: {OTHER_TASKS}"
        )
    if labels.dtype.kind not in "buif":
        return [_read_text(label, row) for row, label in enumerate(labels.tolist(), first)]
    if labels.ndim == 2:
        is_valid = (abs(labels.sum(1, float) - 1) < SUM_TOLERANCE) & (labels >= 0).all(1)
    else:
        is_valid = np.isfinite(labels) & (labels == np.floor(labels)) & (labels.ndim == 1)
    if not is_valid.all():
        row = np.argwhere(~is_valid)[0, 0]
        shown = f"of shape {labels.shape[1:]}" if labels.ndim > 2 else brief(labels[row].tolist())
        raise UsageError(
            f"in row {first + row}, the label {shown} is not a class index, nor probabilities that "
            f"sum to 1: {OTHER_TASKS}"
        )
    return (labels.argmax(1) if labels.ndim == 2 else labels.astype(np.int64)).tolist()


def read_targets(y: Any, count: int, first: int) -> Sequence[Label | Tensor]:
    """Numbers keep their shape, and text is a label."""
    if not isinstance(y, Tensor):
        with explained(f"from row {first}, the targets differ in shape", "pad them"):
            y = np.asarray(y)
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
        raise UsageError(f"in row {row}, the label {brief(label)} is not one class: {OTHER_TASKS}")
    with explained(f"in row {row}, the label {label!r} is not UTF-8", "save strings"):
        return LabelCell(label.decode() if isinstance(label, bytes) else str(label), f"row {row}")
