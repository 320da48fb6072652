"""The search that needs no gradient: its highest points, and walks from them."""

import math
from typing import Annotated

import torch
from torch import Tensor

from .operator import Operator
from .qnorm import nan_to_lowest
from .random import advance, uniforms
from .records import step_of
from .signature import CountersOut, PerRow, Spec, WideOut
from .walk import Walk, walk_step

APART = 0.2  # a point this close to a higher one in every parameter is dropped
SHORTEST_STEP, LONGEST_STEP = 0.03, 0.5
WALK_ACCEPTANCE, LEAST_REACH = 0.2, 0.01
STEP_DOWN = 3  # in nats: what it costs a chain to descend from the first to the last of the starts


def highest_first(cube: Tensor, log_loss: Tensor) -> tuple[Tensor, Tensor]:
    log_loss, order = log_loss.sort(dim=1, descending=True, stable=True)
    return cube.gather(1, order[..., None].expand_as(cube)), log_loss


@Operator
def merge_elite(
    level: Annotated[Tensor, Spec("B M", written=True)],
    elite: Annotated[Tensor, Spec("B M P", torch.float64, written=True)],
    log_loss: PerRow,
    points: Annotated[Tensor, Spec("B K P", torch.float64)],
    pool: Annotated[Tensor, Spec("B L P", torch.float64, written=True, is_workspace=True)],
    pool_levels: Annotated[Tensor, Spec("B 2 L", written=True, is_workspace=True)],
) -> None:
    """Keeps the M highest points, best first. Points join L - M at a time.

    A point that a higher one crowds gets a level of -inf.
    """
    kept = level.shape[1]
    joining = pool.shape[1] - kept
    for new, new_level in zip(points.split(joining, 1), log_loss.split(joining, 1), strict=True):
        levels = nan_to_lowest(torch.cat([level, new_level], dim=1))
        cube, levels = highest_first(torch.cat([elite, new], dim=1), levels)
        is_crowded = (torch.cdist(cube, cube, p=math.inf) < APART).tril(-1).any(-1)
        cube, levels = highest_first(cube, levels.masked_fill(is_crowded, -math.inf))
        elite.copy_(cube[:, :kept])
        level.copy_(levels[:, :kept])


@Operator
def restart_walks(
    walk: Walk,
    reach: WideOut,
    round_counter: CountersOut,
    level: Annotated[Tensor, Spec("B M")],
    elite: Annotated[Tensor, Spec("B M P", torch.float64)],
    power: Annotated[Tensor, Spec("B")],
    starts: Annotated[Tensor, Spec("S", torch.int64)],
    moves: int,
) -> None:
    """Begins a round: puts each chain on one of the best `starts` of the elite, and proposes.

    The `reach` follows the acceptance of the last round's `moves`. Each chain then moves about half
    of the parameters, each on a scale of its own: some are steps of whole pixels and some are
    smooth, and no one scale suits them all.
    """
    chains, kept, now = reach.shape[1], level.shape[1], step_of(round_counter, starts)
    start = torch.arange(chains, device=level.device) % starts[now].clamp(1, kept)
    walk.log_loss.copy_(level.gather(1, start))
    walk.proposal.copy_(walk.cube.copy_(elite.take_along_dim(start[..., None], dim=1)))
    acceptance = walk.accepted.sum(1, keepdim=True).double() / (chains * moves)
    reach.mul_((acceptance - WALK_ACCEPTANCE).exp().where(now > 0, 1)).clamp_(LEAST_REACH, 1)
    lots = uniforms(round_counter, 2 * elite.shape[-1], elite.dtype)
    chosen = lots[..., ::2]
    scale = SHORTEST_STEP * (LONGEST_STEP / SHORTEST_STEP) ** lots[..., 1::2]
    moving = (chosen < 0.5) | (chosen == chosen.amin(-1, keepdim=True))
    walk.step_size.copy_(moving * reach[..., None] * scale)
    gap = (level[:, 0] - level[:, min(chains, kept) - 1]).nan_to_num(0, 0, 0)
    walk.temperature.copy_((STEP_DOWN / gap).minimum(power)[:, None])
    walk.accepted.zero_()
    advance(round_counter)
    walk_step.twin(walk, torch.full_like(walk.log_loss, math.nan))
