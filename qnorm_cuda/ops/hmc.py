"""HMC on loss^temperature in a box, with unit mass and reflecting walls.

Gradients are those of the log-loss, untempered, so a new temperature costs no model call.
"""

import math

import torch
from torch import Tensor

from .operator import Operator
from .random import metropolis_accepts, normals
from .signature import Counters, CountsOut, Edge, PerRow, PerRowOut, PerTileOut, Rows, RowsOut
from .tiles import tile_sums


def kick(momentum: Tensor, impulse: Tensor, gradient: Tensor, lower: Edge, upper: Edge) -> Tensor:
    force = gradient.nan_to_num(0, 0, 0) * (upper > lower)[:, None]
    return momentum + impulse[..., None] * force


def drift(
    position: Tensor, momentum: Tensor, step_size: Tensor, lower: Edge, upper: Edge
) -> tuple[Tensor, Tensor]:
    lower, upper = lower[:, None], upper[:, None]
    width, free = upper - lower, position + step_size[..., None] * momentum
    bounces = torch.where(width > 0, ((free - lower) / width).floor(), 0)
    mirrored = bounces % 2 != 0
    shifted = free - bounces * width
    folded = torch.where(mirrored, upper - (shifted - lower), shifted)
    return folded.fmax(lower).fmin(upper), torch.where(mirrored, -momentum, momentum)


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
    kicked = kick(momentum, step_size * temperature, proposal_gradient, lower, upper)
    moved, bounced = drift(proposal, kicked, step_size, lower, upper)
    proposal.copy_(moved)
    momentum.copy_(bounced)


@Operator
def hmc_turn(
    proposal: RowsOut,
    momentum: RowsOut,
    position: RowsOut,
    gradient: RowsOut,
    log_loss: PerRowOut,
    accepted: CountsOut,
    kinetic: PerTileOut,
    energy_change: PerTileOut,
    proposal_gradient: Rows,
    proposal_log_loss: PerRow,
    lower: Edge,
    upper: Edge,
    step_size: PerRow,
    temperature: PerRow,
    next_temperature: PerRow,
    counter: Counters,
) -> None:
    """Ends one trajectory and takes the first step of the next.

    `position`, `gradient` and `log_loss` take the proposal's values where the Metropolis test
    passes. `kinetic` carries the starting kinetic energy from one turn to the next.
    """
    final = kick(momentum, step_size * temperature / 2, proposal_gradient, lower, upper)
    energy_change.copy_(tile_sums(final.square() / 2) - kinetic)
    energy_change[..., 0] += potential_change(temperature, log_loss, proposal_log_loss)
    accept = metropolis_accepts(counter, energy_change.sum(-1))
    keep_accepted(
        accept, (position, proposal), (gradient, proposal_gradient), (log_loss, proposal_log_loss)
    )
    accepted.add_(accept)

    fresh = normals(counter, position.shape[-1], position.dtype)
    kinetic.copy_(tile_sums(fresh.square() / 2))
    kicked = kick(fresh, step_size * next_temperature / 2, gradient, lower, upper)
    moved, bounced = drift(position, kicked, step_size, lower, upper)
    proposal.copy_(moved)
    momentum.copy_(bounced)
