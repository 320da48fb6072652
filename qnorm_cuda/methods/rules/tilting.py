"""Fitting tilts: the part of the step rule that Z_q and the tails share."""

import math
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ...model.problem import Problem, Scores
from ...model.state import Scratch
from ...ops.candidates import merge_tilts, summarise_fit
from ...ops.records import record_fit
from ...ops.tiles import per_tile_shape
from ..search import Candidates, Rule
from .starts import Scouts

# A fit's rate is RATE / (RATE_DELAY + its steps so far). One that falls slowly keeps the tilt
# restless enough to leave poor local peaks.
RATE, RATE_DELAY = 10, 15
TRUST = 1.5  # of a careful fit, as `TiltFit` takes it
MOST_PAIRS = 2**18  # of candidates that are compared at once, so that memory is bounded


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
    had. Noisy steps are cut to `trust` times the rate and the tilt's length. `average` is the mean
    tilt over the later steps, which has less of their noise (Polyak and Juditsky, 1992).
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

    def traces(self) -> tuple[Tensor, Tensor]:
        """Of the later steps, at least two. Each filed the sums of the one before it."""
        torch.sum(self._by_tile, -1, out=self._sum_trace[-1])
        later = min(len(self._sum_trace) // 2, max(0, len(self._sum_trace) - 2))
        return self._loss_trace[later:], self._sum_trace[later:]


class HeadingFit(TiltFit):
    """Its tilts keep their reach along their first heading, and their powers give way instead.

    At a fixed power, a tilt on a convex score runs away, or falls back to nothing.
    """

    def __init__(self, problem: Problem, tilt: Tensor, *others: Any) -> None:
        super().__init__(problem, tilt, *others)
        squares = tilt.square().sum(2, keepdim=True)
        self._heading = (tilt / squares).nan_to_num(0, 0, 0)[..., None]

    def step(self) -> None:
        super().step()
        tilt, power = self.state.tilt, self.state.power
        growth = self._scratch("growth", tilt, (*power.shape, 1, 1))
        torch.matmul(tilt[:, :, None], self._heading, out=growth).clamp_(0.5, 2)
        tilt.div_(growth[..., 0])
        power.div_(growth[..., 0, 0])


class Tilting(Rule):
    """A candidate is a tilt. Its value and level are logs of its mode's mass."""

    kind_of_fit: ClassVar[type[TiltFit]] = TiltFit

    def __init__(self, problem: Problem, scouts: Scouts) -> None:
        self.problem, self.scouts, self._scratch = problem, scouts, Scratch()

    def merged(self, field: Candidates) -> Candidates:
        examples, count = field.value.shape
        if count == 1:
            return field
        if examples > (few := max(1, MOST_PAIRS // count**2)):
            groups = zip(*(part.split(few) for part in field), strict=True)
            done = [self.merged(Candidates(*group)) for group in groups]
            return Candidates(*map(torch.cat, zip(*done, strict=True)))
        tilts, figures = field.proposal.double(), torch.stack(field[2:6])
        heading = tilts.asinh()  # in a box, a steep coordinate moves a draw less and less
        products, merged = (tilts @ tilts.mT, heading @ heading.mT), torch.empty_like(figures)
        mixing = torch.empty_like(products[0])
        homes = field.target.new_empty(2, *field.target.shape)
        merge_tilts(self.problem.backend, *products, figures, merged, mixing, homes)
        tilts = (mixing @ tilts).to(field.proposal)
        value, level, finders, noise = merged
        pooled = field._replace(value=value, level=level, finders=finders, noise=noise)
        return pooled._replace(proposal=tilts).best()

    def pooled(self, last: Candidates, *dropped: Candidates) -> Candidates:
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
        return Sums(*self._still_step(tilt, position, gradient).sum(-1))

    def draw(self, tilt: Tensor) -> Tensor:
        self._still_step(tilt, position := torch.zeros_like(tilt), None)
        return position

    def _still_step(self, tilt: Tensor, position: Tensor, gradient: Tensor | None) -> Tensor:
        by_tile, rows = Sums.by_tile(tilt), tilt.shape[:2]
        power, rate = self._scratch.once(rows, lambda: (tilt.new_ones(rows), tilt.new_zeros(rows)))
        state = FitState(tilt, position, power, rate, self.problem.streams.take(rows[1]))
        if gradient is None:
            gradient = self._scratch.once(tilt.shape, lambda: torch.zeros_like(tilt))
        sums = Sums(*by_tile)._asdict()
        self.problem.region.tilt_update(**state._asdict(), **sums, gradient=gradient)
        return by_tile

    def fitted(
        self, field: Candidates, age: int, steps: int, trust: float = math.inf
    ) -> tuple[Candidates, TiltFit]:
        """Its value is a forecast of the mean log weight, and its level is what the draws had."""
        tilt = field.proposal.clone(memory_format=torch.contiguous_format)
        power, targets = (
            field.power.to(tilt, copy=True).contiguous(),
            self.scouts.targets(field.target),
        )
        fit = self.kind_of_fit(
            self.problem, tilt, self.draw(tilt), power, age, steps, targets, trust, True
        )
        self.problem.repeat(type(fit).step, fit, steps)
        value, level, spread, step_squares = self.summary(*fit.traces(), power)
        noise = (step_squares / (1 + steps / 2)).clamp(1e-12, 1e30)
        assert fit.average is not None
        figures = value, level, field.finders, noise, spread, power
        return Candidates(fit.average, field.target, *figures), fit

    def summary(self, loss_trace: Tensor, sum_trace: Tensor, power: Tensor) -> Tensor:
        summary = sum_trace.new_empty(4, *power.shape)
        summarise_fit(self.problem.backend, loss_trace, sum_trace, power, summary)
        return summary
