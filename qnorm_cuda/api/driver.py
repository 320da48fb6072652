"""What every estimator does around its method: open each batch, run it, gather, and warn."""

import contextlib
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..messages import warn
from ..methods.method import Method
from ..methods.monte_carlo import MonteCarlo
from ..model.model import Forward
from ..model.probe import CLEAN_PASSES, FOLLOW_UP_PASSES, RANDOM
from ..model.problem import Problem
from ..model.shortcuts import check_shortcuts
from ..model.trees import map_tensors
from ..perturbations.region import Perturbation
from ..questions.qnorm import QNorm, q_norm
from ..questions.question import Outcome, Question
from .arguments import Options, read_examples, read_options, require_suited
from .estimate import Estimate
from .progress import progress_bar
from .session import Session

UNRECORDED = ("index", "extra", "progress")
NAN_ADVICE = "had a NaN loss somewhere, so their value is NaN"
NAN_FAILS = "had a NaN loss somewhere; such inputs were counted as failures"
NO_GRADIENT_ADVICE = (
    "had an input gradient that was zero or not finite, or mere noise, though their loss is not "
    "constant, so a search that found nothing shows nothing. A sign, JPEG, a flat loss, ripples "
    "and torch.where over sqrt all do this. Give that step a straight-through estimator, as in "
    "x + (f(x) - x).detach(), or use a method that needs no gradient: mc, or ps_mh"
)

Figures = dict[str, Any]  # a batch's `outcomes`, and some fields of an `Estimate`


class Request(NamedTuple):
    """The three choices that make an estimate, and how the user stated them."""

    estimator: str
    perturbation: Perturbation
    asked: float | tuple[float, ...] | Question  # q, or a question that has none
    method: Method[Any]
    settings: dict[str, Any]  # the estimator's own arguments, `bounds` among them
    uses_gradient: bool = False
    least_budget: int = 0  # of a method that has a budget


def estimate(request: Request, model: Forward, x: Tensor, y: Tensor, given: Options) -> Estimate:
    (x, y), options = read_examples(x, y), read_options(request.estimator, given)
    name, noise, asked, method, settings, uses_gradient, _ = request
    settings = settings | {k: v for k, v in options.items() if k not in UNRECORDED}
    q = None if isinstance(asked, Question) else asked
    each = asked if isinstance(asked, tuple) else [asked]
    questions = [one if isinstance(one, Question) else q_norm(one) for one in each]
    require_suited(noise, q, method, uses_gradient)
    method.check(uses_gradient)
    check_shortcuts(options["compile"], options["precision"])
    if options["precision"] != "full" and not method.searches:
        warn("This method scores every pass, so precision= changes nothing: leave it out.")
        options["precision"] = "full"
    session = Session(model, x, y, noise, settings["bounds"], options)
    if isinstance(method, MonteCarlo) or settings.get("repeats", 1) > 1:
        session.tolerated = [RANDOM]  # they average over the model's own noise too
    passes, checked = 0.0, 0.0

    def measure(examples: slice) -> Figures:
        nonlocal passes, checked
        problem = session.open(examples, uses_gradient)
        # Only the first batch gets the whole check, but every batch must get the same plan.
        checked = max(checked, problem.meter.passes - (len(x) == 1) / 2)
        outcomes = after_check(request, len(questions), checked).run(problem, questions)
        passes += problem.meter.passes * len(problem)
        return figures_of(problem, outcomes, questions[0])

    with session.model.sampling(), contextlib.ExitStack() as stack:
        if options["progress"]:
            total = method.passes(len(questions), uses_gradient) * len(x)
            bar = progress_bar(desc=name, total=total, unit=" passes", unit_scale=True)
            session.report = stack.enter_context(bar).update
        batches = session.model.batching.each(len(x), measure)
        if options["progress"]:
            bar.total = bar.n  # a budget is a limit, and may not all be spent
        batches = batches or [no_figures(session, method, len(questions))]
        figures = map_tensors(lambda *parts: torch.cat(parts), *batches)
        outcomes, graphs = figures.pop("outcomes"), session.model.graphs
        result = Estimate(
            estimator=name,
            q=q,
            **vars(stacked(outcomes) if isinstance(q, tuple) else outcomes[0]),
            **figures,
            passes=passes / max(1, len(x)),
            backend=session.backend,
            noise=noise.summary(settings["bounds"]),
            settings=settings | {"graphs": bool(graphs and graphs.were_used), "seed": session.seed},
        )
    if not result.flagged.any():
        return result
    nan_advice = NAN_ADVICE if questions[0].is_loss else NAN_FAILS
    warn_of_flags(result, {"nan": nan_advice} | method.advice())
    warn_of_flags(result, {"no_gradient": NO_GRADIENT_ADVICE})  # apart, so that no filter hides it
    return withhold(result, questions[0])


