"""HMC on loss^temperature in a box, with unit mass and reflecting walls.

Gradients are those of the log-loss, untempered, so a new temperature costs no model call.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .operator import Operator
from .random import metropolis_accepts, normals
from .signature import Counters, CountsOut, Edge, PerRow, PerRowOut, PerTileOut, Rows, RowsOut
from .tiles import tile_sums


class Trajectory(NamedTuple):
    """A chain at `position`, with its `gradient` and `log_loss`, on its way through `proposal`."""

    proposal: RowsOut
    momentum: RowsOut
    position: RowsOut
    gradient: RowsOut
    log_loss: PerRowOut
    accepted: CountsOut
    kinetic: PerTileOut  # energy, at the start of the trajectory
    energy_change: PerTileOut
    step_size: PerRow
    temperature: PerRow
    next_temperature: PerRow
    counter: Counters


def kick(momentum: Tensor, impulse: Tensor, gradient: Tensor, lower: Edge, upper: Edge) -> Tensor:
    force = gradient.nan_to_num(0, 0, 0) * (upper > lower)[:, None]
    return momentum + impulse[..., None] * force


def drift(position: Tensor, momentum: Tensor, step_size: Tensor, lower: Edge, upper: Edge) -> None:
    lower, upper = lower[:, None], upper[:, None]
    width, free = upper - lower, position + step_size[..., None] * momentum
    bounces = torch.where(width > 0, ((free - lower) / width).floor(), 0)
    mirrored = bounces % 2 != 0
    shifted = free - bounces * width
    position.copy_(
        torch.where(mirrored, upper - (shifted - lower), shifted).fmax(lower).fmin(upper)
    )
    momentum.copy_(torch.where(mirrored, -momentum, momentum))


def potential_change(temperature: Tensor, log_loss: Tensor, proposed: Tensor) -> Tensor:
    alive, stays_alive = log_loss > -math.inf, proposed > -math.inf
    change = temperature.double() * (log_loss.double() - proposed.double())
    change = change.masked_fill(~alive | (temperature == 0) | (log_loss == proposed), 0)
    change = change.masked_fill(alive & ~stays_alive, math.inf)
    return change.masked_fill(~alive & stays_alive, -math.inf)


def keep_accepted(accept: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """Copies the accepted rows of each pair's second tensor into its first."""
    for state, proposed in pairs:
        rows = accept if state.dim() == accept.dim() else accept[..., None]
        state.copy_(torch.where(rows, proposed, state))


@Operator
def hmc_leapfrog(
    proposal: RowsOut,
    momentum: RowsOut,
    proposal_gradient: Rows,
    lower: Edge,
    upper: Edge,
    step_size: PerRow,
    temperature: PerRow,
) -> None:
    """A whole kick, then a drift with reflection. `proposal` becomes the next model input."""
    momentum.copy_(kick(momentum, step_size * temperature, proposal_gradient, lower, upper))
    drift(proposal, momentum, step_size, lower, upper)


@Operator
def hmc_turn(
    chain: Trajectory, proposal_gradient: Rows, proposal_log_loss: PerRow, lower: Edge, upper: Edge
) -> None:
    """Ends one trajectory with a Metropolis test, and takes the first step of the next."""
    half_step, position = chain.step_size / 2, chain.position
    final = kick(chain.momentum, half_step * chain.temperature, proposal_gradient, lower, upper)
    change = chain.energy_change.copy_(tile_sums(final.square() / 2) - chain.kinetic)
    change[..., 0] += potential_change(chain.temperature, chain.log_loss, proposal_log_loss)
    accept = metropolis_accepts(chain.counter, change.sum(-1))
    keep_accepted(accept, (position, chain.proposal), (chain.gradient, proposal_gradient))
    keep_accepted(accept, (chain.log_loss, proposal_log_loss))
    chain.accepted.add_(accept)

    fresh = normals(chain.counter, position.shape[-1], position.dtype)
    chain.kinetic.copy_(tile_sums(fresh.square() / 2))
    chain.momentum.copy_(
        kick(fresh, half_step * chain.next_temperature, chain.gradient, lower, upper)
    )
    drift(chain.proposal.copy_(position), chain.momentum, chain.step_size, lower, upper)
