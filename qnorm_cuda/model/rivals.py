"""A classifier's wrong classes, in the order in which they threaten."""

import math

from torch import Tensor

from ..ops.qnorm import nan_to_lowest


def rank_rivals(logits: Tensor, classes: Tensor, by_spread: bool = False) -> tuple[Tensor, Tensor]:
    """From (B, K, C) logits: the wrong classes, nearest first, and their (B, C - 1, K) margins.

    `by_spread`, a class is as near as it is few of its own standard deviations from winning.
    """
    logits = logits.mT
    margins = nan_to_lowest(logits - logits.take_along_dim(classes[:, None, None], dim=1))
    threat = margins.mean(2) / margins.std(2, correction=0) if by_spread else margins.amax(2)
    threat = nan_to_lowest(threat).nan_to_num().scatter(1, classes[:, None], -math.inf)
    rivals = threat.argsort(dim=1, descending=True, stable=True)[:, :-1]
    return rivals, margins.take_along_dim(rivals[..., None], dim=1)
