"""Fitting tilts: the part of the step rule that Z_q and the tails share."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...model.problem import Problem, Scores
from ...model.state import Scratch
from ...ops.records import record_fit
from ...ops.tiles import per_tile_shape
from ..search import Candidates, Rule, merge
from .starts import Scouts

# A fit's rate is RATE / (RATE_DELAY + its steps so far). One that falls slowly keeps the tilt
# restless enough to leave poor local peaks.
RATE, RATE_DELAY = 10, 15
TRUST = 1.5  # a careful fit cuts noisy steps to this, times the rate and the tilt's length
# Two tilts have met if their squared distance is within the first, so that their draws overlap.
# So have those within as many times their noise, if 1 less their cosine is within the second.
MEETING, ANGLE = 2, 0.15


class Sums(NamedTuple):
    """Over a row's coordinates. `tilt_update` says what each is."""

    log_density: Tensor
    step_squares: Tensor
    tilt_squares: Tensor
    gain: Tensor
    divergence: Tensor

    @staticmethod
    def by_tile(tilt: Tensor) -> Tensor:
        return tilt.new_zeros(len(Sums._fields), *per_tile_shape(tilt), dtype=torch.float64)


class FitState(NamedTuple):
    """`tilt_update` says what each is."""

    tilt: Tensor
    position: Tensor
    power: Tensor
    rate: Tensor
    counter: Tensor


