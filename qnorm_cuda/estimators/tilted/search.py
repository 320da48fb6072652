"""A tournament of tilts. The loss has about one mode for each rival class."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...ops.random import Streams
from ...perturbations.box import Box
from ...samplers.mixture import Mixture
from ...samplers.tilt import TiltFit
from ...target.target import Target
from .plan import FEW_DIMENSIONS, Plan
from .scouts import Candidates, Scouts

UNIFORM_HANDICAP = 3  # in nats: where the uniform draws did just as well, they get 5%


@dataclass(frozen=True)
class Findings:
    """The frozen proposal, and (B,) figures from the search in units of log Z_q."""

    mixture: Mixture
    level: Tensor  # the leading tilt's mean residual: what it accounts for alone
    spread: Tensor  # that residual's standard deviation
    rise: Tensor  # how much it gained late in the fit, beyond chance
    runner_up: Tensor  # the forecast for the second best candidate


class Search:
    """One batch's search. Each q reuses the scouts, and the first heat of the q before it."""

    def __init__(self, target: Target, box: Box, streams: Streams, scouts: int) -> None:
        self.target, self.box, self.streams = target, box, streams
        self.scouts = Scouts(target, box, streams, scouts)
        self._first_heat: Candidates | None = None

    def run(self, q: float, plan: Plan) -> Findings:
        if plan.heats:
            field, scores = self._heats(q, plan)
        else:
            field = self.scouts.best(q)
            scores = torch.zeros_like(field.rival, dtype=torch.float64)
        if plan.semifinal_steps:
            scores = self._race(field, q, plan.heat_steps, plan.semifinal_steps)
        runner_up = pad(scores, (0, 1), value=-math.inf).topk(2).values[:, 1]
        field, _ = best_of(field, scores, plan.finalists)
        # The aim now changes to the loss itself, so the steps so far count for less.
        age = (plan.heat_steps + plan.semifinal_steps) * 2 // 3
        return self._final(field, q, age, plan.final_steps, runner_up)

    def _heats(self, q: float, plan: Plan) -> tuple[Candidates, Tensor]:
        field, steps = self._first_heat, (plan.heat_steps + 1) // 2
        if field is None or field.rival.shape[1] != plan.field:
            field = self._first_heat = self.scouts.candidates(0, plan.field, q)
            steps = plan.heat_steps
        field, scores = best_of(field, self._race(field, q, 0, steps), plan.semifinalists)
        for heat in range(1, plan.heats):
            fresh = self.scouts.candidates(heat * plan.field, plan.field, q)
            scores = torch.cat([scores, self._race(fresh, q, 0, plan.heat_steps)], dim=1)
            field, scores = best_of(field.joined(fresh), scores, plan.semifinalists)
        return field, scores

    def _fit(self, field: Candidates, rivals: Tensor | None) -> TiltFit:
        counter = self.streams.take(field.rival.shape[1])
        return TiltFit(self.target, self.box, field.tilt, field.position, counter, rivals)

    def _race(self, field: Candidates, q: float, age: int, steps: int) -> Tensor:
        """Fits the field in place, and scores it by the later forecasts."""
        fit = self._fit(field, field.rival if self.scouts.aims.shape[1] > 1 else None)
        fit.run(q, steps, age)
        return finite_mean(fit.forecasts()[steps // 2 :])

    def _final(
        self, field: Candidates, q: float, age: int, steps: int, runner_up: Tensor
    ) -> Findings:
        fit = self._fit(field, None)
        fit.run(q, steps, age)
        settled = fit.residuals()[steps // 3 :]
        assert fit.average is not None
        levels = finite_mean(settled)
        spread, rise = spread_and_rise(
            settled.take_along_dim(levels.argmax(1)[None, :, None], 2)[..., 0]
        )
        return Findings(
            self._mix(q, fit.average, levels, spread), levels.amax(1), spread, rise, runner_up
        )

    def _mix(self, q: float, tilts: Tensor, levels: Tensor, spread: Tensor) -> Mixture:
        """Shares follow each tilt's part of Z_q^q, evened out as far as that is uncertain.

        The uniform distribution joins as one more tilt, in case every fit went astray.
        """
        scouted = self.scouts.log_loss.double()
        uniform = (q * scouted).logsumexp(1, keepdim=True) - math.log(scouted.shape[1])
        noise = q * spread[:, None]
        fitted = q * levels + torch.minimum(noise**2 / 2, noise)
        evidence = torch.cat([fitted, uniform - UNIFORM_HANDICAP], dim=1).clamp(-1e300, 1e300)
        shares = (evidence / (noise / 2).clamp_min(1)).softmax(1)
        if tilts.shape[-1] <= FEW_DIMENSIONS:
            shares[:, -1] += 1
        tilts = torch.cat([tilts, torch.zeros_like(tilts[:, :1])], dim=1)
        return Mixture(self.box, tilts, shares / shares.sum(1, keepdim=True))


def spread_and_rise(trace: Tensor) -> tuple[Tensor, Tensor]:
    """From (steps, B) residuals. Successive differences keep a trend from passing for noise."""
    spread = (finite_mean(trace.diff(dim=0).square()) / 2).clamp_min(0).sqrt()
    early, late = trace.tensor_split(2)
    rise = (finite_mean(late) - finite_mean(early)).nan_to_num(0, 0, 0)
    return spread, (rise - 2 * spread * math.sqrt(4 / len(trace))).clamp_min(0)


def best_of(field: Candidates, scores: Tensor, count: int) -> tuple[Candidates, Tensor]:
    """The best first. Ties, as on a flat loss, go to the earlier candidate."""
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    return field.pick(order[:, :count]), scores[:, :count]


def finite_mean(values: Tensor) -> Tensor:
    """Over the first dimension; -inf where nothing is finite."""
    return values.where(values.isfinite(), math.nan).nanmean(0).nan_to_num(-math.inf)
