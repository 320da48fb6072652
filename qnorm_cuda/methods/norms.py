"""Z_q by tilts: search, freeze, score, and judge the result."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..model.probe import CLEAN_PASSES
from ..model.problem import Problem
from ..ops.qnorm import nan_to_lowest
from ..questions.qnorm import QNorm
from ..questions.question import Outcome
from .pgd import ascend
from .plan import Plan, chains_for, fewness, make_plan, scouts_for
from .rules.norm import NormTilting
from .rules.starts import Scouts
from .score import Frozen, fits_badly, freeze, score
from .search import Candidates, search, unseen

STEEPEST_Q = 1e4  # the search for the worst case runs at this q
PLAIN_HANDICAP = 4  # in nats: where the plain draws did just as well as a tilt, they get about 5%
LAB = {}

@dataclass(frozen=True)
class Tilted:
    """What a search with gradients has frozen for one question."""

    question: QNorm
    plan: Plan
    frozen: Frozen
    missed: Tensor  # (B,) what modes that it did not find may add to log Z_q

    @classmethod
    def find(
        cls, scouts: Scouts, question: QNorm, passes: float, earlier: "Tilted | None" = None
    ) -> "Tilted":
        problem, q = scouts.problem, question.temperature if question.is_mean else STEEPEST_Q
        plan = make_plan(passes, problem.region.size, scouts.aims.shape[1], q, blends=True)
        champion = earlier.frozen.found.first(1) if earlier else None
        rule = NormTilting(problem, scouts, q)
        # For the worst case any pass may be the result, so none is only a search.
        with problem.searching(question.is_mean):
            last, *dropped = search(rule, plan, champion)
        found = rule.pooled(last, dropped)
        LAB.update(found=found, last=last, dropped=dropped, plan=plan)
        plain = (q * nan_to_lowest(scouts.scores).double()).logsumexp(1, keepdim=True)
        plain -= math.log(scouts.scores.shape[1]) + PLAIN_HANDICAP
        spread = found.spread[:, :1].nan_to_num(0, 0)
        masses = torch.cat([found.level + torch.minimum(spread**2 / 2, spread), plain], dim=1)
        weights = (masses.nan_to_num(-1e300, 1e300, -1e300) / (spread / 2).clamp_min(1.5)).softmax(1)
        least = fewness(problem.region.size**2, 16) / 2
        frozen = freeze(found, weights[:, :-1] + 1e-300, least + (1 - least) * weights[:, -1:])
        return cls(question, plan, frozen, 0 * unseen(found))

    def of(self, examples: Tensor) -> "Tilted":
        return Tilted(self.question, self.plan, self.frozen.of(examples), self.missed[examples])

    @property
    def scoring(self) -> float:
        return self.plan.scoring

    def score(self, problem: Problem, passes: float) -> Outcome:
        question = self.question
        if not question.is_mean:
            climb = problem.for_ascent()
            last = climb(ascend(climb, climb.worst_point(), int(passes - 0.5)))
            outcome = question.pool(problem, last.log_loss)
            outcome.diagnostics["headroom"] = torch.zeros_like(outcome.log_value)
            return outcome
        plan = self.plan._replace(scoring=passes, chains=chains_for(passes, problem.region.size))
        outcome = score(problem, question, self.frozen, plan, fits_badly(self.frozen.found, passes))
        outcome.diagnostics["headroom"] = self.missed
        return outcome
