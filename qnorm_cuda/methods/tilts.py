"""Tilts of a base distribution: the step that fits them, and frozen mixtures of them."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..model.problem import Problem
from ..model.state import Scratch
from ..ops.box import lots
from ..ops.qnorm import nan_to_lowest
from ..ops.records import mixture_at, record_fit, weigh_draws
from ..ops.signature import tiles_of
from ..ops.tiles import per_tile_shape
from ..perturbations.region import Region

# A fit's rate is RATE / (RATE_DELAY + its steps so far). One that falls slowly keeps the tilt
# restless enough to leave poor local peaks.
RATE, RATE_DELAY = 10, 15
LINEAR_BELOW = -40  # here softplus(margin) is exp(margin), to the last bit


class FitState(NamedTuple):
    """`tilt_update` says what each is. It also writes the five sums in `TiltFit.SUMS`."""

    tilt: Tensor
    position: Tensor
    power: Tensor
    rate: Tensor
    counter: Tensor


class TiltFit:
    """Fits K tilts an example to loss^q in place, by stochastic natural-gradient steps.

    A step costs K passes. It fits the loss itself, or for each row the loss against the class in
    `rivals`. `age` is how many steps the tilts count as having had. `average` is the mean tilt over
    the second half of the steps, which has less of their noise than the last tilt has.
    """

    SUMS = ("log_density", "step_squares", "tilt_squares", "gain", "divergence")
    host_only = ("q",)

    def __init__(
        self,
        problem: Problem,
        tilt: Tensor,
        position: Tensor,
        q: float,
        age: int,
        steps: int,
        rivals: Tensor | None = None,
        is_averaged: bool = False,
    ) -> None:
        self.problem, self.q, rows = problem, q, tilt.shape[:2]
        self.rivals = None if rivals is None else rivals.contiguous()
        rate, self._weight = tilt.new_empty(2, *rows)
        counter = problem.streams.take(rows[1])
        self.state = FitState(tilt, position, tilt.new_full(rows, q), rate, counter)
        self._by_tile = tilt.new_zeros(len(self.SUMS), *per_tile_shape(tilt), dtype=torch.float64)
        self.average = torch.zeros_like(tilt) if is_averaged else None
        self._schedule = tilt.new_tensor(
            [(RATE / (age + k + RATE_DELAY), 1 / max(1, k + 1 - steps // 2)) for k in range(steps)]
        )
        self._loss_trace = tilt.new_empty(steps, 2, *rows)
        self._sum_trace = self._by_tile.new_empty(steps, len(self.SUMS), *rows)
        self._scratch = Scratch()

    def step(self) -> None:
        state, problem, scratch = self.state, self.problem, self._scratch
        found = problem(state.position, scratch, gradient=True, rivals=self.rivals)
        record_fit(
            problem.backend,
            rate=state.rate,
            weight=self._weight,
            loss_trace=self._loss_trace,
            sum_trace=self._sum_trace,
            counter=state.counter,
            log_loss=found.log_loss,
            objective=found.objective,
            by_tile=self._by_tile,
            schedule=self._schedule,
        )
        sums = scratch.once("by name", lambda: dict(zip(self.SUMS, self._by_tile, strict=True)))
        problem.region.tilt_update(**state._asdict(), **sums, gradient=found.gradient)
        if self.average is not None:
            self.average.lerp_(state.tilt, self._weight[..., None])

    def traces(self) -> tuple[Tensor, Tensor, Tensor]:
        """(steps, B, K): each draw's objective and log-density, and the step's `gain`."""
        return self._objectives, self._sums[:, 0], self._sums[:, 3]

    @property
    def _log_losses(self) -> Tensor:
        return self._loss_trace[:, 0]

    @property
    def _objectives(self) -> Tensor:
        return self._loss_trace[:, 1]

    @functools.cached_property
    def _sums(self) -> Tensor:
        """Once the steps are over. Each filed the sums of the one before, so the last's are due."""
        torch.sum(self._by_tile, -1, out=self._sum_trace[-1])
        return self._sum_trace

    def residuals(self) -> Tensor:
        """(steps, B, K) log-loss - log-density / q at each draw. Its mean is below log Z_q."""
        return nan_to_lowest(self._log_losses - self._sums[:, 0] / self.q)

    def forecasts(self) -> Tensor:
        """(steps, B, K) log Z_q from the tilt after each step, if the model were linear."""
        *_, gain, divergence = (self._sums / self.q).unbind(1)
        if self.rivals is None or self.problem.task.is_fused:
            return extrapolate(self._objectives.double(), gain) - divergence
        # The margin against a class says nothing sure about another kind of loss.
        return extrapolate(self._log_losses.double(), gain * (self.rivals < 0)) - divergence


