"""Annealed importance sampling (Neal, 2001): HMC chains that go from the tilts to the target."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.problem import Problem, Scores
from ..model.state import Scratch
from ..ops.random import advance
from ..ops.records import QUARTER_TURN, anneal_prepare, anneal_settle, soften_failure
from ..ops.tiles import per_tile_shape
from .proposals import Mixture

PERSISTENCE = 0.8  # the share of the momentum that carries over to the next step
SOFTNESS = 4  # nats, of the boundary. A sharp one needs short steps; a soft one wastes draws

Path = list[tuple[float, float, float]]  # for each step: beta, its rise, and the rate of tuning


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


class Chains:
    """K an example. At beta, a chain's density is its tilt's times exp(beta × the log weight).

    The log weight is that of loss^q over the mixture, so that at beta = 1 the components share
    loss^q out among themselves. The kernels call it, over q, the residual. It is held above
    `floor`, or a chain that started where the loss is zero would weigh nothing for good.

    Attributes:
        spread: (B, K) of the log weight. The larger it is, the shorter the steps.
        slack: (B, K) nats of each move's energy error that are charged to the chain's weight, and
            so do not count against the move.
        estimates: (B, K) what the steps so far have added to each chain's estimate.
        last_weight: (B, K) what takes that from the chains' own target to the true one.
    """

    def __init__(self, problem: Problem, mixture: Mixture, count: int, q: float) -> None:
        self.problem, self.mixture, self.scratch = problem, mixture, Scratch()
        component, counter = mixture.allotted(problem, count)
        self.component, tilt = component, mixture.tilts.take_along_dim(component[..., None], dim=1)
        *by_row, self.last_weight, self._proposal_weight = tilt.new_zeros(10, *component.shape)
        self.spread, self.slack, self.floor = tilt.new_zeros(3, *component.shape)
        accepted, self._counted = component.new_zeros(2, *component.shape)
        by_coordinate = *tilt.new_zeros(7, *tilt.shape), tilt
        by_tile = tilt.new_zeros(2, *per_tile_shape(tilt), dtype=torch.float64)
        self.state = state = AnnealState._make(
            [*by_coordinate, *by_row, accepted, *by_tile, counter]
        )
        self.estimates = torch.zeros_like(component, dtype=torch.float64)
        self.floor.fill_(-math.inf)
        state.power.fill_(q)
        # From rest at the origin, a quarter turn proposes an exact draw from the tilt.
        state.next_step_size.fill_(QUARTER_TURN)
        problem.region.anneal_turn(**state._asdict(), gradient=torch.zeros_like(tilt))
        state.step_size.fill_(QUARTER_TURN)
        state.residual.fill_(math.nan)  # so that the first move is accepted
        accepted.zero_()
        advance(state.counter)

    def follow(self, path: Path, steps: int, persistence: float = PERSISTENCE) -> None:
        """Takes the next steps of `path`. A path of one row serves every step."""
        self._path = self.estimates.new_tensor([(*row, persistence) for row in path])
        self.problem.repeat(type(self).step, self, steps)

    def step(self) -> None:
        """Judges the waiting proposal, and makes the next."""
        state, problem = self.state, self.problem
        found = problem(state.position, self.scratch, gradient=True, watch=False)
        log_loss, gradient, proposal_weight = self.target(found)
        by_tile, log_weights = self.mixture.densities(state.position, self.scratch)
        shared = {
            "next_step_size": state.next_step_size,
            "next_temperature": state.next_temperature,
            "spread": self.spread,
            "counter": state.counter,
            "path": self._path,
        }
        anneal_prepare(
            problem.backend,
            proposal_residual=state.proposal_residual,
            proposal_weight=self._proposal_weight,
            log_loss=log_loss,
            floor=self.floor,
            power=state.power,
            by_tile=by_tile,
            log_weights=log_weights,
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
            kinetic=state.kinetic,
            slack=self.slack,
            power=state.power,
            **shared,
        )

    def target(self, found: Scores) -> tuple[Tensor, Tensor, Tensor]:
        """What takes the place of the log-loss, its gradient, and the proposal's `last_weight`."""
        return found.log_loss, found.gradient, self._proposal_weight

    def finish(self, steps: int) -> Tensor:
        """(B, K) estimates, after so many more steps at beta = 1."""
        return self.estimates + self.last_weight


class FailureChains(Chains):
    """Their target rises twice as fast as their tilt up to the boundary, and then flattens.

    So they gather at the boundary even where the tilt's power was wrong.
    """

    def __init__(
        self, problem: Problem, mixture: Mixture, count: int, powers: Tensor, boundary: float
    ) -> None:
        super().__init__(problem, mixture, count, 1)
        self.power = powers.gather(1, self.component).to(problem.x)
        self.boundary = torch.full_like(self.power, boundary)
        self.potential, self.pull, self.to_failure = self.power.new_zeros(3, *self.power.shape)
        self.total: Tensor | None = None

    def target(self, found: Scores) -> tuple[Tensor, Tensor, Tensor]:
        results = self.potential, self.pull, self.to_failure
        soften_failure(
            self.problem.backend, *results, found.log_loss, self.boundary, self.power, SOFTNESS
        )
        return self.potential, found.gradient.mul_(self.pull[..., None]), self.to_failure

    def step(self) -> None:
        super().step()
        if self.total is not None:
            torch.logaddexp(self.total, self.last_weight, out=self.total)

    def finish(self, steps: int) -> Tensor:
        """At the soft target every state of a chain has the chain's weight, so they all count."""
        self.total = torch.full_like(self.estimates, -math.inf)
        self.follow([(1, 0, 0)], steps)
        return self.estimates + self.total - math.log(steps)
