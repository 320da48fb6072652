"""Z_q by tilts: search, freeze, score, and judge the result."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from ..model.problem import Problem
from ..ops.candidates import weigh_modes
from ..questions.qnorm import QNorm
from ..questions.question import Outcome
from .pgd import ascend
from .plan import fewness, tilt_plan
from .rules.norm import NormTilting
from .rules.starts import Scouts
from .score import Frozen, covered, fits_badly, freeze, score
from .search import Candidates, search

STEEPEST_Q = 1e4  # the search for the worst case runs at this q
PROMISE_WEIGHT, GAIN_WEIGHT = 0.5, 4.5  # of the signs of a poor fit: bench/trust.py --calibration
PEAK_WEIGHT = 8  # for the worst case, where a rough loss has narrow peaks that no tilt shows


@dataclass(frozen=True)
class Tilted:
    """What a search with gradients has frozen for one question."""

    question: QNorm
    frozen: Frozen
    scoring: float  # the passes that it left
    missed: Tensor  # (B,) what modes that it did not find may add to log Z_q
    noise: Tensor  # (B,) what its gradients' noise still costs the best tilt, in the same units

    @classmethod
    def find(
        cls, scouts: Scouts, question: QNorm, passes: float, earlier: "Tilted | None" = None
    ) -> "Tilted":
        problem, q = scouts.problem, question.temperature if question.is_mean else STEEPEST_Q
        plan = tilt_plan(passes, problem.region.coordinates, scouts.aims.shape[1], q)
        rule = NormTilting(problem, scouts, q)
        # For the worst case any pass may be the result, so none is only a search.
        with problem.searching(question.is_mean):
            rounds = search(rule, plan, earlier.frozen.found.first(1) if earlier else None)
        (frozen, missed), last = mixed(rule.pooled(*rounds), scouts, q), rounds[0]
        # Once a fit has settled, all that a step promises is noise.
        noise = (last.value - last.level)[:, 0] * (
            PROMISE_WEIGHT / q / plan.rounds[-1].steps ** 0.5
        )
        if plan.rounds[-1].candidates == 1 and len(rounds) > 1 and rounds[1].value.shape[1] > 1:
            missed = missed.fmax(upset(last, rounds[1]))
        # The scoring's own draws find a mode that is within the log of their number.
        missed = (missed - math.log(2 * plan.scoring)) / q
        return cls(question, frozen, plan.scoring, missed, noise)

    def of(self, examples: Tensor) -> "Tilted":
        missed, noise = self.missed[examples], self.noise[examples]
        return replace(self, frozen=self.frozen.of(examples), missed=missed, noise=noise)

    def score(self, problem: Problem, passes: float) -> Outcome:
        question, found = self.question, self.frozen.found
        if question.is_mean:
            outcome = score(problem, question, self.frozen, passes, fits_badly(found, passes))
            gain = outcome.log_value.sub(found.level[:, 0], alpha=1 / question.temperature)
        else:
            climb, searched = problem.for_ascent(), problem.worst.log_loss.clone()
            last = climb(ascend(climb, climb.worst_point(), int(passes - 0.5)))
            outcome = question.pool(problem, last.log_loss)
            gain = outcome.log_value - searched
        # The more the scoring added to what the tilt alone accounts for, the more it left.
        weight = GAIN_WEIGHT / math.sqrt(2 * passes)
        poor_fit = self.noise.add(gain, alpha=weight)
        exposed = 1 - covered(problem.region.coordinates) * (1 - fewness(passes**2, 20**2))
        room = poor_fit.fmax(self.missed) * (exposed * (1 if question.is_mean else PEAK_WEIGHT))
        outcome.diagnostics["headroom"] = room.nan_to_num(0, 0, 0).relu()
        return outcome


def mixed(found: Candidates, scouts: Scouts, q: float) -> tuple[Frozen, Tensor]:
    """Also the (B,) nats by which a mode that no start found may beat the best one."""
    weights = found.level.new_empty(found.level.shape)
    signs = weights.new_empty(2, len(weights))
    given, least = (scouts.scores, found.figures()), covered(found.proposal.shape[2]) / 2
    weigh_modes(scouts.problem.backend, *given, weights, signs, float(q), least)
    return freeze(found, weights, signs[0, :, None]), signs[1]


def upset(last: Candidates, before: Candidates) -> Tensor:
    """(B,) nats by which the runner-up would have won, had it gained what the winner then did."""
    winner, runner_up = before.value[:, 0], before.value[:, 1]
    return (last.level[:, 0] + runner_up).sub(winner, alpha=2)
