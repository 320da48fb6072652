"""Signs that an estimate from tilts is low. They only set flags, and end a tolerance's rounds.

Each is a generous guess at what is missing from log Z_q. docs/method.md gives their reasons.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.signature import tiles_of
from ...perturbations.region import Region
from ..tilts import margin_of
from .plan import Plan

NOISE_WEIGHT, GAIN_WEIGHT, MADE_GOOD = 0.25, 3.25, 1 / 3
UPSET_WEIGHT, LEAD_WEIGHT = 6, 0.3
RESTART_WEIGHT, RESTART_LEAD_WEIGHT, SPREADS = 4, 5, 1.5
PAIRS_WEIGHT, FOUND_WEIGHT, VALLEY = 3, 0.7, 1 / 3


class Contest(NamedTuple):
    """How the race's leader and runner-up compare, as (B,) figures in units of log Z_q.

    Attributes:
        distance: Bhattacharyya's, over q. It is what the mean of their tilts loses against them.
        angle: 1 less the cosine between their tilts, and at most 1.
        rivals: How many classes there were to aim at.
    """

    score: Tensor
    lead: Tensor
    distance: Tensor
    angle: Tensor
    share_aim: Tensor
    rivals: int

    @classmethod
    def of(
        cls,
        region: Region,
        pair: tuple[Tensor, Tensor, Tensor],
        scores: Tensor,
        q: float,
        rivals: int,
    ) -> "Contest":
        """From the tilts, draws and aims of the best two, and their (B, 2) scores."""
        tilts, position, aims = pair
        three = torch.cat([tilts, tilts.mean(1, keepdim=True)], dim=1)
        # A log-density is linear in the tilt but for its normaliser, so any point will do.
        by_tile = scores.new_empty(len(three), 3, 1, tiles_of(three.shape[2]))
        point = position[:, :1].contiguous()
        region.tilt_log_density(tilts=three, position=point, log_density=by_tile)
        densities = by_tile.sum((2, 3))
        distance = (densities[:, 2] - densities[:, :2].mean(1)) / q
        angle = (1 - torch.cosine_similarity(tilts[:, 0], tilts[:, 1])).clamp_max(1)
        lead = scores[:, 0] - scores[:, 1]
        return cls(scores[:, 0], lead, distance, angle, aims[:, 0] == aims[:, 1], rivals)


class Evidence(NamedTuple):
    """`noise` is what the noise of its gradients still costs the leading tilt."""

    noise: Tensor
    contest: Contest | None


def headroom(
    evidence: Evidence, level: Tensor, spread: Tensor, plan: Plan, q: float, log_value: Tensor
) -> Tensor:
    """The largest of the signs."""
    room = poor_fit(evidence.noise, log_value - level, 2 * plan.scoring, q)
    if contest := evidence.contest:
        rivalry = rivals_add_up(contest, plan, q, log_value)
        if plan.finalists == 1:
            rivalry = rivalry.fmax(dropped_too_soon(contest, evidence.noise))
        rivalry = starts_end_apart(contest, spread).where(contest.share_aim, rivalry)
        room = room.fmax(rivalry)
    return room.nan_to_num(0, 0, 0).clamp_min(0)


def poor_fit(noise: Tensor, gain: Tensor, draws: float, q: float) -> Tensor:
    """The more the scoring added to the tilt's level, the more it left, unless that is few nats."""
    missed = torch.add(NOISE_WEIGHT * noise, gain, alpha=GAIN_WEIGHT / math.sqrt(draws))
    return missed - MADE_GOOD * math.log(draws) / q


def dropped_too_soon(contest: Contest, noise: Tensor) -> Tensor:
    """The runner-up was on another peak, and lost by less than a noisy fit can tell."""
    return torch.sub(UPSET_WEIGHT * noise * contest.angle, contest.lead, alpha=LEAD_WEIGHT)


def starts_end_apart(contest: Contest, spread: Tensor) -> Tensor:
    """Two climbs with one aim ended on different peaks, so a third might have found a higher."""
    apart = contest.distance.addcmul(contest.lead, contest.angle, value=RESTART_LEAD_WEIGHT)
    return RESTART_WEIGHT * apart.sub(spread, alpha=SPREADS)


def rivals_add_up(contest: Contest, plan: Plan, q: float, log_value: Tensor) -> Tensor:
    """Raising two rivals at once adds log 2 to the margin, and there may be many such pairs.

    Unless their tilts are far apart, no valley lies between them, and the fit needs no help.
    """
    if plan.blends:
        return torch.zeros_like(log_value)
    _, slope = margin_of(log_value)
    found = (log_value - contest.score).clamp_min(0)  # what other rivals already add
    gain = slope * math.log(2) - contest.distance - contest.lead / 2 - FOUND_WEIGHT * found
    gain += PAIRS_WEIGHT * math.log(contest.rivals) / q
    return gain.where(contest.distance > VALLEY * slope, 0)
