"""The steps of chains that anneal from a mixture of tilts to a target."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.problem import Problem, Scores
from ..model.state import Scratch
from ..ops.random import advance
from ..ops.records import QUARTER_TURN, anneal_prepare, anneal_settle
from ..ops.tiles import per_tile_shape
from .tilts import Mixture

PERSISTENCE = 0.8  # the share of the momentum that carries over to the next step
SCHEDULE_POWER = 1.5  # beta is the share of the steps done, to this power


class AnnealState(NamedTuple):
    """`anneal_turn` says what each is. The first eight are (B, K, P), and the next eight (B, K)."""

    position: Tensor
    slope: Tensor
    proposal: Tensor
    proposal_momentum: Tensor
    latent: Tensor
    momentum: Tensor
    force: Tensor
    tilt: Tensor
    residual: Tensor
    proposal_residual: Tensor
    power: Tensor
    persistence: Tensor
    step_size: Tensor
    temperature: Tensor
    next_step_size: Tensor
    next_temperature: Tensor
    accepted: Tensor
    kinetic: Tensor
    energy_change: Tensor
    counter: Tensor


class TiltedHmc:
    """K chains an example. At beta, a chain's density is its tilt's times exp(beta · q · residual).

    The residual is log-loss - log(mixture's density) / q, so that at beta = 1 the components share
    loss^q out among themselves. It is held above `floor`, or a chain that started where the loss is
    zero would weigh nothing for good.

    Attributes:
        roughness: (B, K). The larger it is, the shorter the steps.
        estimates: (B, K) what the steps so far have added to each chain's estimate.
        last_weight: (B, K) what takes that from the chains' own target to the true one.
    """

    def __init__(
        self,
        problem: Problem,
        mixture: Mixture,
        q: float,
        count: int,
        roughness: Tensor,
        floor: Tensor | None = None,
    ) -> None:
        self.problem, self.mixture, self.scratch = problem, mixture, Scratch()
        turns = torch.arange(count, device=problem.device)
        self.component = component = mixture.allot(problem.streams.take(1), turns, count)
        tilt = mixture.tilts.take_along_dim(component[..., None], dim=1)
        *by_row, self.last_weight, self._proposal_weight = tilt.new_zeros(10, *component.shape)
        accepted, self._counted = component.new_zeros(2, *component.shape)
        self.state = state = AnnealState._make(
            [
                *(*tilt.new_zeros(7, *tilt.shape), tilt, *by_row, accepted),
                *tilt.new_zeros(2, *per_tile_shape(tilt), dtype=torch.float64),
                problem.streams.take(count),
            ]
        )
        self.estimates = torch.zeros_like(component, dtype=torch.float64)
        self.roughness = torch.empty_like(state.power).copy_(roughness)
        self._floor = torch.empty_like(state.power)
        self._floor[:] = -math.inf if floor is None else floor
        state.power.fill_(q)
        # From rest at the origin, a quarter turn proposes an exact draw from the tilt.
        state.next_step_size.fill_(QUARTER_TURN)
        problem.region.anneal_turn(**state._asdict(), gradient=torch.zeros_like(tilt))
        state.step_size.fill_(QUARTER_TURN)
        state.residual.fill_(math.nan)  # so that the first move is accepted
        accepted.zero_()
        advance(state.counter)

    def tune(self, steps: int) -> Tensor:
        """Raises beta over the first half of the steps, and returns the corrected roughness."""
        # The first move is always accepted, so it says nothing.
        rates = [1.5 / math.sqrt(step + 2) if step else 0 for step in range(steps)]
        path = [(min(1, 2 * (step + 1) / steps), 0, rate) for step, rate in enumerate(rates)]
        self.follow(path, steps)
        return self.roughness

    def anneal(self, steps: int) -> None:
        """Takes new chains from beta = 0 to 1, and adds up their estimates on the way."""
        betas = [(step / steps) ** SCHEDULE_POWER for step in range(steps + 1)]
        self.follow([(end, end - start, 0) for start, end in itertools.pairwise(betas)], steps)

    def follow(self, path: Sequence[tuple[float, float, float]], steps: int) -> None:
        """A row of `path` is beta, its rise, and the rate of tuning. One row serves every step."""
        self._path = self.estimates.new_tensor([(*row, PERSISTENCE) for row in path])
        self.problem.repeat(type(self).step, self, steps)

    def step(self) -> None:
        """Judges the waiting proposal, and makes the next."""
        state, problem = self.state, self.problem
        found = problem(state.position, self.scratch, gradient=True, watch=False)
        log_loss, gradient, proposal_weight = self.target(found)
        by_tile, log_shares = self.mixture.densities(state.position, self.scratch)
        shared = {
            "next_step_size": state.next_step_size,
            "next_temperature": state.next_temperature,
            "roughness": self.roughness,
            "counter": state.counter,
            "path": self._path,
        }
        anneal_prepare(
            problem.backend,
            proposal_residual=state.proposal_residual,
            proposal_weight=self._proposal_weight,
            log_loss=log_loss,
            floor=self._floor,
            power=state.power,
            by_tile=by_tile,
            log_shares=log_shares,
            **shared,
        )
        problem.region.anneal_turn(**state._asdict(), gradient=gradient)
        anneal_settle(
            problem.backend,
            last_weight=self.last_weight,
            estimates=self.estimates,
            step_size=state.step_size,
            temperature=state.temperature,
            persistence=state.persistence,
            counted=self._counted,
            accepted=state.accepted,
            proposal_weight=proposal_weight,
            residual=state.residual,
            energy_change=state.energy_change,
            **shared,
        )

    def target(self, found: Scores) -> tuple[Tensor, Tensor, Tensor]:
        """What takes the place of the log-loss, its gradient, and the proposal's `last_weight`."""
        return found.log_loss, found.gradient, self._proposal_weight
