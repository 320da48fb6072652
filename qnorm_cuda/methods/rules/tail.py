"""The step rule for a tail: tilts whose tilting parameter just reaches it (Siegmund, 1976)."""

import math

import torch
from torch import Tensor

from ...model.problem import Problem
from ...ops.candidates import NUDGE, aim_tilts
from ...ops.classes import lead_of
from ...ops.qnorm import nan_to_lowest
from ...questions.tails import TailQuestion
from ..plan import HALVING, Plan, Round
from ..search import Candidates, best_of
from .starts import WIDEST, Scouts
from .tilting import TRUST, Tilting

CONTENDING = 6  # nats: a mode that is further behind gives up its place in the last round


class TailTilting(Tilting):
    """A candidate's value is Chernoff's bound on the log-chance of its mode."""

    keeps_reach = True

    def __init__(self, problem: Problem, scouts: Scouts, question: TailQuestion) -> None:
        super().__init__(problem, scouts)
        self.question = question
        self.level = question.level(scouts.scores)
        self._left_behind: list[Candidates] = []

    def start(self, numbers: range, plan: Plan) -> Candidates:
        """Its first steps go straight to where the tangent plane reaches the tail.

        Those are the steps of Hasofer and Lind (1974), and Rackwitz and Fiessler (1978).
        """
        position, target, finders = self.scouts.starts(numbers, plan.starts)
        field = Candidates.new(position, target)._replace(finders=finders)
        steps, length = plan.rounds[0].steps, torch.full_like(field.power, WIDEST)
        leaps = max(1, min(2, steps - 1))
        for leap in range(leaps):
            if leap:
                position = self.probe(field.proposal).position
            found, pull = self.gradient_at(position, field.target)
            if not leap:
                field = field._replace(target=self._leaders(found.logits, target))
            power = (length / pull.norm(dim=2)).nan_to_num(1, 1).clamp(1e-30, 1e30)
            tilt = pull * power[..., None].to(pull)
            sums = self.probe(tilt, position, found.gradient)
            field = field._replace(proposal=tilt, power=power)
            field = self._corrected(field, found.objective + sums.gain, sums.divergence)
            length = field.proposal.norm(dim=2).double().clamp_min(1)
            if not leap:
                first = field
        field = self.improve(field, Round(len(numbers), steps - leaps))
        # Half of a tilt's draws may lie on another mode's slope, and lead it away from its own.
        stayed = torch.cosine_similarity(first.proposal, field.proposal, dim=2) > 0.5
        left = first.without(stayed)._replace(finders=0 * finders).joined(*self._left_behind)
        self._left_behind = [self.merged(left).first(HALVING)]
        return field

    def improve(self, field: Candidates, this: Round) -> Candidates:
        """Fits at one power and then corrects it, in spells that grow longer."""
        done = 0
        while done < this.steps:
            steps = 2 + (this.age + done) // 2
            steps = steps if done + 2 * steps <= this.steps else this.steps - done
            field, trace = self.fitted(field, this.age + done, steps, TRUST / 3)
            divergence = self.probe(field.proposal).divergence
            _, objective, log_density = trace[:, :3].unbind(1)
            log_weights = nan_to_lowest(field.power * objective - log_density)
            # The median is not moved by the few draws that stray into another mode.
            mean = (log_weights.median(0).values + divergence) / field.power
            field = self._corrected(field, mean, divergence)
            done += steps
        return field

    def pooled(self, last: Candidates, *dropped: Candidates) -> Candidates:
        """What was left behind rests on one gradient, so only a trial may put it in the lead."""
        (left,) = self._left_behind
        left = left._replace(level=left.level.minimum(last.level[:, :1] - CONTENDING / 2))
        return super().pooled(last, *dropped, left)

    def select(self, field: Candidates, this: Round) -> tuple[Candidates, Candidates]:
        lowest = field.value[:, :1] - (CONTENDING if this.is_last else math.inf)
        return best_of(field, field.value > lowest, this.candidates)

    def _leaders(self, logits: Tensor, target: Tensor) -> Tensor:
        """A start with no target keeps to the class that leads there, so modes stay apart."""
        if self.problem.classes is None or self.scouts.aims.shape[1] == 1:
            return target
        classes = self.problem.classes[:, None].expand_as(target).flatten()
        return lead_of(logits.flatten(0, 1), classes)[1].view_as(target).where(target < 0, target)

    def _corrected(self, field: Candidates, mean: Tensor, divergence: Tensor) -> Candidates:
        """A Newton step on each tilt's scale, given the mean score under it and its divergence."""
        tilt, power = field.proposal, field.power
        nudged = self.probe(NUDGE * tilt).divergence
        shortfall = self.question.shortfall(power, mean, divergence)
        measured = torch.stack([divergence, nudged, shortfall, power * (mean - self.level)])
        scale, value, level, variance_scale = aimed = torch.empty_like(measured)
        aim_tilts(self.problem.backend, measured, aimed)
        # Where no tilt can reach the tail, the power must stop somewhere.
        power, noise = (power * scale).clamp_max(1e30), field.noise * variance_scale
        tilt = tilt * scale[..., None].to(tilt)
        return field._replace(proposal=tilt, power=power, value=value, level=level, noise=noise)
