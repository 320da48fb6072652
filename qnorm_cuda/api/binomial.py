"""Exact upper confidence bounds on a probability, from a count (Clopper and Pearson, 1934)."""

import torch
from torch import Tensor


def require_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, as 0.95 does, got {confidence}")


def clopper_pearson(counts: Tensor, draws: Tensor, confidence: float | Tensor) -> Tensor:
    """(B,): the probability under which a count this low has a chance of 1 - confidence."""
    from scipy.special import betaincinv

    given = counts + 1, draws - counts, confidence
    arrays = (torch.as_tensor(each, dtype=torch.float64, device="cpu").numpy() for each in given)
    return torch.from_numpy(betaincinv(*arrays)).to(counts.device).where(counts < draws, 1)


def anytime_bounds(counts: Tensor, draws: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """A lower and an upper bound, each of which holds however the counts decided when to stop.

    A count of k gets the share 1 / ((k + 1)(k + 2)) of the risk, and those shares sum to 1. A bound
    errs at that count only past one fixed number of draws, and the chance of that is its share.
    """
    level = 1 - (1 - confidence) / ((counts.double() + 1) * (counts + 2))
    return 1 - clopper_pearson(draws - counts, draws, level), clopper_pearson(counts, draws, level)
