"""The step rule for Z_q: tilts towards loss^q."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...model.problem import Problem
from ...ops.qnorm import nan_to_lowest
from ..plan import Plan, Round, fewness
from ..proposals import scores_at
from ..search import Candidates
from .starts import WIDEST, Scouts
from .tilting import Tilting, finite_mean, spread_of


class NormTilting(Tilting):
    """Until the last round, a tilt raises the loss against its target class alone."""

    def __init__(self, problem: Problem, scouts: Scouts, q: float) -> None:
        super().__init__(problem, scouts)
        self.q = q

    def start(self, numbers: range, plan: Plan) -> Candidates:
        """The first tilt is q times the gradient at the start, within a limit on its length."""
        position, target, finders = self.scouts.starts(numbers, plan.starts)
        (found, pull), size = self.gradient_at(position, target), position.shape[2]
        # On a large input one gradient is mostly noise, so the first step is gentler.
        longest = self.problem.region.first_lean * math.sqrt(size) * fewness(size, 3e4) + 3 * WIDEST
        tilt = pull * (longest / pull.norm(dim=2, keepdim=True)).clamp_max(self.q)
        field = Candidates.new(tilt, target)._replace(finders=finders)
        if steps := plan.rounds[0].steps - 1:
            return self.improve(field, Round(len(numbers), steps, age=1))
        sums = self.probe(tilt, position, found.gradient)
        forecast = self._forecast(found.log_loss, found.objective, target, sums.gain)
        return field._replace(value=nan_to_lowest(forecast - sums.divergence))

    def improve(self, field: Candidates, this: Round) -> Candidates:
        aim, age = field.target, this.age
        if this.is_last:  # the aim changes to the loss itself, so earlier steps count for less
            aim, age = torch.full_like(aim, -1), 2 * age // 3
        aimed = field._replace(target=aim, power=torch.full_like(field.power, self.q))
        fitted, (log_loss, objective, sums) = self.fitted(aimed, age, this.steps, this.is_last)
        forecasts = self._forecast(log_loss, objective, aim, sums.gain / self.q) - sums.divergence
        log_weights = self.q * log_loss.double() - sums.log_density
        spread = spread_of(log_weights)
        # Less its standard error, or a short fit's luck would pass for a proof.
        error = spread.nanmedian(1, keepdim=True).values * (
            luck_of(spread.shape[1]) / math.sqrt(len(log_weights))
        )
        figures = {"value": finite_mean(forecasts), "level": finite_mean(log_weights) - error}
        return fitted._replace(target=field.target, spread=spread, **figures)

    def offspring(self, found: list[Candidates], plan: Plan) -> list[Candidates]:
        """The best that any has proved to be, and the mean of every two of the best tilts.

        The loss's gradient is a weighted mean of its classes', so a blend raises both at once.
        """
        problem, pool = self.problem, found[0].joined(*found[1:])
        proved = pool._replace(value=pool.level, finders=0 * pool.finders).best(1)
        if plan.blended < 2:
            return [proved]
        places = (pool.finders == 0).byte().argsort(dim=1, stable=True)
        one, other = places[
            :, torch.triu_indices(plan.blended, plan.blended, 1, device=problem.device)
        ].unbind(1)
        blends = pool.at(one)
        tilts = blends.proposal.lerp(pool.proposal.take_along_dim(other[..., None], dim=1), 0.5)
        self.probe(tilts, position := torch.zeros_like(tilts))
        log_weight = self.q * scores_at(problem, position) - self.probe(tilts, position).log_density
        # One draw's luck must not take the place of a fitted tilt.
        level = nan_to_lowest(log_weight - luck_of(len(one[0])) * pool.spread[:, :1])
        finders = torch.zeros_like(level)
        return [proved, blends._replace(proposal=tilts, value=level, level=level, finders=finders)]

    def _forecast(self, log_loss: Tensor, objective: Tensor, aim: Tensor, gain: Tensor) -> Tensor:
        """q times the log-loss at the tilt's mean, if the model were linear."""
        if not self.problem.task.is_fused:  # a margin says nothing sure about another loss
            objective, gain = log_loss, gain * (aim < 0)
        return self.q * extrapolate(objective.double(), gain)


def luck_of(count: int) -> float:
    """About the largest of so many standard normal draws."""
    return math.sqrt(2 * math.log(count + 1))


def extrapolate(log_loss: Tensor, gain: Tensor) -> Tensor:
    """The log-loss after a first-order gain, given that it is the margin that is nearly linear."""
    linear_below = -40  # here softplus(margin) is exp(margin), to the last bit
    loss = log_loss.exp().clamp_min(1e-20)
    error_rate = -(-loss).expm1()
    margin = torch.where(log_loss < linear_below, log_loss, loss + error_rate.log())
    margin = margin + gain * loss / error_rate
    return torch.where(margin < linear_below, margin, softplus(margin).log())
