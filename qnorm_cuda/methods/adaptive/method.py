"""`Adaptive`: plan the budget, fit tilts, freeze them, score fresh draws, and judge the result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ...messages import UsageError, require_count, require_positive
from ...model.probe import CLEAN_PASSES
from ...model.problem import Problem
from ...questions.qnorm import QNorm
from ...questions.question import Outcome
from ..gradient_free import score as gradient_free
from ..method import Draws, TrainingMethod
from ..pgd import ascend, ascended_draw
from .doubt import headroom
from .fit import Findings, Search, one_tilt
from .plan import Plan, make_plan, pilot_draws, training_plan, with_more_scoring
from .rounds import until_settled
from .score import anneal, importance_sample

LEAST_BUDGET = 5  # to measure; training needs 2
LEAST_Q = 1e-3  # below this, dividing by q magnifies the rounding of a tilt's density
STEEPEST_Q = 1e4  # the search for the worst case runs at this q
MOST_HEADROOM, MOST_STDERR = 0.1, 0.05  # past these, in units of log Z_q, an example is flagged
RACE_BUDGET = 30  # in training, a race between the rival classes is worth its passes from here
PASSES_PER_DRAW = 10  # in training, a draw also needs the weights' gradient, and memory for it


@dataclass(frozen=True, repr=False)
class Adaptive(TrainingMethod):
    """Finds where the loss is large, then measures Z_q there with unbiased weights.

    Attributes:
        budget: The most passes for each example and each q. A forward alone is half a pass.
        tolerance: If given, each example gets rounds of growing size, and stops once a round
            changes its log Z_q by no more than this. One that spends the budget first is flagged.
    """

    budget: int = 200
    tolerance: float | None = None

    has_stderr = True

    def __post_init__(self) -> None:
        require_count("budget", self.budget, 2)
        if self.tolerance is not None:
            require_positive("tolerance", self.tolerance)

    def __repr__(self) -> str:
        tolerance = "" if self.tolerance is None else f", tolerance={self.tolerance!r}"
        return f"Adaptive(budget={self.budget!r}{tolerance})"

    def passes(self, questions: int, uses_gradient: bool) -> float:
        return questions * self.budget

    def advice(self) -> dict[str, str]:
        remedy = f"raise the budget, as in {Adaptive(5 * self.budget, self.tolerance)}"
        return {
            "rising": f"were still rising, so they may read low: {remedy}",
            "disagree": f"have draws or chains that disagree: {remedy}",
        }

    def refuse_tolerance(self, user: str) -> None:
        if self.tolerance is not None:
            raise UsageError(
                f"tolerance= is for ps_hmc and ps_mh. {user} spends a fixed budget: use "
                f"{Adaptive(self.budget)}"
            )

    def run(self, problem: Problem, questions: Sequence[QNorm]) -> list[Outcome]:
        ordered = sorted(set(questions), key=lambda question: question.temperature)
        if problem.uses_gradient:
            require_tiltable(ordered[0].temperature)
        if self.tolerance is not None:
            answers = in_rounds(problem, ordered, self.budget, self.tolerance)
        elif problem.uses_gradient:
            answers = by_tilts(problem, ordered, self.budget)
        else:
            answers = gradient_free.answer(problem, ordered, 2 * (self.budget - CLEAN_PASSES))
        outcomes = dict(zip(ordered, answers, strict=True))
        raise_flags(list(outcomes.values()), self.tolerance or 0)
        return [outcomes[question] for question in questions]

    def training_draws(self, problem: Problem, question: QNorm) -> Draws:
        if not problem.uses_gradient:
            return gradient_free.pick_by_loss(problem, question, 2 * (self.budget - 1))
        if not question.is_mean:
            return Draws.unweighted(ascended_draw(problem, self.budget - 1))
        q, count = question.temperature, max(1, self.budget // PASSES_PER_DRAW)
        require_tiltable(q)
        if self.budget < RACE_BUDGET:
            mixture = one_tilt(problem, q, steps=self.budget - count)
        else:
            search = Search(problem, pilot_draws(self.budget))
            mixture = search.run(q, training_plan(self.budget, q, *search.extent)).mixture
        point = torch.arange(count, device=problem.device).repeat(len(problem), 1)
        component = mixture.allot(problem.streams.take(1), point, count)
        points = mixture.draw(component, problem.streams.take(count), torch.zeros_like(point), 1)
        return Draws(problem.inputs_at(points), mixture.log_density(points).to(points))


def raise_flags(outcomes: Sequence[Outcome], tolerance: float) -> None:
    """For outcomes in rising order of q. Z_q never falls as q grows, which is one more sign."""
    proven = torch.full_like(outcomes[0].log_value, -math.inf)
    for outcome in outcomes:
        if "headroom" not in outcome.diagnostics:
            continue
        assert outcome.stderr is not None
        room = outcome.diagnostics["headroom"].fmax(proven - outcome.log_value)
        outcome.diagnostics["headroom"], ran_out = room, outcome.flags.get("rising", False)
        outcome.flags["rising"] = (room > max(MOST_HEADROOM, tolerance)) | ran_out
        outcome.flags["disagree"] = outcome.stderr > max(MOST_STDERR, tolerance)
        proven = proven.fmax(outcome.log_value - 2 * outcome.stderr)


def by_tilts(problem: Problem, questions: Sequence[QNorm], budget: int) -> Iterator[Outcome]:
    search = new_search(problem, budget)
    for question in questions:
        admit_clean(problem, question)
        outcome = Tilted.fit(search, question, budget).score(problem)
        if not question.is_mean:  # one search gives no sign of how far the worst case is
            del outcome.diagnostics["headroom"]
        yield outcome


def in_rounds(
    problem: Problem, questions: Sequence[QNorm], budget: int, tolerance: float
) -> Iterator[Outcome]:
    checked, passes = problem.meter.passes, budget - CLEAN_PASSES
    for question in questions:
        if problem.uses_gradient:
            admit_clean(problem, question)
            found = until_settled(problem, question, Tilted.afresh, passes, tolerance)
        else:
            found = until_settled(problem, question, gradient_free.search, passes, tolerance)
        outcome, outcome.flags["rising"] = found
        outcome.diagnostics["passes"] += checked  # the first question pays for the model's check
        checked = 0
        yield outcome


def new_search(problem: Problem, budget: int) -> Search:
    return Search(problem, pilot_draws(budget, problem.region.new_points(0).shape[2]))


def admit_clean(problem: Problem, question: QNorm) -> None:
    """The clean input may be the worst case, but no parameters of a transform need give it."""
    if not question.is_mean and (climb := problem.for_ascent()).region.points_are_inputs:
        climb.remember_clean()


@dataclass(frozen=True)
class Tilted:
    """What a search with gradients has frozen for one question."""

    question: QNorm
    plan: Plan
    findings: Findings
    spare: int = 0  # passes outside the plan that `score` may use

    @classmethod
    def fit(
        cls, search: Search, question: QNorm, budget: int, earlier: "Tilted | None" = None
    ) -> "Tilted":
        plan = make_plan(budget, question.temperature, *search.extent)
        champion = earlier.findings.leader if earlier else None
        if not question.is_mean:  # any pass may be the result, so none is only a search
            return cls(question, plan, search.run(STEEPEST_Q, plan, champion))
        with search.problem.searching():
            return cls(
                question, plan, search.run(question.temperature, plan, champion, is_judged=True)
            )

    @classmethod
    def afresh(
        cls, problem: Problem, question: QNorm, passes: int, spare: int, earlier: "Tilted | None"
    ) -> "Tilted":
        """A round of a tolerance: new starts, which race the leader of the round before."""
        budget = passes + CLEAN_PASSES
        search = new_search(problem, budget)
        return replace(cls.fit(search, question, budget, earlier), spare=spare)

    def score(self, problem: Problem) -> Outcome:
        return self._weigh(problem, self._final_plan())

    def trial(self, problem: Problem) -> Outcome:
        return self._weigh(problem, self.plan, self.plan.scoring / self._final_plan().scoring)

    def _final_plan(self) -> Plan:
        size = self.findings.mixture.tilts.shape[2]
        return with_more_scoring(self.plan, self.spare, self.question.temperature, size)

    def _weigh(self, problem: Problem, plan: Plan, share: float = 1) -> Outcome:
        """The stderr and headroom are those of a scoring of which `plan`'s is this share."""
        question, findings = self.question, self.findings
        q = question.temperature
        if not question.is_mean:
            climb = problem.for_ascent()
            last = climb(ascend(climb, climb.worst_point(), int(plan.scoring - 0.5)))
            outcome = question.pool(problem, last.log_loss)
            outcome.diagnostics["headroom"] = torch.zeros_like(outcome.log_value)
            return outcome
        if plan.chains:
            outcome = anneal(problem, question, findings, plan)
        else:
            draws = int(2 * plan.scoring)
            estimates = importance_sample(problem, question, findings.mixture, draws)
            outcome = question.pool(problem, estimates)
        if share < 1 and outcome.stderr is not None:
            outcome.stderr *= share**0.5
        assert findings.evidence
        signs = findings.evidence, findings.level, findings.spread
        outcome.diagnostics["headroom"] = headroom(*signs, self._final_plan(), q, outcome.log_value)
        return outcome


def require_tiltable(q: float) -> None:
    if q < LEAST_Q:
        raise UsageError(
            f"q={q:g} is below {LEAST_Q:g}, the least that Adaptive can weigh with gradients. "
            f"Z_q is already the geometric mean there: use q={LEAST_Q:g}, or plain draws"
        )
