"""From whatever a classifier returns to a (B, C) tensor of logits."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .trees import tensors_in

OutputKind = Literal["logits", "probabilities"]


class Squashed(NamedTuple):
    """The outputs of a model that ends in a softmax or sigmoid, and the logits from before it."""

    logits: Tensor
    outputs: Any


def as_returned(outputs: Any) -> Any:
    return outputs.outputs if isinstance(outputs, Squashed) else outputs


def find_scores(outputs: Any, rows: int) -> Tensor:
    """The class scores, as (rows, C) in float32 or wider."""
    scores = scores_among(outputs)
    if scores.dtype == torch.float32 and scores.dim() == 2 and scores.shape[0] == rows:
        return scores
    if rows == 1 and scores.dim() < 2:  # a final squeeze() drops a batch of one
        scores = scores.reshape(1, -1)
    if scores.dim() == 0 or len(scores) != rows or any(n != 1 for n in scores.shape[2:]):
        raise ValueError(
            f"the model must return scores of shape ({rows}, classes) for {rows} inputs, got "
            f"{tuple(scores.shape)}. For other outputs pass loss=(outputs, y) -> (B,). Pass any "
            "data that it holds for each example as extra=, and reset any state that it keeps at "
            "the start of its forward"
        )
    return scores.reshape(rows, -1).to(torch.promote_types(scores.dtype, torch.float32))


def scores_among(outputs: Any) -> Tensor:
    if isinstance(outputs, Tensor):
        return outputs
    if isinstance(outputs, np.ndarray):
        return torch.tensor(outputs)
    is_mapping = isinstance(outputs, Mapping)
    named = outputs.get("logits") if is_mapping else getattr(outputs, "logits", None)
    if isinstance(named, Tensor):
        return named
    parts = outputs.values() if is_mapping else outputs if isinstance(outputs, tuple | list) else []
    tensors = [part for part in parts if isinstance(part, Tensor)]
    # A scalar loss, a feature map or predicted classes cannot be meant as the scores.
    flat = [t for t in tensors if t.dim() and t.is_floating_point() and t.shape[2:].numel() == 1]
    candidates = flat or tensors
    if len(candidates) != 1:
        raise ValueError(
            f"the model's output is ambiguous: a {type(outputs).__name__} with tensors of shapes "
            f"{[tuple(tensor.shape) for tensor in tensors]}. Wrap the model to return its logits "
            "alone, or name them 'logits'"
        )
    return candidates[0]


def logits_of(outputs: Any, rows: int, kind: OutputKind) -> Tensor:
    """One score is the logit or probability of class 1, and becomes two classes."""
    scores = find_scores(outputs, rows)
    binary = scores.shape[1] == 1
    if kind == "logits" or isinstance(outputs, Squashed):
        return torch.cat([torch.zeros_like(scores), scores], dim=1) if binary else scores
    probabilities = torch.cat([1 - scores, scores], dim=1) if binary else scores
    return probabilities.clamp_min(torch.finfo(scores.dtype).tiny).log()


def could_be_probabilities(scores: Tensor, tolerance: float = 0.02) -> bool:
    """Whether they lie in [0, 1], and each row of several sums to 1 within the tolerance."""
    scores = scores[~scores.isnan().any(1)]
    sums_to_one = scores.shape[1] == 1 or ((scores.sum(1) - 1).abs() < tolerance).all()
    return bool(len(scores) and sums_to_one and ((scores >= 0) & (scores <= 1)).all())


def lie_in_unit_interval(outputs: Any) -> bool:
    tensors = [t for t in tensors_in(outputs) if t.is_floating_point()]
    return bool(tensors) and all(((t >= 0) & (t <= 1)).all() for t in tensors)
