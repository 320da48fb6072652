"""The step rule for Z_q: tilts towards loss^q."""

import math

import torch
from torch import Tensor

from ...model.problem import Problem
from ...ops.qnorm import nan_to_lowest
from ..plan import HALVING, Plan, Round, fewness
from ..proposals import scores_at
from ..search import Candidates
from .starts import WIDEST, Scouts
from .tilting import TRUST, Tilting


class NormTilting(Tilting):
    """Until the last round, a tilt raises the loss against its target class alone."""

    def __init__(self, problem: Problem, scouts: Scouts, q: float) -> None:
        super().__init__(problem, scouts)
        self.q, self._power = q, problem.x.new_full((), q)

    def start(self, numbers: range, plan: Plan) -> Candidates:
        """The first tilt is q times the gradient at the start, within a limit on its length."""
        position, target, finders = self.scouts.starts(numbers, plan.starts)
        (found, pull), size = self.gradient_at(position, target), position.shape[2]
        # On a large input one gradient is mostly noise, so the first step is gentler.
        longest = self.problem.region.first_lean * math.sqrt(size) * fewness(size, 3e4) + 2 * WIDEST
        tilt = pull / pull.norm(dim=2, keepdim=True).clamp_min(longest / self.q + 1e-30) * longest
        field = Candidates.new(tilt, target)._replace(finders=finders)
        if steps := plan.rounds[0].steps - 1:
            return self.improve(field, Round(len(numbers), steps, age=1))
        sums = self.probe(tilt, position, self.q * found.gradient)
        sums = sums._replace(log_density=sums.divergence)  # the start is no draw of this tilt
        trace = torch.stack([found.log_loss, found.objective, *sums[5:]])[None]
        value, level, _, noise = self.summary(trace, torch.full_like(found.log_loss, self.q), 0)
        return field._replace(value=self._foreseen(value, level, target), noise=noise)

    def improve(self, field: Candidates, this: Round) -> Candidates:
        aim, age, trust = field.target, this.age, math.inf
        if this.is_last:  # the aim changes to the loss itself, so earlier steps count for less
            aim, age, trust = torch.full_like(aim, -1), 2 * age // 3, TRUST
        aimed = field._replace(target=aim, power=self._power.expand(aim.shape))
        fitted, _ = self.fitted(aimed, age, this.steps, trust)
        # What luck may have added is taken off, or a short fit's would pass for a proof.
        count, draws = aim.shape[1], max(2, this.steps / 2)
        luck = luck_of(HALVING * count) / math.sqrt(count * draws)
        level = fitted.level.sub(fitted.spread.norm(dim=1, keepdim=True), alpha=luck)
        value = self._foreseen(fitted.value, fitted.level, aim)
        return fitted._replace(target=field.target, value=value, level=level)

    def offspring(self, found: list[Candidates], plan: Plan) -> list[Candidates]:
        """The best that any has proved to be, and the mean of every two of the best tilts.

        The loss's gradient is a weighted mean of its classes', so a blend raises both at once.
        """
        problem, pool = self.problem, found[0].joined(*found[1:])
        places = pool.finders.sign().argsort(dim=1, descending=True, stable=True)
        pairs = torch.triu_indices(plan.blended, plan.blended, 1, device=problem.device)
        born = pool.at(
            torch.cat([pool.level.argmax(1, keepdim=True), places[:, pairs.flatten()]], 1)
        )
        born.finders.zero_()
        proved, blends, others = born.split([1, count := pairs.shape[1], count])
        proved = proved._replace(value=proved.level)
        if not count:
            return [proved]
        tilts = blends.proposal.lerp(others.proposal, 0.5).contiguous()
        scores = scores_at(problem, position := self.probe(tilts).position)
        log_weight = self.q * scores - self.probe(tilts, position).log_density
        # One draw's luck must not take the place of a fitted tilt.
        level = nan_to_lowest(log_weight.sub(pool.spread[:, :1], alpha=luck_of(count)))
        noise = blends.noise + torch.pairwise_distance(tilts, blends.proposal).square()
        return [proved, blends._replace(proposal=tilts, noise=noise, value=level, level=level)]

    def _foreseen(self, forecast: Tensor, level: Tensor, aim: Tensor) -> Tensor:
        """A class's margin says nothing sure about another loss than cross-entropy."""
        return forecast if self.problem.task.is_fused else forecast.where(aim < 0, level)


def luck_of(count: int) -> float:
    """About the largest of so many standard normal draws."""
    return math.sqrt(2 * math.log(count + 1))
