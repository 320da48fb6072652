"""Projected gradient ascent: the worst case, q = inf."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, Unpack

import torch
from torch import Tensor

from ..messages import require_choice, require_whole
from ..ops.box import pgd_step
from ..ops.random import Streams
from ..perturbations.bounds import Bounds, PerChannel
from ..perturbations.box import DEFAULT_EPS, Ball, Box
from ..target.model import Model
from ..target.target import CLEAN_PASSES, Evaluation, Target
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


class Verdict:
    """Whether each example has been classified right at every point that counted."""

    def __init__(self, target: Target) -> None:
        self.target, self.robust = target, target.x.new_ones(len(target.x)).bool()

    def add(self, found: Evaluation) -> Evaluation:
        if self.target.classes is not None:
            self.robust.logical_and_(self.target.correct(found).all(1))
        return found

    def outcome(self) -> Outcome:
        diagnostics = {} if self.target.classes is None else {"robust": self.robust}
        return Outcome(self.target.worst_log_loss.clone(), diagnostics=diagnostics)


def attack(target: Target, box: Box, streams: Streams, steps: int, restarts: int) -> Outcome:
    verdict = Verdict(target)
    verdict.add(target.record(target.x[:, None], target.clean))
    for stack in target.boundary.batching.stacks(restarts, len(target.x)):
        last = ascend(target, box, box.draw(streams.take(stack)), steps, verdict.add)
        verdict.add(target.forward(last))
    return verdict.outcome()


def released_attack(
    target: Target, box: Box, streams: Streams, steps: int, restarts: int
) -> Outcome:
    """The authors' code: the model sees a clamped point, but the point itself is not projected.

    A pixel that leaves the bounds gets no gradient and stays there. Only last iterates count, and
    they reach the model unclamped.
    """
    ball = replace(box, lower=target.x - box.eps, upper=target.x + box.eps)
    verdict, stride = Verdict(target), box.eps * (REACH / steps)
    for stack in target.boundary.batching.stacks(restarts, len(target.x)):
        position = ball.draw(streams.take(stack))
        for _ in range(steps):
            seen = position.clamp(*box.bounds)
            gradient = target.evaluate(seen, differentiate=True).gradient * (seen == position)
            pgd_step(box.backend, position, gradient, ball.lower, ball.upper, stride)
        verdict.add(target.forward(position))
    return verdict.outcome()


VARIANTS = {"projected": attack, "released": released_attack}


def ascend(
    target: Target,
    box: Box,
    position: Tensor,
    steps: int,
    watch: Callable[[Evaluation], Evaluation] = lambda found: found,
) -> Tensor:
    """Sign steps from (B, K, D) starts. Returns the last iterate, which the model has not seen."""
    stride = box.eps * (REACH / max(steps, 1))
    inner = box.inside_bounds(target.boundary.model.input_dtype)
    for step in range(1, steps + 1):
        gradient = watch(target.with_gradient(position)).gradient
        walls = inner if step < steps else box
        if walls is box:  # whatever was held back from a bound now goes all the way
            for held, bound in ((inner.lower, box.lower), (inner.upper, box.upper)):
                position = torch.where(position == held[:, None], bound[:, None], position)
        pgd_step(box.backend, position, gradient, walls.lower, walls.upper, stride)
    return position
