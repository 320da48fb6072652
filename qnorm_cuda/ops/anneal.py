"""HMC between a tilt and the target, in coordinates where the tilt is a standard normal.

The normal's own dynamics are an exact rotation. Only the residual, log-loss minus log-density /
power, gives kicks; it takes the place that the log-loss has in ops/hmc.py.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .hmc import keep_accepted, potential_change
from .operator import Operator
from .random import metropolis_accepts, normals
from .signature import CountersOut, CountsOut, Edge, PerRowOut, PerTileOut, Rows, RowsOut
from .tiles import tile_sums
from .tilt import Tilt


class Chain(NamedTuple):
    """It is at `latent` and tries `proposal`, which maps to the model's input `position`."""

    position: RowsOut
    slope: RowsOut  # of that map
    proposal: RowsOut
    proposal_momentum: RowsOut
    latent: RowsOut
    momentum: RowsOut
    force: RowsOut
    tilt: Rows
    residual: PerRowOut
    proposal_residual: PerRowOut
    power: PerRowOut
    pull: PerRowOut  # the slope of the log-loss in the score, whose gradient the model gives
    persistence: PerRowOut  # the share of the momentum that carries over to the next step
    step_size: PerRowOut  # an angle, at most pi
    temperature: PerRowOut
    next_step_size: PerRowOut
    next_temperature: PerRowOut
    accepted: CountsOut
    kinetic: PerTileOut
    energy_change: PerTileOut
    counter: CountersOut


def kick_energy(momentum: Tensor, kick: Tensor) -> Tensor:
    return tile_sums(kick * (momentum + kick / 2))


def judge_and_turn(chain: Chain, push: Tensor, noise: Tensor) -> None:
    """All that happens to the latents, whatever the base. `push` is the residual's gradient."""
    latent, momentum, force = chain.latent, chain.momentum, (push * chain.slope).nan_to_num(0, 0, 0)
    kick = (chain.step_size * chain.temperature / 2)[..., None] * force
    change = chain.energy_change.copy_(kick_energy(chain.proposal_momentum, kick) - chain.kinetic)
    change[..., 0] += potential_change(chain.temperature, chain.residual, chain.proposal_residual)
    accept = metropolis_accepts(chain.counter, change.sum(-1))
    keep_accepted(
        accept, (latent, chain.proposal), (momentum.neg_(), chain.proposal_momentum + kick)
    )
    keep_accepted(accept, (chain.force, force), (chain.residual, chain.proposal_residual))
    chain.accepted.add_(accept)

    kept, angle = chain.persistence[..., None], chain.next_step_size[..., None]
    momentum.mul_(kept).add_((1 - kept**2).sqrt() * noise)
    kick = angle * chain.next_temperature[..., None] / 2 * chain.force
    chain.kinetic.copy_(-kick_energy(momentum, kick))
    chain.proposal.copy_(latent * angle.cos() + (momentum + kick) * angle.sin())
    chain.proposal_momentum.copy_((momentum + kick) * angle.cos() - latent * angle.sin())


def below(z: Tensor) -> Tensor:
    """The standard normal's lower tail."""
    return (-z / math.sqrt(2)).erfc() / 2


@Operator
def anneal_turn(chain: Chain, gradient: Rows, lower: Edge, upper: Edge) -> None:
    """Ends a one-step trajectory and begins the next. `gradient` is the score's at `position`."""
    tilt = Tilt(chain.tilt, lower[:, None], upper[:, None])
    push = tilt.scaled(gradient, chain.pull[..., None]) - tilt.a / chain.power[..., None]
    judge_and_turn(chain, push, normals(chain.counter, push.shape[-1], push.dtype))
    z = chain.proposal.clamp(-10, 10)
    mapped, steepness = tilt.quantile(below(z), below(-z))
    chain.position.copy_(mapped)
    chain.slope.copy_(-tilt.sign * steepness * torch.exp(-z * z / 2) / math.sqrt(2 * math.pi))
