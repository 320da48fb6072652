"""Tilts of a base distribution: the step that fits them, and frozen mixtures of them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..model.problem import Problem
from ..model.rivals import Duels
from ..model.state import Scratch, Timeline
from ..ops.box import lots
from ..ops.qnorm import nan_to_lowest
from ..ops.random import advance
from ..ops.signature import tiles_of
from ..ops.tiles import per_tile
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
    host_only = ("q", "rivals")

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
        self.problem, self.q, self.rivals, rows = problem, q, rivals, tilt.shape[:2]
        counter = problem.streams.take(rows[1])
        self.state = FitState(tilt, position, tilt.new_full(rows, q), tilt.new_zeros(rows), counter)
        self.sums = per_tile(tilt).expand(len(self.SUMS), -1, -1, -1).clone()
        self.average = torch.zeros_like(tilt) if is_averaged else None
        rates = [
            (RATE / (age + k + RATE_DELAY), 1 / max(1, k + 1 - steps // 2)) for k in range(steps)
        ]
        self._schedule, self._timeline = tilt.new_tensor(rates), Timeline(tilt.device)
        self._log_losses = self._objectives = tilt.new_zeros(steps, *rows)
        self._sums = self.sums.new_zeros(steps, len(self.SUMS), *rows)
        self._scratch, self._duels = Scratch(), None
        if rivals is not None and problem.classes is not None:
            self._duels = Duels(problem.classes, rivals, problem.task.width)
        if self._duels or not problem.task.is_fused:
            self._objectives = self._log_losses.clone()

    def step(self) -> None:
        state, timeline, scratch = self.state, self._timeline, self._scratch
        found = self.problem(state.position, scratch, gradient=True, duels=self._duels)
        rate, weight = timeline.read(self._schedule, scratch("now", self._schedule[0]))
        # A row whose loss is not finite learns nothing.
        torch.mul(found.objective, 0, out=state.rate).add_(rate).nan_to_num_(0)
        advance(state.counter)
        sums = scratch.once("sums by name", lambda: dict(zip(self.SUMS, self.sums, strict=True)))
        self.problem.region.tilt_update(**state._asdict(), **sums, gradient=found.gradient)
        if self.average is not None:
            self.average.lerp_(state.tilt, weight)
        timeline.write(self._log_losses, found.log_loss)
        if self._objectives is not self._log_losses:
            timeline.write(self._objectives, found.objective)
        timeline.write(self._sums, torch.sum(self.sums, -1, out=scratch("sums", self._sums[0])))
        timeline.tick()

    def traces(self) -> tuple[Tensor, Tensor, Tensor]:
        """(steps, B, K): each draw's objective and log-density, and the step's `gain`."""
        return self._objectives, self._sums[:, 0], self._sums[:, 3]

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


@dataclass(frozen=True)
class Mixture:
    """A frozen mixture of tilts: the proposal that the scored draws and chains start from."""

    region: Region
    tilts: Tensor  # (B, M, P)
    shares: Tensor  # (B, M) float64, summing to 1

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

    def log_density(self, position: Tensor, scratch: Scratch | None = None) -> Tensor:
        """(B, K) float64, with respect to the base distribution."""
        (examples, draws, size), shares, scratch = position.shape, self.shares, scratch or Scratch()
        parts = scratch("density by tile", shares, (*shares.shape, draws, tiles_of(size)))
        self.region.tilt_log_density(tilts=self.tilts, position=position, log_density=parts)
        terms = torch.sum(parts, -1, out=scratch("density by tilt", parts[..., 0]))
        terms += torch.log(shares, out=scratch("log shares", shares))[..., None]
        return torch.logsumexp(terms, 1, out=scratch("density", shares, (examples, draws)))
