"""Fitting a tilt for each rival class, and leaning it just far enough to reach the tail."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...model.problem import Problem, Scores
from ...model.rivals import rank_rivals
from ...ops.tiles import per_tile_shape
from ...questions.tails import TailQuestion, mean_and_spread
from ..adaptive.fit import finite_mean
from ..tilts import Mixture, TiltFit

FIELD, FINALISTS = 9, 3
HEAT_SHARE, LEAST_HEAT_STEPS = 0.33, 6
# Each round fits at one power and then corrects it. These are their shares of a stage's steps.
HEAT_ROUNDS, FINAL_ROUNDS = (0.15, 0.15, 0.2, 0.2, 0.3), (0.05, 0.07, 0.1, 0.13, 0.2, 0.45)
NUDGE = 0.1  # of a tilt's log-scale, to find how its divergence grows
LARGEST_CORRECTION = 1.2  # of its log-scale, in one round
LEAST_LEAN, MOST_LEAN, MOST_FIRST_LEAN = 0.05, 1e6, 6  # power × the plain draws' spread
CONTENDING = 6  # nats: a rival further behind gives its place in the final to the leader
HEAT_HANDICAP = 1.5  # nats, for a tilt that had only its heat
TEMPER = 1.5  # shares are evened out, since the forecasts are noisy


class Leaning(NamedTuple):
    """K tilts an example. All but the first are (B, K)."""

    tilt: Tensor
    rival: Tensor  # the class that it aims at, or -1 for the score itself
    power: Tensor
    mean: Tensor  # of the score under it
    divergence: Tensor
    variance: Tensor  # of its log-density
    roughness: Tensor  # the spread of power × score that it does not account for, in nats

    def chosen(self, places: Tensor) -> "Leaning":
        tilt = self.tilt.take_along_dim(places[..., None], dim=1)
        return Leaning(tilt, *(each.gather(1, places) for each in self[1:]))

    def forecast(self, level: Tensor) -> Tensor:
        """Chernoff's bound on the log-chance of passing `level`, if the score were linear."""
        excess = self.power * (self.mean - level)
        step = (-excess / self.variance).clamp_min(-1)
        bound = excess - self.divergence + step * (excess + self.variance * step / 2)
        return bound.nan_to_num(-1e30, -1e30, -1e30).clamp_min(-1e30)


class Proposal(NamedTuple):
    tilts: Tensor  # (B, M, P)
    shares: Tensor  # (B, M)
    powers: Tensor  # (B, M)
    roughness: Tensor  # (B, 1), of the leading tilt

    def mixture(self, problem: Problem) -> Mixture:
        return Mixture(problem.region, self.tilts, self.shares)


def propose(
    problem: Problem, question: TailQuestion, plain: Scores, passes: int, plain_share: Tensor
) -> Proposal:
    """Spends at most `passes`, which must be at least 2."""
    mean, spread = mean_and_spread(plain.log_loss)
    gap = question.level(plain.log_loss) - mean
    spread = spread.fmax(gap.abs() / 1000)
    spread = spread.where(spread > 0, 1)
    first = (gap / spread).nan_to_num(MOST_FIRST_LEAN).clamp(LEAST_LEAN, MOST_FIRST_LEAN) / spread
    fit = Leaner(problem, question, (LEAST_LEAN / spread, MOST_LEAN / spread))

    most = max(1, min(FIELD, int(HEAT_SHARE * passes / LEAST_HEAT_STEPS)))
    rivals = entrants(problem, plain, most)
    heat_steps = max(1, int(HEAT_SHARE * passes / rivals.shape[1]))
    tilt, blank = problem.region.new_points(rivals.shape[1]).zero_(), first.expand_as(rivals)
    field = fit.run(Leaning(tilt, rivals, *[blank] * 5), HEAT_ROUNDS, heat_steps, age=0)
    forecasts = field.forecast(question.level_reached(field.mean))
    forecasts, places = forecasts.sort(dim=1, descending=True, stable=True)
    places = places.where(forecasts > forecasts[:, :1] - CONTENDING, places[:, :1])[:, :FINALISTS]
    steps = (passes - heat_steps * rivals.shape[1]) // places.shape[1]
    finalists = fit.run(field.chosen(places), FINAL_ROUNDS, steps, age=heat_steps)

    level = question.level_reached(finalists.mean)
    others = (field.forecast(level) - HEAT_HANDICAP).scatter(1, places, -math.inf)
    copies = (places[:, :, None] == places[:, None]).sum(2)
    evidence = torch.cat([finalists.forecast(level) - TEMPER * copies.log(), others], dim=1)
    shares = torch.cat([(evidence / TEMPER).softmax(1) * (1 - plain_share), plain_share], dim=1)
    tilts = torch.cat([finalists.tilt, field.tilt, torch.zeros_like(tilt[:, :1])], dim=1)
    leader = finalists.chosen(finalists.forecast(level).argmax(1, keepdim=True))
    powers = torch.cat([finalists.power, field.power, leader.power], dim=1)
    return Proposal(tilts, shares, powers, leader.roughness)