class TiltFit:
    """Fits K tilts an example to exp(power × objective), by stochastic natural-gradient steps.

    It works in place, and a step costs K passes. `age` is how many steps the tilts count as having
    had. `average` is the mean tilt over the second half of the steps, which has less of their noise
    than the last tilt has (Polyak and Juditsky, 1992).
    """

    def __init__(
        self,
        problem: Problem,
        tilt: Tensor,
        position: Tensor,
        power: Tensor,
        age: int,
        steps: int,
        targets: Tensor | None = None,
        trust: float = math.inf,
        is_averaged: bool = False,
    ) -> None:
        self.problem, self.targets, rows = problem, targets, tilt.shape[:2]
        rate, self._weight = tilt.new_empty(2, *rows)
        self.state = FitState(tilt, position, power, rate, problem.streams.take(rows[1]))
        self._by_tile, self._scratch = Sums.by_tile(tilt), Scratch()
        self.average = torch.zeros_like(tilt) if is_averaged else None
        self.step_squares = self._by_tile.new_zeros(rows)
        room = problem.region.first_lean * math.sqrt(tilt.shape[2])
        settled = max(6, steps // 2)  # a shorter fit is still on its way
        self._schedule = tilt.new_tensor(
            [
                (RATE / (age + k + RATE_DELAY), 1 / max(1, k + 1 - settled), trust, room)
                for k in range(steps)
            ]
        )
        self._loss_trace = tilt.new_empty(steps, 2, *rows)
        self._sum_trace = self._by_tile.new_empty(steps, len(Sums._fields), *rows)

    def step(self) -> None:
        state, problem, scratch = self.state, self.problem, self._scratch
        found = problem(state.position, scratch, gradient=True, rivals=self.targets)
        record_fit(
            problem.backend,
            rate=state.rate,
            weight=self._weight,
            step_squares=self.step_squares,
            loss_trace=self._loss_trace,
            sum_trace=self._sum_trace,
            counter=state.counter,
            log_loss=found.log_loss,
            objective=found.objective,
            by_tile=self._by_tile,
            schedule=self._schedule,
        )
        sums = scratch.once("by name", lambda: Sums(*self._by_tile)._asdict())
        problem.region.tilt_update(**state._asdict(), **sums, gradient=found.gradient)
        if self.average is not None:
            self.average.lerp_(state.tilt, self._weight[..., None])

    def trace(self) -> "Trace":
        """Of the second half of the steps. Each filed the sums of the one before it."""
        torch.sum(self._by_tile, -1, out=self._sum_trace[-1])
        later = len(self._sum_trace) // 2
        log_loss, objective = self._loss_trace[later:].unbind(1)
        return Trace(log_loss, objective, Sums(*self._sum_trace[later:].unbind(1)))


class Trace(NamedTuple):
    """Each is (steps, B, K)."""

    log_loss: Tensor
    objective: Tensor
    sums: Sums


class Tilting(Rule):
    """A candidate is a tilt. Its value and level are logs of its mode's mass."""

    def __init__(self, problem: Problem, scouts: Scouts) -> None:
        self.problem, self.scouts = problem, scouts

    def merged(self, field: Candidates) -> Candidates:
        if field.value.shape[1] == 1:
            return field
        field = field.best()
        tilts, noise = field.proposal.double(), field.noise
        squares = torch.cdist(tilts, tilts, compute_mode="use_mm_for_euclid_dist").square()
        apart = squares / (MEETING * (1 + noise[:, None].minimum(noise[..., None])))
        # In a box, a steep coordinate moves a draw less and less.
        heading = normalize(tilts.asinh(), dim=2)
        angle = (1 - heading @ heading.mT) / ANGLE
        return merge(field, apart.maximum(angle).minimum(squares / MEETING))

    def pooled(self, last: Candidates, dropped: list[Candidates]) -> Candidates:
        """All that the search found, in order of their proved mass."""
        found = last.joined(*dropped)
        spread = found.spread.fmax(last.spread[:, :1])  # a short fit can miss most of it
        return self.merged(found._replace(value=found.level, spread=spread))

    def gradient_at(self, position: Tensor, target: Tensor) -> tuple[Scores, Tensor]:
        """Also the tilt that a power of 1 would give. A wide start may lie outside the region."""
        targets = self.scouts.targets(target)
        found = self.problem(position, gradient=True, rivals=targets, remember=False, watch=False)
        return found, self.problem.region.tilt_of(found.gradient.nan_to_num(0, 0, 0))

    def probe(self, tilt: Tensor, position: Tensor, gradient: Tensor | None = None) -> Sums:
        """A fitting step that learns nothing. It measures each tilt, and redraws `position`."""
        by_tile, one = Sums.by_tile(tilt), tilt.new_ones(tilt.shape[:2])
        state = FitState(tilt, position, one, 0 * one, self.problem.streams.take(tilt.shape[1]))
        gradient = torch.zeros_like(tilt) if gradient is None else gradient
        self.problem.region.tilt_update(
            **state._asdict(), **Sums(*by_tile)._asdict(), gradient=gradient
        )
        return Sums(*by_tile.sum(-1))

    def fitted(
        self, field: Candidates, age: int, steps: int, is_careful: bool = False
    ) -> tuple[Candidates, Trace]:
        tilt = field.proposal.clone(memory_format=torch.contiguous_format)
        self.probe(tilt, position := torch.zeros_like(tilt))
        power, targets = field.power.to(tilt).contiguous(), self.scouts.targets(field.target)
        trust = TRUST if is_careful else math.inf
        fit = TiltFit(self.problem, tilt, position, power, age, steps, targets, trust, True)
        self.problem.repeat(TiltFit.step, fit, steps)
        trace = fit.trace()
        assert fit.average is not None
        noise = trace.sums.step_squares.mean(0) / (1 + steps / 2)
        return field._replace(
            proposal=fit.average, noise=noise.nan_to_num().clamp(1e-6, 1e30)
        ), trace


def finite_mean(values: Tensor) -> Tensor:
    """Over the first dimension; -inf where nothing is finite."""
    finite = values.nan_to_num(math.nan, math.nan, math.nan)
    return finite.nanmean(0).nan_to_num(-math.inf)


def spread_of(log_weights: Tensor) -> Tensor:
    """From successive differences, which keep a trend from passing for noise."""
    return (finite_mean(log_weights.diff(dim=0).square()) / 2).clamp_min(0).sqrt()
