"""From users' labels to class indices (B,) or class probabilities (B, C)."""

import torch
from torch import Tensor

OTHER_TASKS = "For several tags or real-valued targets, pass loss=(outputs, y) -> (B,)"


def first_true(mask: Tensor) -> int | None:
    """The first example with any True entry."""
    found = mask.nonzero()
    return int(found[0, 0]) if len(found) else None


def read_labels(y: Tensor, classes: int) -> Tensor:
    if y.dim() == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.dim() == 2 and y.shape[1] == classes:
        return _read_soft_labels(y)
    if y.dim() != 1:
        raise ValueError(
            f"y must hold class indices ({len(y)},) or probabilities ({len(y)}, {classes}), "
            f"got shape {tuple(y.shape)}. {OTHER_TASKS}"
        )
    if y.is_floating_point() and (at := first_true(y != y.round())) is not None:
        if classes == 2:
            return _read_soft_labels(torch.stack([1 - y, y], dim=1))
        raise ValueError(f"y[{at}] is {y[at].item()}, which is not a class index. {OTHER_TASKS}")
    labels = y.long()
    least, most = map(int, labels.aminmax())
    if least < 0 or most >= classes:
        at = first_true((labels < 0) | (labels >= classes))
        raise ValueError(
            f"y[{at}] is {y[at].item()}, but the model's classes are 0 to {classes - 1}: "
            f"correct the label or leave the example out. {OTHER_TASKS}"
        )
    return labels


def _read_soft_labels(y: Tensor) -> Tensor:
    y = y.to(torch.promote_types(y.dtype, torch.float32))
    valid = (y >= 0).all(1) & ((y.sum(1) - 1).abs() < 0.02)
    if (at := first_true(~valid)) is not None:
        raise ValueError(
            f"y[{at}] is not a soft label: its class probabilities must be non-negative and sum "
            f"to 1, but the least is {y[at].min():.3g} and the sum {y[at].sum():.3g}. {OTHER_TASKS}"
        )
    return y


def top_class(labels: Tensor) -> Tensor:
    return labels if labels.dim() == 1 else labels.argmax(1)