def entrants(problem: Problem, plain: Scores, most: int) -> Tensor:
    """The rivals that the plain draws put the fewest standard deviations from winning."""
    count = min(most, FINALISTS)
    if problem.classes is None or not problem.task.is_fused:
        return problem.streams.index.new_full((len(problem), count), -1)
    rivals, margins = rank_rivals(plain.logits, problem.classes)
    nearness = (margins.mean(2) / margins.std(2, correction=0)).nan_to_num(-math.inf)
    ranked = rivals.gather(1, nearness.argsort(dim=1, descending=True, stable=True))
    turns = torch.arange(max(count, min(most, rivals.shape[1])), device=rivals.device)
    return ranked[:, turns % rivals.shape[1]]


class Leaner:
    """Alternates fitting the tilts with Newton steps on their powers, which stay within limits."""

    def __init__(
        self, problem: Problem, question: TailQuestion, limits: tuple[Tensor, Tensor]
    ) -> None:
        self.problem, self.question, self.limits = problem, question, limits

    def run(self, leaning: Leaning, rounds: tuple[float, ...], steps: int, age: int) -> Leaning:
        ends = [round(steps * sum(rounds[: count + 1])) for count in range(len(rounds))]
        for start, end in zip([0, *ends], ends, strict=False):
            if end > start:
                leaning = self._round(leaning, age + start, end - start, end == steps)
        return leaning

    def _round(self, leaning: Leaning, age: int, steps: int, is_last: bool) -> Leaning:
        problem, tilt, power = self.problem, leaning.tilt, leaning.power
        rivals = leaning.rival if problem.classes is not None and problem.task.is_fused else None
        fit = TiltFit(problem, tilt, self._draw(tilt)[0], 1, age, steps, rivals, is_last)
        fit.state.power.copy_(power)
        problem.repeat(TiltFit.step, fit, steps)
        scores, log_density, gain = (trace[steps // 2 :] for trace in fit.traces())
        tilt = tilt if fit.average is None else fit.average
        mean = finite_mean(scores + gain / power)
        residual = power * scores - log_density
        roughness = finite_mean(residual.diff(dim=0).square() / 2).clamp_min(0).sqrt()

        divergence, nudged = self._draw(tilt)[1], self._draw(tilt * math.exp(NUDGE))[1]
        variance = ((nudged - divergence) / (math.expm1(2 * NUDGE) / 2)).clamp_min(1e-6)
        step = (self.question.shortfall(power, mean, divergence) / variance).nan_to_num(0)
        corrected = power * step.clamp(-LARGEST_CORRECTION, LARGEST_CORRECTION).exp()
        scale = corrected.clamp(*self.limits) / power
        return Leaning(
            tilt * scale[..., None].to(tilt),
            leaning.rival,
            power * scale,
            mean + variance / power * (scale - 1),
            divergence + variance * (scale**2 - 1) / 2,
            variance * scale**2,
            roughness,
        )

    def _draw(self, tilt: Tensor) -> tuple[Tensor, Tensor]:
        """A point from each tilt, and its divergence: a fitting step that learns nothing."""
        problem, still = self.problem, torch.zeros_like(tilt[..., 0])
        position, counter = problem.draw(tilt.shape[1]), problem.streams.take(tilt.shape[1])
        by_tile = tilt.new_empty(len(TiltFit.SUMS), *per_tile_shape(tilt), dtype=torch.float64)
        sums = dict(zip(TiltFit.SUMS, by_tile, strict=True))
        state = {"tilt": tilt, "position": position, "gradient": torch.zeros_like(tilt)}
        problem.region.tilt_update(**state, **sums, power=still, rate=still, counter=counter)
        return position, sums["divergence"].sum(-1)
