"""Fitting tilts: the part of the step rule that Z_q and the tails share."""

import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ...model.problem import Problem, Scores
from ...model.state import Scratch
from ...ops.candidates import merge_tilts, summarise_fit
from ...ops.records import FitRecord, record_fit
from ...ops.tiles import new_sums, per_tile_shape
from ...ops.tilt import Fit
from ..search import Candidates, Rule
from .starts import Scouts

# A fit's rate is RATE / (RATE_DELAY + its steps so far). One that falls slowly keeps the tilt
# restless enough to leave poor local peaks.
RATE, RATE_DELAY = 10, 15
TRUST = 1.5  # of a careful fit, as `TiltFit` takes it
MOST_PAIRS = 2**18  # of candidates that are compared at once, so that memory is bounded


class Sums(NamedTuple):
    """Over a row's coordinates. `Fit` says what each is."""

    log_density: Tensor
    step_squares: Tensor
    tilt_squares: Tensor
    gain: Tensor
    divergence: Tensor


def new_fit(problem: Problem, tilt: Tensor, position: Tensor, power: Tensor) -> tuple[Fit, Tensor]:
    """At a rate of 0, a step only measures and draws. Also returns the fit's sums as one tensor."""
    sums = tilt.new_empty(len(Sums._fields), *per_tile_shape(tilt), dtype=torch.float64)
    counter = problem.streams.take(tilt.shape[1])
    return Fit._make([tilt, position, power, torch.zeros_like(power), counter, *sums]), sums


class TiltFit:
    """Fits K tilts an example to exp(power × objective), by stochastic natural-gradient steps.

    A step costs K passes. `age` is how many steps the tilts count as having had. Noisy steps are
    cut to `trust` times the rate and the tilt's length. The record's `average` is the mean tilt
    over the later steps, which has less of their noise (Polyak and Juditsky, 1992).
    """

    def __init__(
        self,
        problem: Problem,
        start: Tensor,
        position: Tensor,
        power: Tensor,
        age: int,
        steps: int,
        trust: float = math.inf,
    ) -> None:
        self.problem, self.scratch, tilt = problem, Scratch(), start.clone()
        self.state, sums = new_fit(problem, tilt, position, power)
        room = problem.region.first_lean * math.sqrt(tilt.shape[2])
        settled = max(6, steps // 2)  # a shorter fit is still on its way
        schedule = [
            (RATE / (age + k + RATE_DELAY), 1 / max(1, k - settled), trust, room)
            for k in range(steps + 1)
        ]
        trace, workspace = (
            sums.new_empty(steps + 1, 7, *power.shape),
            new_sums(tilt, sums.shape[1:]),
        )
        running = torch.zeros_like(tilt), start, sums.new_empty(power.shape)
        self.record = FitRecord(*running, trace, tilt.new_tensor(schedule), workspace)

    def run(self, targets: Tensor | None = None, keeps_reach: bool = False) -> "TiltFit":
        self.targets, self.keeps_reach = targets, keeps_reach
        self.problem.repeat(TiltFit.step, self, len(self.record.schedule) - 1)
        return self

    def step(self) -> None:
        found = self.problem(self.state.position, self.scratch, gradient=True, rivals=self.targets)
        self._file(found.log_loss, found.objective)
        self.problem.region.tilt_update(self.state, gradient=found.gradient)

    def finish(self) -> Tensor:
        """Files the last step. Returns the trace of the later steps, at least two."""
        self._file(*self.record.schedule.new_empty(2, *self.state.power.shape))
        steps = len(self.record.trace) - 1
        return self.record.trace[min(steps // 2, max(0, steps - 2)) : -1]

    def _file(self, *losses: Tensor) -> None:
        record_fit(self.problem.backend, self.state, self.record, *losses, int(self.keeps_reach))


class Tilting(Rule):
    """A candidate is a tilt. Its value and level are logs of its mode's mass."""

    keeps_reach: ClassVar[bool] = False  # as `record_fit` takes it

    def __init__(self, problem: Problem, scouts: Scouts) -> None:
        self.problem, self.scouts = problem, scouts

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

    def probe(
        self, tilt: Tensor, position: Tensor | None = None, gradient: Tensor | None = None
    ) -> Sums:
        """A fitting step that learns nothing. It measures each tilt, and redraws `position`."""
        position = torch.zeros_like(tilt) if position is None else position
        return Sums(*self._still_step(tilt, position, gradient).sum(-1))

    def draw(self, tilt: Tensor) -> Tensor:
        self._still_step(tilt, position := torch.zeros_like(tilt), None)
        return position

    def _still_step(self, tilt: Tensor, position: Tensor, gradient: Tensor | None) -> Tensor:
        fit, sums = new_fit(self.problem, tilt, position, tilt.new_ones(tilt.shape[:2]))
        self.problem.region.tilt_update(
            fit, gradient=torch.zeros_like(tilt) if gradient is None else gradient
        )
        return sums

    def fitted(
        self, field: Candidates, age: int, steps: int, trust: float = math.inf
    ) -> tuple[Candidates, Tensor]:
        """Its value is a forecast of the mean log weight, and its level is what the draws had.

        Also returns the fit's trace.
        """
        start, power = field.proposal.contiguous(), field.power.to(field.proposal, copy=True)
        fit = TiltFit(self.problem, start, self.draw(start), power.contiguous(), age, steps, trust)
        trace = fit.run(self.scouts.targets(field.target), self.keeps_reach).finish()
        value, level, spread, noise = self.summary(trace, fit.state.power, steps)
        figures = value, level, field.finders, noise, spread, fit.state.power
        return Candidates(fit.record.average, field.target, *figures), trace

    def summary(self, trace: Tensor, power: Tensor, steps: int) -> Tensor:
        summary = trace.new_empty(4, *power.shape)
        summarise_fit(self.problem.backend, power, trace, summary, steps)
        return summary
