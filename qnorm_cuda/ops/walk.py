"""Metropolis-Hastings on loss^temperature in a unit cube, by Gaussian steps that reflect."""

from typing import Annotated

import torch
from torch import Tensor

from .hmc import keep_accepted, potential_change
from .operator import Operator
from .random import metropolis_accepts, normals
from .signature import Counters, CountsOut, PerRow, PerRowOut, Spec
from .warp import Ranges, Source, Warped, fold, spatial_warp

CubeOut = Annotated[Tensor, Spec("B K P", torch.float64, written=True)]
CubeCopiesOut = Annotated[
    Tensor, Spec("B K T 5", torch.float64, written=True, repeats_for_tiles=True)
]


@Operator
def walk_step(
    log_loss: PerRowOut,
    cube: CubeOut,
    proposal: CubeOut,
    accepted: CountsOut,
    proposal_log_loss: PerRow,
    temperature: PerRow,
    step_size: Annotated[Tensor, Spec("B K P", torch.float64)],
    counter: Counters,
) -> None:
    """Accepts or rejects `proposal`, and replaces it with the next."""
    accept = metropolis_accepts(counter, potential_change(temperature, log_loss, proposal_log_loss))
    keep_accepted(accept, (cube, proposal), (log_loss, proposal_log_loss))
    accepted.add_(accept)
    proposal.copy_(fold(cube + step_size * normals(counter, cube.shape[-1], cube.dtype), 1))


@Operator
def spatial_step(
    warped: Warped,
    log_loss: Annotated[Tensor, Spec("B K T", written=True, repeats_for_tiles=True)],
    cube: CubeCopiesOut,
    proposal: CubeCopiesOut,
    accepted: CountsOut,
    proposal_log_loss: PerRow,
    temperature: PerRow,
    step_size: Annotated[Tensor, Spec("B K 5", torch.float64)],
    counter: Counters,
    images: Source,
    ranges: Ranges,
    pad_height: int,
    pad_width: int,
) -> None:
    """`walk_step`, then `spatial_warp` of the new proposal. Each tile has a copy of its chain."""
    copies = (log_loss, cube, proposal)
    log_loss, cube, proposal = (tensor[:, :, 0] for tensor in copies)
    walk_step.twin(
        log_loss, cube, proposal, accepted, proposal_log_loss, temperature, step_size, counter
    )
    for tensor in copies:
        tensor[:, :, 1:] = tensor[:, :, :1]
    spatial_warp.twin(warped, images, proposal, ranges, pad_height, pad_width)
