"""Projected gradient ascent: the worst case, q = inf."""

import math
from collections.abc import Callable
from typing import Unpack

import torch
from torch import Tensor

from ..messages import require_whole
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

REACH = 2.5  # all the steps together cover this many eps


def pgd(
    model: Model,
    x: Tensor,
    y: Tensor,
    *,
    eps: PerChannel = DEFAULT_EPS,
    steps: int = 100,
    restarts: int = 1,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """The largest loss at any iterate of projected sign ascent from random starts.

    `robust_accuracy` is the share of examples that are classified right at x and at every iterate.
    Takes the arguments that `ps_hmc` describes.
    """
    refuse_perturbation("pgd", options)
    x, y = read_examples(x, y)
    require_whole("steps", steps, 1)
    require_whole("restarts", restarts, 1)
    algorithm = Algorithm(
        name="pgd",
        q=math.inf,
        around=Ball(eps, bounds, x).around,
        run=lambda target, box, streams: [attack(target, box, streams, steps, restarts)],
        passes=CLEAN_PASSES + restarts * (steps + 0.5),
        settings={"eps": eps, "bounds": bounds, "steps": steps, "restarts": restarts},
    )
    return estimate(algorithm, model, x, y, options)


def attack(target: Target, box: Box, streams: Streams, steps: int, restarts: int) -> Outcome:
    robust = target.x.new_ones(len(target.x)).bool()

    def judge(found: Evaluation) -> Evaluation:
        if target.classes is not None:
            robust.logical_and_(target.correct(found).all(1))
        return found

    judge(target.record(target.x[:, None], target.clean))
    for stack in target.boundary.batching.stacks(restarts, len(target.x)):
        ascend(target, box, box.draw(streams.take(stack)), steps, judge)
    diagnostics = {} if target.classes is None else {"robust": robust}
    return Outcome(target.worst_log_loss.clone(), diagnostics=diagnostics)


def ascend(
    target: Target,
    box: Box,
    position: Tensor,
    steps: int,
    watch: Callable[[Evaluation], Evaluation] = lambda found: found,
) -> None:
    """Sign steps from (B, K, D) starts. The target remembers the best iterate."""
    stride = box.eps * (REACH / max(steps, 1))
    inner = box.inside_bounds(target.boundary.model.input_dtype)
    for step in range(1, steps + 1):
        gradient = watch(target.with_gradient(position)).gradient
        walls = inner if step < steps else box
        if walls is box:  # whatever was held back from a bound now goes all the way
            for held, bound in ((inner.lower, box.lower), (inner.upper, box.upper)):
                position = torch.where(position == held[:, None], bound[:, None], position)
        pgd_step(box.backend, position, gradient, walls.lower, walls.upper, stride)
    watch(target.forward(position))
