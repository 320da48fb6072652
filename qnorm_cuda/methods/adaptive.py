"""`Adaptive`, the default method for Z_q. docs/method.md has the maths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ..messages import UsageError, require_count, require_positive
from ..model.probe import CLEAN_PASSES
from ..model.problem import Problem
from ..questions.qnorm import QNorm
from ..questions.question import Outcome
from . import gradient_free
from .method import Draws, TrainingMethod
from .norms import Tilted
from .pgd import ascended_draw
from .plan import scouts_for
from .proposals import Mixture
from .rules.starts import Scouts
from .rules.tilting import RATE_DELAY, TiltFit
from .tolerance import until_settled

LEAST_BUDGET = 5  # to measure; training needs 2
LEAST_Q = 1e-3  # below this, dividing by q magnifies the rounding of a tilt's density
MOST_HEADROOM = 0.1  # in log Z_q. Past it, or past half of it in stderr, an example is flagged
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
            answers = gradient_free.answer(problem, ordered, self.budget - CLEAN_PASSES)
        outcomes = dict(zip(ordered, answers, strict=True))
        raise_flags(list(outcomes.values()), self.tolerance or 0)
        return [outcomes[question] for question in questions]

    def training_draws(self, problem: Problem, question: QNorm) -> Draws:
        if not problem.uses_gradient:
            return gradient_free.pick_by_loss(problem, question, 2 * (self.budget - 1))
        if not question.is_mean:
            return Draws.unweighted(ascended_draw(problem, self.budget - 1))
        require_tiltable(question.temperature)
        count = max(1, self.budget // PASSES_PER_DRAW)
        if count < 3:  # too few draws to share among several modes
            mixture = one_tilt(problem, question.temperature, steps=self.budget - count)
        else:
            mixture = tilted(problem, question, self.budget - CLEAN_PASSES).frozen.mixture(problem)
        component, counter = mixture.allotted(problem, count)
        points = mixture.draw(component, counter, torch.zeros_like(component), 1)
        return Draws(problem.inputs_at(points), mixture.log_density(points).to(points))


def scouted(problem: Problem, passes: float) -> tuple[Scouts, float]:
    """Also the passes that they leave."""
    draws = scouts_for(passes, problem.region.coordinates)
    return Scouts(problem, draws), passes - draws / 2


def tilted(problem: Problem, question: QNorm, passes: int, earlier: Tilted | None = None) -> Tilted:
    """A search with scouts of its own."""
    scouts, left = scouted(problem, passes)
    return Tilted.find(scouts, question, left, earlier)


def by_tilts(problem: Problem, questions: Sequence[QNorm], budget: int) -> Iterator[Outcome]:
    """Each q takes over the best tilt of the one before, and so needs a little less."""
    (scouts, passes), found = scouted(problem, budget - CLEAN_PASSES), None
    for question in questions:
        admit_clean(problem, question)
        found = Tilted.find(scouts, question, passes - passes // 30 * bool(found), found)
        outcome = found.score(problem, found.scoring)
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
            found = until_settled(problem, question, tilted, passes, tolerance)
        else:
            found = until_settled(problem, question, gradient_free.walked, passes, tolerance)
        outcome, outcome.flags["rising"] = found
        outcome.diagnostics["passes"] += checked  # the first question pays for the model's check
        checked = 0
        yield outcome


def raise_flags(outcomes: Sequence[Outcome], tolerance: float) -> None:
    """For outcomes in rising order of q. Z_q never falls as q grows, which is one more sign."""
    proven = None
    for outcome in (each for each in outcomes if "headroom" in each.diagnostics):
        room = outcome.diagnostics["headroom"]
        room = room if proven is None else room.fmax(proven - outcome.log_value)
        assert outcome.stderr is not None
        outcome.diagnostics["headroom"], is_rising = room, room > max(MOST_HEADROOM, tolerance)
        outcome.flags["rising"] = is_rising | outcome.flags["rising"] if tolerance else is_rising
        outcome.flags["disagree"] = outcome.stderr > max(MOST_HEADROOM / 2, tolerance)
        least = outcome.log_value.sub(outcome.stderr, alpha=2)
        proven = least if proven is None else proven.fmax(least)


def one_tilt(problem: Problem, q: float, steps: int) -> Mixture:
    """A fit with no search, for the few passes that a training step has."""
    start, power = problem.region.new_points(1).zero_(), problem.x.new_full((len(problem), 1), q)
    # On a robust network, a short fit gains from the gentler steps of an older one.
    fit = TiltFit(problem, start, power, RATE_DELAY, steps).run()
    return Mixture(problem.region, fit.state.tilt, torch.ones_like(power, dtype=torch.float64))


def admit_clean(problem: Problem, question: QNorm) -> None:
    """The clean input may be the worst case, but no parameters of a transform need give it."""
    if not question.is_mean and (climb := problem.for_ascent()).region.points_are_inputs:
        climb.remember_clean()


def require_tiltable(q: float) -> None:
    if q < LEAST_Q:
        raise UsageError(
            f"q={q:g} is below {LEAST_Q:g}, the least that Adaptive can weigh with gradients. "
            f"Z_q is already the geometric mean there: use q={LEAST_Q:g}, or plain draws"
        )