def margin_of(log_loss: Tensor) -> tuple[Tensor, Tensor]:
    """The margin whose softplus is this loss, and the log-loss's slope in it."""
    loss = log_loss.exp().clamp_min(1e-20)
    error_rate = -(-loss).expm1()
    margin = torch.where(log_loss < LINEAR_BELOW, log_loss, loss + error_rate.log())
    return margin, error_rate / loss


def extrapolate(log_loss: Tensor, gain: Tensor) -> Tensor:
    """The log-loss after a first-order gain, given that it is the margin that is nearly linear."""
    margin, slope = margin_of(log_loss)
    margin = margin + gain / slope
    moved = torch.where(margin < LINEAR_BELOW, margin, softplus(margin).log())
    return torch.where(log_loss == math.inf, log_loss, nan_to_lowest(moved))


class Mixture:
    """A frozen mixture of tilts: the proposal that the scored draws and chains start from.

    It has (B, M, P) tilts, and (B, M) float64 shares that sum to 1.
    """

    def __init__(self, region: Region, tilts: Tensor, shares: Tensor) -> None:
        self.region, self.tilts, self.shares, self._log_shares = region, tilts, shares, shares.log()

    def allot(self, counter: Tensor, turn: Tensor, turns: int) -> Tensor:
        """The components of some of `turns` draws, which together match the shares closely.

        Turns that belong together share their counter: this is systematic sampling.
        """
        quantiles = (turn + lots(self.region.backend, counter)) / turns
        return torch.searchsorted(self.shares.cumsum(1)[:, :-1].contiguous(), quantiles)

    def draw(self, component: Tensor, counter: Tensor, point: Tensor, points: int) -> Tensor:
        """Rows that share a counter are the points of one random lattice of `points`."""
        position = self.region.new_points(component.shape[1])
        lattice = {"counter": counter, "point": point, "points": points}
        self.region.tilt_draw(position=position, tilts=self.tilts, component=component, **lattice)
        return position

    def densities(self, position: Tensor, scratch: Scratch) -> tuple[Tensor, Tensor]:
        """Each tilt's log-density over the base distribution's, by tile, and the shares' logs."""
        (_, draws, size), shares = position.shape, self._log_shares
        by_tile = scratch("density by tile", shares, (*shares.shape, draws, tiles_of(size)))
        self.region.tilt_log_density(tilts=self.tilts, position=position, log_density=by_tile)
        return by_tile, shares

    def log_density(self, position: Tensor) -> Tensor:
        """(B, K) float64."""
        return mixture_at(*self.densities(position, Scratch()))

    def score(
        self, problem: Problem, component: Tensor, counter: Tensor, point: Tensor, points: int
    ) -> tuple[Tensor, Tensor]:
        """The (B, n) log-losses and log-densities of what `draw` would give, a stack at a time."""
        found, done = [], 0
        for stack, times in problem.model.batching.stacks(component.shape[1], len(problem)):
            # With the stacks in front, each is a view that a kernel can take.
            components, counters, places = (
                t.narrow(1, done, stack * times)
                .unflatten(1, (times, -1))
                .transpose(0, 1)
                .contiguous()
                for t in (component, counter, point)
            )
            log_loss = problem.x.new_empty(components.shape)
            log_density, scratch = torch.empty_like(log_loss, dtype=torch.float64), Scratch()
            for chosen, stream, place, kept, density in zip(
                components, counters, places, log_loss, log_density, strict=True
            ):
                position = self.draw(chosen, stream, place, points)
                losses = problem(position, scratch).log_loss
                densities = self.densities(position, scratch)
                weigh_draws(problem.backend, kept, density, losses, *densities)
            found.append([t.transpose(0, 1).flatten(1) for t in (log_loss, log_density)])
            done += stack * times
        log_loss, log_density = (torch.cat(parts, dim=1) for parts in zip(*found, strict=True))
        return log_loss, log_density
