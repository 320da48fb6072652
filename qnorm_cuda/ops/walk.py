"""Metropolis-Hastings on loss^temperature in a unit cube, by Gaussian steps that reflect."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from .hmc import keep_accepted, potential_change
from .operator import Operator
from .random import advance, metropolis_accepts, normals
from .signature import CountersOut, CountsOut, PerRow, PerRowOut, Spec
from .warp import fold

CubeOut = Annotated[Tensor, Spec("B K P", torch.float64, written=True)]


class Walk(NamedTuple):
    """Chains at `cube`, whose `proposal`s wait for their losses."""

    log_loss: PerRowOut
    cube: CubeOut
    proposal: CubeOut
    step_size: CubeOut
    accepted: CountsOut
    temperature: PerRowOut
    counter: CountersOut


@Operator
def walk_step(walk: Walk, proposal_log_loss: PerRow) -> None:
    """Accepts or rejects each proposal, and replaces it with the next."""
    advance(walk.counter)
    change = potential_change(walk.temperature, walk.log_loss, proposal_log_loss)
    accept, cube = metropolis_accepts(walk.counter, change), walk.cube
    keep_accepted(accept, (cube, walk.proposal), (walk.log_loss, proposal_log_loss))
    walk.accepted.add_(accept)
    noise = normals(walk.counter, cube.shape[-1], cube.dtype)
    walk.proposal.copy_(fold(cube + walk.step_size * noise, 1))
