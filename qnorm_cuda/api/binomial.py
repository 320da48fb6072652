"""The exact upper confidence bound on a probability, from a count (Clopper and Pearson, 1934)."""

import torch
from torch import Tensor


def require_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, as 0.95 does, got {confidence}")


def clopper_pearson(counts: Tensor, draws: Tensor, confidence: float) -> Tensor:
    """(B,): the probability under which a count this low has a chance of 1 - confidence."""
    from scipy.special import betaincinv

    count, others = (each.cpu().double().numpy() for each in (counts, draws - counts))
    bound = torch.from_numpy(betaincinv(count + 1, others, confidence))
    return bound.to(counts.device).where(counts < draws, 1)
