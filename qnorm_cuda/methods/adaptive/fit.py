"""The search: a tournament of tilts, since the loss has about one mode for each rival class."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...model.problem import Problem
from ...model.rivals import rank_rivals
from ...ops.qnorm import nan_to_lowest
from ...perturbations.region import Region
from ..tilts import RATE, RATE_DELAY, Mixture, TiltFit
from .doubt import Contest, Evidence
from .plan import FEW_DIMENSIONS, Plan

PLAIN_HANDICAP = 3  # in nats: where the plain draws did just as well as a tilt, they get 5%
TRAINING_AGE = 15  # on a robust network, a short fit gains from the gentler steps of an older one


class Candidates(NamedTuple):
    """K tilts an example, each with a draw and the class that it aims at, or -1 for the loss."""

    tilt: Tensor
    position: Tensor
    rival: Tensor

    def joined(self, others: "Candidates") -> "Candidates":
        return Candidates(*(torch.cat(pair, dim=1) for pair in zip(self, others, strict=True)))

    def best(self, scores: Tensor, count: int) -> tuple["Candidates", Tensor]:
        """The best first, and their scores. Ties, as on a flat loss, go to the earlier one."""
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        chosen = order[:, :count]
        tilt, position = (rows.take_along_dim(chosen[..., None], dim=1) for rows in self[:2])
        return Candidates(tilt, position, self.rival.gather(1, chosen)), scores[:, :count]


@dataclass(frozen=True)
class Findings:
    """The frozen proposal, and (B,) figures from the search in units of log Z_q."""

    mixture: "Mixture"
    level: Tensor  # the leading tilt's mean residual: what it accounts for alone
    spread: Tensor  # that residual's standard deviation
    evidence: Evidence | None
    leader: Candidates


class Search:
    """One batch's search. Each q reuses the pilot draws, and the first heat of the q before it.

    Attributes:
        aims: (B, R) classes to aim at, the most promising first, or -1 for the loss itself.
        merit: (B, R, K) how good each pilot draw is as a start for each aim.
        extent: How many aims and how many coordinates there are.
    """

    def __init__(self, problem: Problem, draws: int) -> None:
        # The counters stand in for the draws, which can be made again.
        self.problem, self.counter = problem, problem.streams.take(draws)
        stacks = self.counter.split(problem.stacks(draws), 1)
        found = [problem(problem.region.draw(stack.contiguous())) for stack in stacks]
        self.log_loss = nan_to_lowest(torch.cat([each.log_loss for each in found], dim=1))
        self.aims, self.merit = self.counter.new_full((len(problem), 1), -1), self.log_loss[:, None]
        if problem.classes is not None and problem.task.width > 2:
            logits = torch.cat([each.logits for each in found], dim=1)
            rivals, margins = rank_rivals(logits, problem.classes)
            keep = not problem.task.is_fused  # another loss may have modes of its own
            self.aims = torch.cat([self.aims[:, :keep], rivals], dim=1)
            self.merit = torch.cat([self.merit[:, :keep], margins], dim=1)
        self.extent = self.aims.shape[1], problem.region.new_points(0).shape[2]
        self._first_heat: Candidates | None = None

    def run(
        self, q: float, plan: Plan, champion: Candidates | None = None, is_judged: bool = False
    ) -> Findings:
        """A `champion` from an earlier search takes the last place in the semifinal."""
        if plan.heats:
            field, scores = self._heats(q, plan)
        else:
            start = self.log_loss.argmax(1, keepdim=True)
            field = self._starting_at(start, torch.full_like(start, -1), q)
            scores = torch.zeros_like(field.rival, dtype=torch.float64)
        if champion and (plan.semifinal_steps or plan.semifinalists == 1):
            if self.extent[0] >= plan.field > 1:  # with rivals enough, it meets other ones
                scores = scores.masked_fill(field.rival == champion.rival, -math.inf)
            field = field.best(scores, plan.semifinalists - 1)[0].joined(champion)
        if plan.semifinal_steps:
            race = self._race(field, q, plan.ages[1], plan.semifinal_steps)
            scores = later_mean(race.forecasts())
        contest = None
        if is_judged and scores.shape[1] > 1 and self.extent[1] > FEW_DIMENSIONS:
            contest = Contest.of(self.problem.region, *field.best(scores, 2), q, self.extent[0])
        semifinalists, (field, _) = field, field.best(scores, plan.finalists)

        age, steps = plan.ages[2], plan.final_steps
        fit = TiltFit(self.problem, field.tilt, field.position, q, age, steps, is_averaged=True)
        self.problem.repeat(TiltFit.step, fit, steps)
        settled = fit.residuals()[steps // 3 :]
        levels = finite_mean(settled)
        first = levels.argmax(1, keepdim=True)
        trace = settled.take_along_dim(first[None], 2)[..., 0]
        # Successive differences keep a trend from passing for noise.
        spread = (finite_mean(trace.diff(dim=0).square()) / 2).clamp_min(0).sqrt()
        evidence = Evidence(noise_of(fit, first, trace, age), contest) if is_judged else None
        assert fit.average is not None
        tilts, parts = fit.average, levels
        if plan.blends:
            blends, heights = self._blends(semifinalists.tilt, q)
            # One draw's luck must not take the shares from a fitted tilt.
            tilts = torch.cat([tilts, blends], dim=1)
            parts = torch.cat([parts, heights - 2 * spread[:, None]], dim=1)
        return Findings(
            mix(self.problem.region, tilts, q, parts, spread, self.log_loss.double()),
            levels.amax(1),
            spread,
            evidence,
            field._replace(tilt=fit.average).best(levels, 1)[0],
        )

    def _heats(self, q: float, plan: Plan) -> tuple[Candidates, Tensor]:
        field, steps = self._first_heat, (plan.heat_steps + 1) // 2
        if field is None or field.rival.shape[1] != plan.field:
            field = self._first_heat = self._entrants(0, plan.field, q)
            steps = plan.heat_steps
        field, scores = field.best(self._heat(field, q, plan, steps), plan.semifinalists)
        for heat in range(1, plan.heats):
            fresh = self._entrants(heat * plan.field, plan.field, q)
            scores = torch.cat([scores, self._heat(fresh, q, plan, plan.heat_steps)], dim=1)
            field, scores = field.joined(fresh).best(scores, plan.semifinalists)
        return field, scores

    def _heat(self, field: Candidates, q: float, plan: Plan, steps: int) -> Tensor:
        race = self._race(field, q, plan.ages[0], steps)
        # On a steep target the strongest rivals overshoot most, which their forecasts hold against
        # them. The margin that they reach ranks them better.
        by_margin = plan.is_steep and steps > 1 and self.problem.task.is_fused
        return later_mean(race.traces()[0].double() if by_margin else race.forecasts())

    def _race(self, field: Candidates, q: float, age: int, steps: int) -> TiltFit:
        """Fits the field in place."""
        rivals = field.rival if self.aims.shape[1] > 1 else None
        fit = TiltFit(self.problem, field.tilt, field.position, q, age, steps, rivals)
        self.problem.repeat(TiltFit.step, fit, steps)
        return fit

    def _blends(self, tilts: Tensor, q: float) -> tuple[Tensor, Tensor]:
        """The mean of every two tilts, and its part of log Z_q by one draw.

        The loss's gradient is a weighted mean of its rivals', so such a tilt raises both at once.
        """
        problem, (examples, count, _) = self.problem, tilts.shape
        first, second = torch.triu_indices(count, count, device=problem.device)
        blends, count = (tilts[:, first] + tilts[:, second]) / 2, len(first)
        each = torch.arange(count, device=problem.device).repeat(examples, 1)
        even = Mixture(
            problem.region, blends, torch.full_like(each, 1 / count, dtype=torch.float64)
        )
        log_loss, log_density = even.score(problem, each, problem.streams.take(count), 0 * each, 1)
        return blends, nan_to_lowest(log_loss - (log_density + math.log(count)) / q)

    def _entrants(self, first: int, count: int, q: float) -> Candidates:
        """Each aim from its best draw; once the aims run out, each from its next best."""
        _, aims, draws = self.merit.shape
        numbers = torch.arange(first, first + count, device=self.merit.device)
        ranking = self.merit[:, numbers % aims].argsort(dim=2, descending=True, stable=True)
        start = ranking[:, numbers - first, numbers // aims % draws]
        return self._starting_at(start, self.aims[:, numbers % aims], q)

    def _starting_at(self, start: Tensor, rival: Tensor, q: float) -> Candidates:
        region = self.problem.region
        position = region.draw(self.counter.take_along_dim(start[..., None], dim=1))
        # Lean towards the draw as far as its lead suggests: firmly in a few dimensions, and hardly
        # at all in many. The best of n draws holds no more than about log n nats.
        size, count = position.shape[-1], self.counter.shape[1]
        lead = (self.log_loss.amax(1, keepdim=True) - self.log_loss).mean(1).nan_to_num(0)
        lean = (3 * q * lead / size).clamp_max(math.sqrt(18 * math.log(count) / size))
        return Candidates(lean[:, None, None] * region.direction_of(position), position, rival)


def one_tilt(problem: Problem, q: float, steps: int) -> "Mixture":
    """A search with no race, for the few passes that a training step has."""
    start = problem.draw(1)
    tilt = torch.zeros_like(start)
    problem.repeat(TiltFit.step, TiltFit(problem, tilt, start, q, TRAINING_AGE, steps), steps)
    return Mixture(problem.region, tilt, start.new_ones(len(start), 1, dtype=torch.float64))


def noise_of(fit: TiltFit, leader: Tensor, settled: Tensor, age: int) -> Tensor:
    """What gradient noise costs the leader's averaged tilt, given its later (steps, B) residuals.

    Once a fit has settled, all that a step promises is noise, times the rate. Averaging divides it.
    """
    forecasts = fit.forecasts()
    promised = forecasts[-len(settled) :].take_along_dim(leader[None], 2)[..., 0] - settled
    rate = RATE / (age + len(forecasts) - len(settled) / 2 + RATE_DELAY)
    return finite_mean(promised).clamp_min(0) / (rate * len(forecasts))


def later_mean(trace: Tensor) -> Tensor:
    return finite_mean(trace[len(trace) // 2 :])


def finite_mean(values: Tensor) -> Tensor:
    """Over the first dimension; -inf where nothing is finite."""
    finite = values.nan_to_num(math.nan, math.nan, math.nan)
    return (finite.nansum(0) / (finite == values).sum(0)).nan_to_num(-math.inf)


def mix(
    region: Region, tilts: Tensor, q: float, levels: Tensor, spread: Tensor, plain_log_loss: Tensor
) -> "Mixture":
    """Shares follow each tilt's part of Z_q^q, evened out as far as that is uncertain.

    The base distribution joins as one more tilt, in case every fit went astray.
    """
    plain = (q * plain_log_loss).logsumexp(1, keepdim=True) - math.log(plain_log_loss.shape[1])
    noise = q * spread[:, None]
    fitted = q * levels + torch.minimum(noise**2 / 2, noise)
    evidence = torch.cat([fitted, plain - PLAIN_HANDICAP], dim=1).clamp(-1e300, 1e300)
    shares = (evidence / (noise / 2).clamp_min(1)).softmax(1)
    if tilts.shape[-1] <= FEW_DIMENSIONS:
        shares[:, -1] += 1
    tilts = torch.cat([tilts, torch.zeros_like(tilts[:, :1])], dim=1)
    return Mixture(region, tilts, shares / shares.sum(1, keepdim=True))
