"""The exact upper confidence bound on a probability, from a count (Clopper and Pearson, 1934)."""

import math

import torch
from torch import Tensor

HALVINGS = 50
WINDOW = 12  # standard deviations below a count, past which the terms of its tail add nothing


def require_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, as 0.95 does, got {confidence}")


def clopper_pearson(counts: Tensor, draws: Tensor, confidence: float) -> Tensor:
    """(B,): the probability under which a count this low has a chance of 1 - confidence."""
    count, total = (each.cpu().double()[:, None] for each in (counts, draws))
    window = int(WINDOW * (math.sqrt(max(counts.tolist(), default=0)) + 2))
    fewer = count - torch.arange(window, device="cpu")
    ways = (total + 1).lgamma() - (fewer + 1).lgamma() - (total - fewer + 1).lgamma()
    low, high = torch.zeros_like(count), torch.ones_like(count)
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        terms = ways + fewer * middle.log() + (total - fewer) * (-middle).log1p()
        is_likely = terms.where(fewer >= 0, -math.inf).exp().sum(1, keepdim=True) > 1 - confidence
        # Far below the count's own share, the window misses a tail that is nearly everything.
        is_likely |= (middle * total < count - window / 2) | (count == total)
        low, high = middle.where(is_likely, low), high.where(is_likely, middle)
    return high[:, 0].to(counts.device)
