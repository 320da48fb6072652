"""`Adaptive`: plan the budget, fit tilts, freeze them, score fresh draws, and judge the result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...messages import UsageError, require_count
from ...model.probe import CLEAN_PASSES
from ...model.problem import Problem
from ...questions.qnorm import QNorm
from ...questions.question import Outcome
from ..gradient_free import score as gradient_free
from ..method import Draws, TrainingMethod
from ..pgd import ascend, ascended_draw
from ..tilts import margin_of
from .fit import FEW_DIMENSIONS, Findings, Plan, Search, finite_mean, one_tilt
from .score import anneal, clip, importance_sample

LEAST_BUDGET = 5  # to measure; training needs 2
LEAST_Q = 1e-3  # below this, dividing by q magnifies the rounding of a tilt's density
GENTLE_Q = 3  # up to here the weights vary little, and forwards alone are the best buy
MILD_Q = 30  # up to here the leading classes are the obvious ones, and the weights need the passes
STEEPEST_Q = 1e4  # the search for the worst case runs at this q
FIELD, SEMIFINALISTS = 9, 3  # candidates that are fitted side by side
LARGE_INPUT = 4096  # past this many coordinates the climb is long
MOST_HEADROOM, MOST_STDERR = 0.1, 0.25  # past these, in units of log Z_q, an example is flagged
# What the height climbed, a close runner-up and losses above the estimate each add to the headroom.
CLIMB_WEIGHT, CLOSENESS_WEIGHT, OVERHANG_WEIGHT, CLOSE = 0.1, 2.9, 0.16, 0.2
RACE_BUDGET = 30  # in training, a race between the rival classes is worth its passes from here
PASSES_PER_DRAW = 10  # in training, a draw also needs the weights' gradient, and memory for it


@dataclass(frozen=True)
class Adaptive(TrainingMethod):
    """Finds where the loss is large, then measures Z_q there with unbiased weights.

    Attributes:
        budget: The most passes for each example and each q. A forward alone is half a pass.
    """

    budget: int = 200

    has_stderr = True

    def __post_init__(self) -> None:
        require_count("budget", self.budget, 2)

    def passes(self, questions: int, uses_gradient: bool) -> float:
        return questions * self.budget

    def advice(self) -> dict[str, str]:
        remedy = f"raise the budget, as in Adaptive(budget={5 * self.budget})"
        return {
            "rising": f"were still rising, so they may read low: {remedy}",
            "disagree": f"have draws or chains that disagree: {remedy}",
        }

    def run(self, problem: Problem, questions: Sequence[QNorm]) -> list[Outcome]:
        ordered = sorted(set(questions), key=lambda question: question.temperature)
        if problem.uses_gradient:
            answers = by_tilts(problem, ordered, self.budget)
        else:
            answers = gradient_free.answer(problem, ordered, 2 * (self.budget - CLEAN_PASSES))
        outcomes = {}
        for question, (outcome, room) in zip(ordered, answers, strict=True):
            if room is not None:
                assert outcome.stderr is not None
                outcome.flags["rising"] = room > MOST_HEADROOM
                outcome.flags["disagree"] = outcome.stderr > MOST_STDERR
                outcome.diagnostics["headroom"] = room
            outcomes[question] = outcome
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
            mixture = search.run(q, make_plan(self.budget, q, *search.extent)).mixture
        point = torch.arange(count, device=problem.device).repeat(len(problem), 1)
        component = mixture.allot(problem.streams.take(1), point, count)
        points = mixture.draw(component, problem.streams.take(count), torch.zeros_like(point), 1)
        return Draws(problem.inputs_at(points), mixture.log_density(points).to(points))


def by_tilts(
    problem: Problem, questions: Sequence[QNorm], budget: int
) -> Iterator[tuple[Outcome, Tensor | None]]:
    """For questions in rising order: each outcome, and its headroom."""
    require_tiltable(questions[0].temperature)
    search = Search(problem, pilot_draws(budget))
    # What smaller q have shown log Z_q to reach, since it never falls as q grows.
    proven = torch.full_like(problem.worst.log_loss, -math.inf)
    for question in questions:
        q, diagnostics = question.temperature, {}
        plan = make_plan(budget, q, *search.extent)
        if not question.is_mean:  # any pass may be the result, so none is only a search
            search.run(STEEPEST_Q, plan)
            climb = problem.for_ascent()
            if climb.region.points_are_inputs:  # no parameters need give a transform's clean input
                climb.remember_clean()
            last = climb(ascend(climb, climb.worst_point(), int(plan.scoring - 0.5)))
            yield question.pool(problem, last.log_loss), None
            continue

        with problem.searching():
            findings = search.run(q, plan)
        if plan.anneal:
            estimates, diagnostics["acceptance"] = anneal(problem, findings, q, int(plan.scoring))
        else:
            estimates = importance_sample(
                problem, question, findings.mixture, int(2 * plan.scoring)
            )
        outcome = question.pool(problem, estimates)
        outcome.diagnostics |= diagnostics
        value, stderr = outcome.log_value, outcome.stderr
        assert stderr is not None
        yield (
            outcome,
            headroom(findings, plan, q, value, problem.worst.log_loss).fmax(proven - value),
        )
        proven = proven.fmax(value - 2 * stderr)


def require_tiltable(q: float) -> None:
    if q < LEAST_Q:
        raise UsageError(
            f"q={q:g} is below {LEAST_Q:g}, the least that Adaptive can weigh with gradients. "
            f"Z_q is already the geometric mean there: use q={LEAST_Q:g}, or plain draws"
        )


def pilot_draws(budget: int) -> int:
    """How many plain draws rank the classes and give the candidates their starts."""
    return clip(budget // 12, 2, 24)


def make_plan(budget: int, q: float, rivals: int, size: int) -> Plan:
    """How the budget is spent. It depends on no example, so batching cannot change a result."""
    passes = budget - CLEAN_PASSES - pilot_draws(budget) / 2
    if q <= GENTLE_Q:
        steps = clip(passes * 0.08, 1, 100)
        return Plan(0, 1, 0, 1, 0, 1, steps, passes - steps, anneal=False)

    # A small budget goes mostly on the search, whose needs then grow slowly.
    mild = q <= MILD_Q
    most = passes * (0.75 if mild else 0.88)
    search = min(most, 8 * passes**0.5)
    field = clip(min(search * (0.2 if mild else 0.4), max(2 * rivals, 4)), 1, FIELD)
    heats = clip(min(search / 45, -(-rivals // FIELD)), 1, 8)
    heat_steps = clip(search * 0.33 / (heats * FIELD), 1, 12)
    left = search - heats * field * heat_steps
    semifinalists = min(SEMIFINALISTS, field)
    semifinal_steps = clip(min(left * 0.45, 6 + left * 0.2) / semifinalists, 0, 30)
    left -= semifinalists * semifinal_steps
    # On large images the climb is long, and only long chains gain more from a pass than it does.
    stretch = 1 if mild or passes - search >= 250 else max(1, (size / LARGE_INPUT) ** 0.3)
    finalists = clip(1 + left / (40 * stretch), 1, semifinalists)
    extra = min(most, search * stretch) - search
    final_steps = clip((left + extra) / finalists, 1, int(150 * stretch))
    scoring = passes - (search - left) - finalists * final_steps
    # Short chains do worse than the plain draws that their passes would buy.
    anneal = scoring >= (400 if mild else 60) and size > FEW_DIMENSIONS
    return Plan(
        heats,
        field,
        heat_steps,
        semifinalists,
        semifinal_steps,
        finalists,
        final_steps,
        scoring,
        anneal,
    )


def headroom(findings: Findings, plan: Plan, q: float, log_value: Tensor, worst: Tensor) -> Tensor:
    """A guess at how much a longer search would add to log Z_q. It only ever sets a flag.

    On a rough target a short fit leaves part of its climb undone, may drop a close runner-up too
    soon, and misses more the further the losses it met lie above the estimate. The weights were
    fitted on the standard MNIST network at a budget of 30.
    """
    margin, slope = margin_of(log_value)
    start, _ = margin_of(finite_mean(findings.plain_log_loss.T))
    climb = (slope * (margin - start)).nan_to_num(0, 0, 0).clamp_min(0)
    closeness = (findings.runner_up - log_value + CLOSE).nan_to_num(0, 0, 0).clamp_min(0)
    overhang = (worst - log_value).nan_to_num(0, 0, 0)
    signs = CLIMB_WEIGHT * climb + CLOSENESS_WEIGHT * closeness + OVERHANG_WEIGHT * overhang
    roughness = (q * findings.spread / 2).clamp_max(1)
    return findings.rise + roughness * signs / (plan.finalists * plan.final_steps)
