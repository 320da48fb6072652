"""Annealed importance sampling (Neal, 2001): HMC chains that go from the tilts to the target."""

import math

import torch
from torch import Tensor

from ..model.problem import Problem
from ..model.state import Scratch
from ..ops.anneal import Chain
from ..ops.random import advance
from ..ops.records import QUARTER_TURN, Ledger, anneal_prepare, anneal_settle
from ..ops.tiles import per_tile_shape
from .proposals import Mixture

PERSISTENCE = 0.8  # the share of the momentum that carries over to the next step

Path = list[tuple[float, float, float]]  # for each step: beta, its rise, and the rate of tuning


class Chains:
    """K an example. At beta, a chain's density is its tilt's times exp(beta × the log weight).

    The log weight is that of loss^q over the mixture, so that at beta = 1 the components share
    loss^q out among themselves. The kernels call it, over q, the residual. With a finite
    `boundary`, the target is a softened failure instead.
    """

    def __init__(
        self, problem: Problem, mixture: Mixture, count: int, q: float, boundary: float = math.inf
    ) -> None:
        self.problem, self.mixture, self.boundary, self.scratch = (
            problem,
            mixture,
            boundary,
            Scratch(),
        )
        self.component, counter = mixture.allotted(problem, count)
        tilt, rows = (
            mixture.tilts.take_along_dim(self.component[..., None], dim=1),
            counter.shape[:2],
        )
        vectors, figures = tilt.new_zeros(7, *tilt.shape), tilt.new_zeros(15, *rows)
        by_tile = tilt.new_zeros(2, *per_tile_shape(tilt), dtype=torch.float64)
        accepted, counted = counter.new_zeros(2, *rows)
        self.state = state = Chain._make(
            [*vectors, tilt, *figures[:9], accepted, *by_tile, counter]
        )
        self.ledger = Ledger._make([*by_tile.new_zeros(2, *rows), *figures[9:], counted])
        self.ledger.floor.fill_(-math.inf)
        state.power.fill_(q)
        state.pull.fill_(1)
        # From rest at the origin, a quarter turn proposes an exact draw from the tilt.
        state.next_step_size.fill_(QUARTER_TURN)
        problem.region.anneal_turn(state, gradient=torch.zeros_like(tilt))
        state.step_size.fill_(QUARTER_TURN)
        state.residual.fill_(math.nan)  # so that the first move is accepted
        accepted.zero_()
        advance(counter)

    def follow(self, path: Path, steps: int, persistence: float = PERSISTENCE) -> None:
        """Takes the next steps of `path`. A path of one row serves every step."""
        self._path = self.ledger.total.new_tensor([(*row, persistence) for row in path])
        self.problem.repeat(Chains.step, self, steps)

    def step(self) -> None:
        """Judges the waiting proposal, and makes the next."""
        problem, state, ledger, path = self.problem, self.state, self.ledger, self._path
        found = problem(state.position, self.scratch, gradient=True, watch=False)
        densities = self.mixture.densities(state.position, self.scratch)
        anneal_prepare(
            problem.backend, state, ledger, path, found.log_loss, *densities, self.boundary
        )
        problem.region.anneal_turn(state, gradient=found.gradient)
        anneal_settle(problem.backend, state, ledger, path)

    def finish(self, steps: int) -> Tensor:
        """(B, K) estimates, averaged over so many more steps at beta = 1, if any."""
        if not steps:
            return self.ledger.estimates + self.ledger.last_weight
        self.ledger.total.fill_(-math.inf)
        self.follow([(1, 0, 0)], steps)
        return self.ledger.estimates + self.ledger.total - math.log(steps)
