"""A classifier's wrong classes: which of them threaten, aiming at one, and whether any has won."""

import math

import torch
from torch import Tensor

from ..ops.qnorm import nan_to_lowest
from .state import Scratch


def rank_rivals(logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """From (B, K, C) logits: the wrong classes, nearest first, and their (B, C - 1, K) margins."""
    logits = logits.mT
    margins = nan_to_lowest(logits - logits.take_along_dim(classes[:, None, None], dim=1))
    threat = margins.amax(2).nan_to_num().scatter(1, classes[:, None], -math.inf)
    rivals = threat.argsort(dim=1, descending=True, stable=True)[:, :-1]
    return rivals, margins.take_along_dim(rivals[..., None], dim=1)


class Duels:
    """Gives each of (B, K) rows the loss against its class in `rivals`; -1 stands for all."""

    def __init__(self, classes: Tensor, rivals: Tensor, width: int) -> None:
        self.classes = classes[:, None].expand_as(rivals).flatten()
        rivals, every = rivals.flatten(), torch.arange(width, device=rivals.device)
        self.rivals, self.has_rival = rivals, rivals >= 0
        pair = (every == self.classes[:, None]) | (every == rivals[:, None])
        self._counts = pair | ~self.has_rival[:, None]
        self._absent = torch.full((), -math.inf, device=rivals.device)

    def narrow(self, logits: Tensor, rows: slice, out: Tensor | None = None) -> Tensor:
        """These rows' logits, with -inf for the classes that take no part."""
        return torch.where(self._counts[rows], logits, self._absent, out=out)


class Hits:
    """Counts how often a classifier is right on each of K rows an example. NaN is wrong."""

    def __init__(self, classes: Tensor, draws: int) -> None:
        self._classes, self._scratch = classes[:, None].clone(), Scratch()
        self.count = classes.new_zeros(len(classes), draws)

    def add(self, logits: Tensor) -> None:
        largest = self._scratch("largest", logits, self.count.shape)
        predicted = self._scratch("predicted", self.count)
        torch.max(logits, -1, out=(largest, predicted))
        is_number = torch.eq(largest, largest, out=self._scratch("is number", self.count))
        self.count.addcmul_(predicted.eq_(self._classes), is_number)
