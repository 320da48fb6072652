"""HMC between a tilt and the target, in coordinates where the tilt is a standard normal.

The normal's own dynamics are an exact rotation. Only the residual, log-loss minus log-density /
power, gives kicks; it takes the place that the log-loss has in ops/hmc.py.
"""

import math

import torch
from torch import Tensor

from .hmc import keep_accepted, potential_change
from .operator import Operator
from .random import metropolis_accepts, normals
from .signature import Counters, CountsOut, Edge, PerRow, PerRowOut, PerTileOut, Rows, RowsOut
from .tiles import tile_sums
from .tilt import Tilt


def kick_energy(momentum: Tensor, kick: Tensor) -> Tensor:
    return tile_sums(kick * (momentum + kick / 2))


def judge_and_turn(
    chain: tuple[Tensor, ...],
    tried: tuple[Tensor, ...],
    records: tuple[Tensor, ...],
    schedule: tuple[Tensor, ...],
    counter: Tensor,
    noise: Tensor,
) -> None:
    """The part of a turn that is the same for every base: all that happens to the latents."""
    latent, momentum, force, residual = chain
    proposal, proposal_momentum, proposal_force, proposal_residual = tried
    accepted, kinetic, energy_change = records
    step_size, temperature, next_step_size, next_temperature, persistence = schedule
    kick = (step_size * temperature / 2)[..., None] * proposal_force
    energy_change.copy_(kick_energy(proposal_momentum, kick) - kinetic)
    energy_change[..., 0] += potential_change(temperature, residual, proposal_residual)
    accept = metropolis_accepts(counter, energy_change.sum(-1))
    keep_accepted(
        accept,
        (latent, proposal),
        (momentum.neg_(), proposal_momentum + kick),
        (force, proposal_force),
        (residual, proposal_residual),
    )
    accepted.add_(accept)

    kept, angle = persistence[..., None], next_step_size[..., None]
    momentum.mul_(kept).add_((1 - kept**2).sqrt() * noise)
    kick = angle * next_temperature[..., None] / 2 * force
    kinetic.copy_(-kick_energy(momentum, kick))
    proposal.copy_(latent * angle.cos() + (momentum + kick) * angle.sin())
    proposal_momentum.copy_((momentum + kick) * angle.cos() - latent * angle.sin())


@Operator
def anneal_turn(
    position: RowsOut,
    slope: RowsOut,
    proposal: RowsOut,
    proposal_momentum: RowsOut,
    latent: RowsOut,
    momentum: RowsOut,
    force: RowsOut,
    residual: PerRowOut,
    accepted: CountsOut,
    kinetic: PerTileOut,
    energy_change: PerTileOut,
    gradient: Rows,
    proposal_residual: PerRow,
    tilt: Rows,
    lower: Edge,
    upper: Edge,
    power: PerRow,
    step_size: PerRow,
    temperature: PerRow,
    next_step_size: PerRow,
    next_temperature: PerRow,
    persistence: PerRow,
    counter: Counters,
) -> None:
    """Ends a one-step trajectory and begins the next, keeping `persistence` of the momentum.

    The chain is at `latent` and tries `proposal`, which maps to the model input `position` with
    du/dz = `slope`. `gradient` is the log-loss's there. Step sizes are angles, at most pi.
    """
    shape = Tilt(tilt, lower[:, None], upper[:, None])
    proposal_force = ((shape.scaled(gradient) - tilt / power[..., None]) * slope).nan_to_num(
        0, 0, 0
    )
    judge_and_turn(
        (latent, momentum, force, residual),
        (proposal, proposal_momentum, proposal_force, proposal_residual),
        (accepted, kinetic, energy_change),
        (step_size, temperature, next_step_size, next_temperature, persistence),
        counter,
        normals(counter, tilt.shape[-1], tilt.dtype),
    )

    z = proposal.clamp(-10, 10)
    below, above = ((side / math.sqrt(2)).erfc() / 2 for side in (-z, z))
    mapped, steepness = shape.quantile(below, above)
    position.copy_(mapped)
    slope.copy_(-shape.sign * steepness * torch.exp(-z * z / 2) / math.sqrt(2 * math.pi))