def after_check(request: Request, questions: int, checked: float) -> Method[Any]:
    """The method, less what the check of an odd model took, down to its least budget.

    It gives up the same for any usual follow-up, so that its plan does not depend on the batch.
    """
    method: Any = request.method
    if not request.least_budget or checked <= CLEAN_PASSES + 0.5:
        return method
    unit = method.passes(questions, request.uses_gradient) / method.budget
    taken = math.ceil(max(checked - CLEAN_PASSES, FOLLOW_UP_PASSES) / unit)
    return replace(method, budget=max(request.least_budget, method.budget - taken))


def figures_of(problem: Problem, outcomes: list[Outcome], kind: Question) -> Figures:
    problem.task.check_losses()
    worst = problem.worst.log_loss
    for outcome in outcomes:
        if kind.is_loss:  # a probability stays in float64, since it can be far below 1e-38
            # An infinite loss anywhere makes every norm infinite, whichever draw met it.
            outcome.log_value = outcome.log_value.to(worst).masked_fill(worst == math.inf, math.inf)
            outcome.stderr = None if outcome.stderr is None else outcome.stderr.to(worst)
        outcome.flags["nan"] = problem.worst.saw_nan
        if problem.uses_gradient and "no_gradient" not in outcome.flags:
            outcome.flags["no_gradient"] = problem.lacks_gradient()
    assert problem.clean
    return {
        "outcomes": outcomes,
        "clean_loss": problem.clean.log_loss[:, 0].exp(),
        "worst_loss": worst.exp(),
        "worst_input": problem.worst_input(),
        "worst_transform": problem.region.describe(problem.worst.point),
    }


def no_figures(session: Session, method: Method[Any], questions: int) -> Figures:
    x = session.x.to(session.model.device, session.model.dtype)
    none = x.new_empty(0)
    outcomes = [Outcome(none, none if method.has_stderr else None, {"nan": none.bool()})]
    losses = {"clean_loss": none, "worst_loss": none}
    return {"outcomes": outcomes * questions, **losses, "worst_input": x, "worst_transform": {}}


def stacked(outcomes: list[Outcome]) -> Outcome:
    """Along a new first dimension. A name that some question lacks is False or NaN there."""

    def stack(each: list[dict[str, Any]]) -> dict[str, Any]:
        known = {name: t for named in each for name, t in named.items() if isinstance(t, Tensor)}
        return {
            name: torch.stack([blank(like) if (t := n.get(name)) is None else t for n in each])
            for name, like in known.items()
        }

    def blank(like: Tensor) -> Tensor:
        return torch.full_like(like, math.nan if like.is_floating_point() else 0)

    return Outcome(
        **stack([vars(outcome) for outcome in outcomes]),
        flags=stack([outcome.flags for outcome in outcomes]),
        diagnostics=stack([outcome.diagnostics for outcome in outcomes]),
    )


def withhold(result: Estimate, kind: Question) -> Estimate:
    """Puts NaN in place of the values that cannot be right."""
    is_unknown = result.flags["nan"] & kind.is_loss  # for a chance, NaN is a failure
    if (is_unreached := result.flags.get("no_gradient")) is not None:
        # The attack and the tails go on by forwards, and what those reach stands.
        if result.estimator == "attack":
            is_unreached = is_unreached & result.diagnostics["robust"]
        elif not isinstance(kind, QNorm):
            is_unreached = is_unreached & (result.log_value == -math.inf)
        is_unknown = is_unknown | is_unreached
    if not is_unknown.any():
        return result
    measured = {"withheld_log_value": result.log_value.where(is_unknown, math.nan)}
    return replace(
        result,
        log_value=result.log_value.masked_fill(is_unknown, math.nan),
        stderr=None if result.stderr is None else result.stderr.masked_fill(is_unknown, math.nan),
        worst_loss=result.worst_loss.masked_fill(torch.atleast_2d(is_unknown).any(0), math.nan),
        diagnostics=result.diagnostics | measured,
    )


def warn_of_flags(result: Estimate, advice: dict[str, str]) -> None:
    sentences = []
    for name, flag in result.flags.items():
        if name in advice and (count := int(torch.atleast_2d(flag.cpu()).any(0).sum())):
            total = flag.shape[-1]
            sentences.append(f"{count} of {total} examples {advice[name]} (flags[{name!r}]).")
    if sentences:
        warn(f"{result.estimator}: {' '.join(sentences)}", kind="flags")
