"""Projected gradient ascent: the worst case, q = inf."""

import math
from dataclasses import replace
from typing import Literal, Unpack

import torch
from torch import Tensor

from ..messages import require_choice, require_whole
from ..ops.box import pgd_step
from ..ops.random import Streams
from ..perturbations.bounds import Bounds, PerChannel
from ..perturbations.box import DEFAULT_EPS, Ball, Box
from ..samplers.ascent import Ascent
from ..target.evaluator import Answer
from ..target.model import Model
from ..target.record import Hits
from ..target.target import CLEAN_PASSES, Target
from .arguments import Options, read_examples, refuse_perturbation
from .driver import Algorithm, estimate
from .estimate import Estimate
from .outcome import Outcome

Variant = Literal["projected", "released"]

REACH = 2.5  # all the steps together cover this many eps


def pgd(
    model: Model,
    x: Tensor,
    y: Tensor,
    *,
    eps: PerChannel = DEFAULT_EPS,
    steps: int = 100,
    restarts: int = 1,
    variant: Variant = "projected",
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """The largest loss at any iterate of projected sign ascent from random starts.

    `robust_accuracy` is the share of examples that are classified right at x and at every iterate.
    `variant="released"` is the weaker attack behind the paper's figures, for comparison with them
    alone. Takes the arguments that `ps_hmc` describes.
    """
    refuse_perturbation("pgd", options)
    x, y = read_examples(x, y)
    require_whole("steps", steps, 1)
    require_whole("restarts", restarts, 1)
    require_choice("variant", variant, tuple(VARIANTS))
    own = {"steps": steps, "restarts": restarts, "variant": variant}
    algorithm = Algorithm(
        name="pgd",
        q=math.inf,
        around=Ball(eps, bounds, x).around,
        run=lambda target, box, streams: [VARIANTS[variant](target, box, streams, steps, restarts)],
        passes=CLEAN_PASSES + restarts * (steps + 0.5),
        settings={"eps": eps, "bounds": bounds, **own},
    )
    return estimate(algorithm, model, x, y, options)


def attack(target: Target, box: Box, streams: Streams, steps: int, restarts: int) -> Outcome:
    target.remember_clean()
    verdicts = [always_right(target, target.clean)]
    for stack in target.boundary.batching.stacks(restarts, len(target.x)):
        with target.searching() as rough:
            hits = None if rough else target.hits(stack)
            last = ascend(target, box, box.draw(streams.take(stack)), steps, hits)
        verdicts.append(always_right(target, target.forward(last), hits, steps if hits else 0))
        if rough:
            verdicts.append(always_right(target, target.forward(rough.point[:, None])))
    return outcome_of(target, verdicts)


def released_attack(
    target: Target, box: Box, streams: Streams, steps: int, restarts: int
) -> Outcome:
    """The authors' code: the model sees a clamped point, but the point itself is not projected.

    A pixel that leaves the bounds gets no gradient and stays there. Only last iterates count, and
    they reach the model unclamped.
    """
    ball, verdicts = replace(box, lower=target.x - box.eps, upper=target.x + box.eps), []
    for stack in target.boundary.batching.stacks(restarts, len(target.x)):
        with target.searching():
            evaluate = target.evaluator(stack, differentiate=True, remember=False)
        ascent = Ascent(evaluate, ball.draw(streams.take(stack)), ball, box.eps * (REACH / steps))
        target.repeat(Ascent.step_as_released, ascent, steps)
        verdicts.append(always_right(target, target.forward(ascent.position)))
    return outcome_of(target, verdicts)


VARIANTS = {"projected": attack, "released": released_attack}


def always_right(
    target: Target, last: Answer, hits: Hits | None = None, earlier: int = 0
) -> Tensor | None:
    """(B,): whether a classifier was right at `last`, and at the earlier points in `hits`."""
    if not (hits := hits or target.hits(last.logits.shape[1])):
        return None
    hits.add(last.logits)
    return (hits.count == earlier + 1).all(1)


def outcome_of(target: Target, verdicts: list[Tensor | None]) -> Outcome:
    known = [verdict for verdict in verdicts if verdict is not None]
    diagnostics = {"robust": torch.stack(known).all(0)} if known else {}
    return Outcome(target.worst.log_loss.clone(), diagnostics=diagnostics)


def ascend(
    target: Target, box: Box, position: Tensor, steps: int, hits: Hits | None = None
) -> Tensor:
    """Sign steps from (B, K, D) starts. Returns the last iterate, which the model has not seen."""
    if not steps:
        return position
    inner = box.inside_bounds(target.boundary.model.input_dtype)
    evaluate = target.evaluator(position.shape[1], differentiate=True)
    ascent = Ascent(evaluate, position, inner, box.eps * (REACH / steps), hits)
    target.repeat(Ascent.step, ascent, steps - 1)
    gradient = ascent.look()
    # Whatever was held back from a bound now goes all the way.
    for held, bound in ((inner.lower, box.lower), (inner.upper, box.upper)):
        position = torch.where(position == held[:, None], bound[:, None], position)
    pgd_step(box.backend, position, gradient, box.lower, box.upper, ascent.stride)
    return position
