"""Fitting tilts: the part of the step rule that Z_q and the tails share."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from ...model.problem import Problem, Scores
from ...model.state import Scratch
from ...ops.candidates import merge_tilts, summarise_fit, tilt_headings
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


def new_fit(problem: Problem, *state: Tensor) -> tuple[Fit, Tensor]:
    """From a `Fit`'s first four fields. Also returns its five sums as one tensor."""
    sums = state[0].new_empty(5, *per_tile_shape(state[0]), dtype=torch.float64)
    return Fit._make([*state, problem.streams.take(sums.shape[2]), *sums]), sums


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
        power: Tensor,
        age: int,
        steps: int,
        trust: float = math.inf,
    ) -> None:
        self.problem, self.scratch = problem, Scratch()
        position, average = start.new_zeros(2, *start.shape)
        fit, sums = new_fit(problem, start.clone(), position, power, torch.zeros_like(power))
        problem.region.tilt_update(fit, gradient=average)  # at a rate of 0, it only draws
        self.state = fit._replace(counter=problem.streams.take(power.shape[1]))
        room = problem.region.first_lean * math.sqrt(start.shape[2])
        settled = max(6, steps // 2)  # a shorter fit is still on its way
        rates = enumerate(RATE / (age + k + RATE_DELAY) for k in range(steps + 1))
        schedule = start.new_tensor(
            [(rate, 1 / max(1, k - settled), trust, room) for k, rate in rates]
        )
        running = sums.new_empty(power.shape), sums.new_empty(steps + 1, 7, *power.shape)
        self.record = FitRecord(average, start, *running, schedule, new_sums(start, sums.shape[1:]))

    def run(self, targets: Tensor | None = None, keeps_reach: bool = False) -> "TiltFit":
        self.targets, self.keeps_reach = targets, keeps_reach
        self.problem.repeat(TiltFit.step, self, len(self.record.schedule) - 1)
        return self

    def step(self) -> None:
        found = self.problem(self.state.position, self.scratch, gradient=True, rivals=self.targets)
        given = self.state, self.record, found.log_loss, found.objective
        self.problem.region.fit_step(*given, gradient=found.gradient, keeps_reach=self.keeps_reach)

    def finish(self) -> Tensor:
        """Files the last step. Returns the trace of the later steps, at least two."""
        unused, steps = torch.empty_like(self.state.power), len(self.record.trace) - 1
        record_fit(self.problem.backend, self.state, self.record, unused, unused, self.keeps_reach)
        return self.record.trace[min(steps // 2, max(0, steps - 2)) : -1]


class Tilting(Rule):
    """A candidate is a tilt. Its value and level are logs of its mode's mass."""

    keeps_reach: ClassVar[bool] = False  # as `record_fit` takes it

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
        backend, figures = self.problem.backend, field.figures()
        both, merged = figures.new_empty(2, *field.proposal.shape), torch.empty_like(figures)
        tilt_headings(backend, field.proposal.contiguous(), both)
        (products, headings), mixing = both @ both.mT, both.new_empty(examples, count, count)
        homes = torch.empty_like(figures[:2], dtype=torch.int64)
        merge_tilts(backend, products, headings, figures, merged, mixing, homes)
        return Candidates((mixing @ both[0]).to(field.proposal), *merged)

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
    ) -> Fit:
        """A fitting step that learns nothing. It redraws `position`, and sums over whole rows."""
        rows, once = tilt.shape[:2], self._scratch.once
        pace = once(rows, lambda: (tilt.new_ones(rows), tilt.new_zeros(rows)))
        position = torch.zeros_like(tilt) if position is None else position
        gradient = once(tilt.shape, torch.zeros_like, tilt) if gradient is None else gradient
        fit, sums = new_fit(self.problem, tilt, position, *pace)
        self.problem.region.tilt_update(fit, gradient=gradient)
        return Fit._make([*fit[:5], *(sums[..., 0] if sums.shape[3] == 1 else sums.sum(3))])

    def fitted(
        self, field: Candidates, age: int, steps: int, trust: float = math.inf
    ) -> tuple[Candidates, Tensor]:
        """Its value is a forecast of the mean log weight, and its level is what the draws had.

        Also returns the fit's trace.
        """
        start, power = field.proposal.contiguous(), field.power.to(field.proposal, copy=True)
        fit = TiltFit(self.problem, start, power.contiguous(), age, steps, trust)
        trace = fit.run(self.scouts.targets(field.target), self.keeps_reach).finish()
        value, level, spread, noise = self.summary(trace, fit.state.power, steps)
        figures = value, level, field.finders, noise, spread, fit.state.power
        return Candidates(fit.record.average, field.target, *figures), trace

    def summary(self, trace: Tensor, power: Tensor, steps: int) -> Tensor:
        summary = trace.new_empty(4, *power.shape)
        summarise_fit(self.problem.backend, power, trace, summary, steps)
        return summary
