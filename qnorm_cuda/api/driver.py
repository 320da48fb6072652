"""What every estimator does around its method: open each batch, run it, gather, and warn."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..messages import warn
from ..methods.method import Method
from ..methods.monte_carlo import MonteCarlo
from ..model.model import Forward, check_shortcuts
from ..model.probe import RANDOM
from ..model.problem import Problem
from ..perturbations.region import Perturbation
from ..questions.qnorm import QNorm, q_norm
from ..questions.question import Outcome, Question
from .arguments import Options, read_examples, read_options, require_suited
from .estimate import Estimate
from .progress import progress_bar
from .session import Session

NAN_ADVICE = "had a NaN loss somewhere, so their value is NaN"
NAN_FAILS = "had a NaN loss somewhere; such inputs were counted as failures"
NO_GRADIENT_ADVICE = (
    "had an input gradient that was zero or not finite, or mere noise, though their loss is not "
    "constant, so a search that found nothing shows nothing. A sign, JPEG, a flat loss, ripples "
    "and torch.where over sqrt all do this. Give that step a straight-through estimator, as in "
    "x + (f(x) - x).detach(), or use a method that needs no gradient: mc, or ps_mh"
)

Named = dict[str, Tensor]


class Request(NamedTuple):
    """The three choices that make an estimate, and how the user stated them."""

    estimator: str
    perturbation: Perturbation
    asked: float | tuple[float, ...] | Question  # q, or a question that has none
    method: Method[Any]
    settings: dict[str, Any]  # the estimator's own arguments, `bounds` among them
    uses_gradient: bool = False

    @property
    def q(self) -> float | tuple[float, ...] | None:
        return None if isinstance(self.asked, Question) else self.asked

    @property
    def questions(self) -> list[Question]:
        each = self.asked if isinstance(self.asked, tuple) else [self.asked]
        return [asked if isinstance(asked, Question) else q_norm(asked) for asked in each]


class BatchResult(NamedTuple):
    outcomes: list[Outcome]
    losses: Named  # clean_loss, worst_loss and worst_input
    worst_transform: Named
    passes: float


def estimate(request: Request, model: Forward, x: Tensor, y: Tensor, given: Options) -> Estimate:
    (x, y), options = read_examples(x, y), read_options(request.estimator, given)
    settings = request.settings | {
        k: v for k, v in options.items() if k not in ("index", "extra", "progress")
    }
    method, questions, uses_gradient = request.method, request.questions, request.uses_gradient
    require_suited(request.perturbation, request.q, method, uses_gradient)
    method.check(uses_gradient)
    check_shortcuts(options["compile"], options["precision"])
    if options["precision"] != "full" and not method.searches:
        warn("This method scores every pass, so precision= changes nothing: leave it out.")
        options["precision"] = "full"
    session = Session(model, x, y, request.perturbation, request.settings["bounds"], options)
    if isinstance(method, MonteCarlo) or request.settings.get("repeats", 1) > 1:
        session.tolerated = [RANDOM]  # they average over the model's own noise too

    batches, total = [], method.passes(len(questions), uses_gradient) * len(x)
    with session.model.sampling(), progress(session, request, total, options["progress"]):
        for attempt in session.model.batching.attempts(len(x)):
            with attempt as examples:
                problem = session.open(examples, uses_gradient)
                batches.append(finish(problem, method.run(problem, questions), questions[0]))
        graphs = session.model.graphs
        settings |= {"graphs": bool(graphs and graphs.were_used), "seed": session.seed}
        result = gather(request, batches or [no_examples(request, session)], session, settings)
    warn_of_flags(
        result, {"nan": NAN_ADVICE if questions[0].is_loss else NAN_FAILS} | method.advice()
    )
    warn_of_flags(result, {"no_gradient": NO_GRADIENT_ADVICE})  # apart, so that no filter hides it
    return withhold(result, questions[0])


def finish(problem: Problem, outcomes: list[Outcome], kind: Question) -> BatchResult:
    problem.task.check_losses()
    worst = problem.worst.log_loss
    for outcome in outcomes:
        if kind.is_loss:  # a probability stays in float64, since it can be far below 1e-38
            # An infinite loss anywhere makes every norm infinite, whichever draw met it.
            outcome.log_value = outcome.log_value.to(worst).masked_fill(worst == math.inf, math.inf)
            outcome.stderr = None if outcome.stderr is None else outcome.stderr.to(worst)
        outcome.flags["nan"] = problem.worst.saw_nan
        if problem.uses_gradient:
            outcome.flags.setdefault("no_gradient", problem.lacks_gradient())
    assert problem.clean
    losses = {
        "clean_loss": problem.clean.log_loss[:, 0].exp(),
        "worst_loss": worst.exp(),
        "worst_input": problem.worst.point.view(-1, *problem.input_shape),
    }
    return BatchResult(outcomes, losses, problem.worst_transform(), problem.meter.passes)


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


def no_examples(request: Request, session: Session) -> BatchResult:
    x = session.x.to(session.model.device, session.model.dtype)
    none = x.new_empty(0)
    outcome = Outcome(none, none if request.method.has_stderr else None, {"nan": none.bool()})
    losses = {"clean_loss": none, "worst_loss": none, "worst_input": x}
    return BatchResult([outcome] * len(request.questions), losses, {}, 0)


def gather(
    request: Request, batches: list[BatchResult], session: Session, settings: dict[str, Any]
) -> Estimate:
    def join(pick: Callable[[Outcome], Named]) -> Named:
        """One part of every outcome: along the examples, and then along the questions."""
        by_question = zip(*(batch.outcomes for batch in batches), strict=True)
        joined = [concatenate(list(map(pick, each))) for each in by_question]
        return stack(joined) if isinstance(request.q, tuple) else joined[0]

    return Estimate(
        estimator=request.estimator,
        q=request.q,
        **join(lambda outcome: {k: v for k, v in vars(outcome).items() if isinstance(v, Tensor)}),
        flags=join(lambda outcome: outcome.flags),
        diagnostics=join(lambda outcome: outcome.diagnostics),
        **concatenate([batch.losses for batch in batches]),
        worst_transform=concatenate([batch.worst_transform for batch in batches]),
        passes=sum(b.passes * len(b.losses["clean_loss"]) for b in batches)
        / max(1, len(session.x)),
        backend=session.backend,
        noise=request.perturbation.summary(settings["bounds"]),
        settings=settings,
    )


def concatenate(batches: list[Named]) -> Named:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def stack(questions: list[Named]) -> Named:
    """Along a new first dimension. A name that some question lacks is False or NaN there."""
    known = {name: tensor for named in questions for name, tensor in named.items()}
    blanks = {
        n: torch.full_like(t, math.nan if t.is_floating_point() else 0) for n, t in known.items()
    }
    return {n: torch.stack([named.get(n, blanks[n]) for named in questions]) for n in known}


def warn_of_flags(result: Estimate, advice: dict[str, str]) -> None:
    sentences = []
    for name, flag in result.flags.items():
        if name in advice and (count := int(torch.atleast_2d(flag).any(0).sum())):
            total = flag.shape[-1]
            sentences.append(f"{count} of {total} examples {advice[name]} (flags[{name!r}]).")
    if sentences:
        warn(f"{result.estimator}: {' '.join(sentences)}", kind="flags")


@contextlib.contextmanager
def progress(session: Session, request: Request, total: float, shown: bool) -> Iterator[None]:
    if not shown:
        yield
        return
    with progress_bar(desc=request.estimator, total=total, unit=" passes", unit_scale=True) as bar:
        session.report = bar.update
        yield
        bar.total = bar.n  # a budget is a limit, and may not all be spent
