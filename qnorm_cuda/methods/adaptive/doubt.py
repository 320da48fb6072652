"""Signs that an estimate from tilts is low. They only set flags, and end a tolerance's rounds."""

from torch import Tensor

from ..tilts import margin_of
from .fit import Findings, finite_mean
from .plan import Plan

# What the height climbed, a close runner-up and losses above the estimate each add to the headroom.
CLIMB_WEIGHT, CLOSENESS_WEIGHT, OVERHANG_WEIGHT, CLOSE = 0.1, 2.9, 0.16, 0.2


def headroom(findings: Findings, plan: Plan, q: float, log_value: Tensor, worst: Tensor) -> Tensor:
    """A guess at how much a longer search would add to log Z_q. It only ever sets a flag.

    On a rough target a short fit leaves part of its climb undone, may drop a close runner-up too
    soon, and misses more the further the losses it met lie above the estimate. The weights were
    fitted on the standard MNIST network at a budget of 30.
    """
    margin, slope = margin_of(log_value)
    start, _ = margin_of(finite_mean(findings.plain_log_loss.T))
    climb = (slope * (margin - start)).nan_to_num(0, 0, 0).clamp_min(0)
    closeness = (findings.runner_up - log_value + CLOSE).nan_to_num(0, 0, 0).clamp_min(0)
    overhang = (worst - log_value).nan_to_num(0, 0, 0)
    signs = CLIMB_WEIGHT * climb + CLOSENESS_WEIGHT * closeness + OVERHANG_WEIGHT * overhang
    roughness = (q * findings.spread / 2).clamp_max(1)
    return findings.rise + roughness * signs / (plan.finalists * plan.final_steps)
