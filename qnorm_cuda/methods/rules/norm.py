"""The step rule for Z_q: tilts towards loss^q."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...model.problem import Problem
from ...ops.qnorm import nan_to_lowest
from ..plan import Plan, Round, fewness
from ..proposals import Mixture
from ..search import Candidates
from .starts import WIDEST, Scouts
from .tilting import Tilting, Trace, finite_mean, spread_of

LINEAR_BELOW = -40  # here softplus(margin) is exp(margin), to the last bit
FIRST = 1
AGE = 2 / 3
KL = .75
W=12
PEN=1

class NormTilting(Tilting):
    """Until the last round, a tilt raises the loss against its target class alone."""

    def __init__(self, problem: Problem, scouts: Scouts, q: float) -> None:
        super().__init__(problem, scouts)
        self.q = q

    def start(self, numbers: range, plan: Plan) -> Candidates:
        position, target, finders = self.scouts.starts(numbers, plan.starts)
        found, pull = self.gradient_at(position, target)
        longest = fewness(pull.shape[2], 3e4) * self.problem.region.first_lean * math.sqrt(pull.shape[2]) + W
        tilt = pull * (longest / pull.norm(dim=2, keepdim=True)).clamp_max(self.q)
        field = Candidates.new(tilt, target)
        field = field._replace(finders=finders, power=field.power * self.q)
        if steps := plan.rounds[0].steps - 1:
            return self.improve(field, Round(len(numbers), steps, age=1))
        sums = self.probe(tilt, position, found.gradient)
        value = self._forecast(found.log_loss, found.objective, target, sums.gain) - sums.divergence
        return field._replace(value=value)

    def improve(self, field: Candidates, this: Round) -> Candidates:
        aim, age = field.target, this.age
        if this.is_last:  # the aim changes to the loss itself, so earlier steps count for less
            aim, age = torch.full_like(aim, -1), int(age * AGE)
        power = torch.full_like(field.power, self.q)  # a champion was fitted at another q
        fitted, (log_loss, objective, sums) = self.fitted(field._replace(target=aim, power=power), age, this.steps)
        forecasts = self._forecast(log_loss, objective, aim, sums.gain / power) - KL * sums.divergence
        log_weights = self.q * log_loss.double() - sums.log_density
        level, spread = finite_mean(log_weights), spread_of(log_weights)
        level = level - PEN * spread.nanmedian(1, keepdim=True).values / math.sqrt(len(log_weights))
        return fitted._replace(target=field.target, value=finite_mean(forecasts), level=level, spread=spread)

    def offspring(self, found: list[Candidates], plan: Plan) -> list[Candidates]:
        """The mean of every two of the best tilts, judged by one draw.

        The loss's gradient is a weighted mean of its classes', so such a tilt raises both at once.
        """
        problem, parents = self.problem, found[0].joined(*found[1:])
        proved = parents._replace(value=parents.level, finders=0 * parents.finders).best(1)
        if (count := min(plan.blended, plan.starts)) < 2:
            return [proved]
        parents = parents.at((parents.finders == 0).byte().argsort(dim=1, stable=True)[:, :count])
        one, other = torch.triu_indices(count, count, 1, device=problem.device)
        tilts = (parents.proposal[:, one] + parents.proposal[:, other]) / 2
        position = torch.zeros_like(tilts)
        self.probe(tilts, position)
        log_loss = problem(position).log_loss
        log_density = self.probe(tilts, position).log_density
        blends = parents.at(one.expand(len(problem), -1))
        # One draw's luck must not take the place of a fitted tilt.
        level = nan_to_lowest(self.q * log_loss.double() - log_density - 2 * parents.spread[:, :1])
        return [
            proved, blends._replace(proposal=tilts, value=level, level=level, finders=0 * blends.finders)
        ]

    def _forecast(self, log_loss: Tensor, objective: Tensor, aim: Tensor, gain: Tensor) -> Tensor:
        """q times the log-loss at the tilt's mean, if the model were linear."""
        if not self.problem.task.is_fused:  # a margin says nothing sure about another loss
            objective, gain = log_loss, gain * (aim < 0)
        return self.q * extrapolate(objective.double(), gain)


def extrapolate(log_loss: Tensor, gain: Tensor) -> Tensor:
    """The log-loss after a first-order gain, given that it is the margin that is nearly linear."""
    loss = log_loss.exp().clamp_min(1e-20)
    error_rate = -(-loss).expm1()
    margin = torch.where(log_loss < LINEAR_BELOW, log_loss, loss + error_rate.log())
    margin = margin + gain * loss / error_rate
    moved = torch.where(margin < LINEAR_BELOW, margin, softplus(margin).log())
    return nan_to_lowest(moved).where(log_loss < math.inf, nan_to_lowest(log_loss))
