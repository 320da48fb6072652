"""The default method, and how its results are judged."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..messages import require_whole
from .outcome import Outcome

LEAST_BUDGET = 5  # to measure; training needs 2
MOST_HEADROOM = 0.1  # past these, in units of log Z_q, an example is flagged
MOST_STDERR = 0.25


@dataclass(frozen=True)
class Adaptive:
    """Finds where the loss is large, then measures Z_q there with unbiased weights.

    Attributes:
        budget: The most passes for each example and each q. A forward alone is half a pass.
    """

    budget: int = 200

    def __post_init__(self) -> None:
        require_whole("budget", self.budget, 2)

    def advice(self) -> dict[str, str]:
        remedy = f"raise the budget, as in Adaptive(budget={5 * self.budget})"
        return {
            "rising": f"were still rising, so they may read low: {remedy}",
            "disagree": f"have draws or chains that disagree: {remedy}",
        }


def pool(replicates: Tensor, q: float) -> tuple[Tensor, Tensor]:
    """log Z_q and its standard error from (B, n) estimates of it whose q-th powers are unbiased.

    The error is a jackknife's. Unlike the usual formula, it keeps growing with the spread when one
    replicate carries all the weight.
    """
    count = replicates.shape[1]
    peak = replicates.amax(1, keepdim=True)
    log_weights = (q * (replicates - peak)).where(replicates != peak, 0)
    log_value = peak[:, 0] + (log_weights.logsumexp(1) - math.log(count)) / q
    itself = torch.eye(count, dtype=torch.bool, device=replicates.device)
    without = log_weights[:, None].masked_fill(itself, -math.inf).logsumexp(2) / q
    stderr = (without.var(1, correction=0) * (count - 1)).sqrt()
    return log_value, stderr.nan_to_num(math.inf, math.inf)


def judged(
    log_value: Tensor, stderr: Tensor, headroom: Tensor, diagnostics: dict[str, Tensor]
) -> Outcome:
    flags = {"rising": headroom > MOST_HEADROOM, "disagree": stderr > MOST_STDERR}
    return Outcome(log_value, stderr, flags, diagnostics | {"headroom": headroom})
