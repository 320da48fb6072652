"""The search: short Metropolis-Hastings walks, restarted from ever fewer of the leaders."""

import math

import torch
from torch import Tensor

from ...ops.random import Streams
from ...perturbations.cube import CubeRegion
from ...samplers.walk import RandomWalk
from .leaders import Leaders

MOVES = 2  # between two restarts
SHORTEST_STEP, LONGEST_STEP = 0.03, 0.5
TARGET_ACCEPTANCE = 0.2


def climb(
    region: CubeRegion, leaders: Leaders, streams: Streams, q: float, chains: int, rounds: int
) -> Tensor:
    """Improves the leaders. Returns their log-losses as they stood halfway through."""
    start = leaders.cube[:, :chains], leaders.log_loss[:, :chains]
    walk = RandomWalk(region, *start, torch.zeros_like(start[0]), streams.take(chains))
    reach = torch.ones_like(start[0][:, :1, :1])
    order = torch.arange(chains, device=reach.device)
    halfway = leaders.log_loss
    for done in range(rounds):
        if done == rounds // 2:
            halfway = leaders.log_loss
        chosen = order % max(2, round(chains * math.sqrt(1 - done / rounds)))
        # Warm enough to step down as far as the leaders lie apart.
        gap = leaders.log_loss[:, :1] - leaders.log_loss[:, chains - 1 : chains]
        walk.temperature.copy_((3 / gap.nan_to_num(0, 0)).clamp_max(q))
        walk.step_size.copy_(reach * varied_steps(region, streams, chains))
        walk.restart(leaders.cube[:, chosen], leaders.log_loss[:, chosen])
        for _ in range(MOVES):
            region.target.repeat(RandomWalk.step, walk, 1)
            leaders.add(walk.tried, walk.tried_log_loss)
        acceptance = walk.accepted.sum(1)[:, None, None] / (chains * MOVES)
        reach = (reach * (acceptance - TARGET_ACCEPTANCE).exp()).clamp(0.01, 1)
    return halfway


def varied_steps(region: CubeRegion, streams: Streams, chains: int) -> Tensor:
    """Each chain moves about half of the parameters, each on a scale of its own.

    Some parameters are steps of whole pixels and some are smooth, and no one scale suits them all.
    """
    lots, scales = (region.uniform(streams.take(chains)) for _ in range(2))
    moves = (lots < 0.5) | (lots == lots.amin(-1, keepdim=True))
    return moves * SHORTEST_STEP * (LONGEST_STEP / SHORTEST_STEP) ** scales
