"""The estimators of what can go wrong: whether it can, how likely it is, and how bad."""

import math
from dataclasses import replace
from typing import Unpack

from torch import Tensor

from ..messages import require_positive, warn
from ..methods.adaptive import Adaptive
from ..methods.attack import LEAST_BUDGET as LEAST_ATTACK_BUDGET
from ..methods.attack import Attack, MinDistance
from ..methods.monte_carlo import MonteCarlo
from ..methods.tails import FEW_PARAMETERS, LEAST_BUDGET, RareEvents
from ..model.model import Forward
from ..perturbations.inputs import Bounds, Inputs, PerChannel, clamping
from ..perturbations.l2 import L2Ball
from ..perturbations.linf import LinfBall
from ..perturbations.region import Perturbation
from ..perturbations.transform import NoTransformGradient, Transform
from ..questions.tails import Cvar, Failure
from .arguments import Classes, Options, read_examples, read_space, read_target, require_ball
from .driver import Request, estimate
from .estimate import Estimate

ATTACK_BUDGET, TAIL_METHOD = 1000, Adaptive(budget=2000)
FIRST_RADIUS = 0.1  # of each coordinate's range, where `min_distance` starts


def attack(
    model: Forward,
    x: Tensor,
    y: Tensor,
    *,
    eps: PerChannel | None = None,
    perturbation: Perturbation | None = None,
    budget: int = ATTACK_BUDGET,
    target: Classes = None,
    repeats: int = 1,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """Looks for a misclassified input in the ℓ∞ ball of each example, or in an `L2Ball`.

    `robust_accuracy` is the share of examples for which none was found. `worst_input` is the input
    where a wrong class came nearest to winning, or won, and `value` is the loss there. An example
    gets at most `budget` passes, and fewer once it is broken or far from it; `passes` is the mean.
    With `target`, an example is broken when that class wins. For a randomised model, each step
    averages `repeats` calls. Takes the arguments that `ps_hmc` describes.
    """
    ball, settings = read_space(eps, perturbation, bounds)
    require_ball("attack", ball)
    method = Attack(budget, read_target(target, len(read_examples(x, y)[0])), repeats)
    settings |= vars(method)
    request = Request("attack", ball, math.inf, method, settings, True, LEAST_ATTACK_BUDGET)
    return estimate(request, model, x, y, options)


def min_distance(
    model: Forward,
    x: Tensor,
    y: Tensor,
    *,
    norm: float = 2,
    budget: int = ATTACK_BUDGET,
    target: Classes = None,
    repeats: int = 1,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """Looks for each example's nearest misclassified input, in the `norm` 2 or `math.inf`.

    `value` is the distance to `worst_input`: 0 for an example that is wrong when clean, and
    infinity, with the flag "not_found", where none was found. Takes the arguments of `attack`.
    """
    if norm not in (2, math.inf):
        raise ValueError(f"norm must be 2 or math.inf, got {norm!r}")
    x, y = read_examples(x, y)
    inputs = Inputs(x, bounds, x.dtype)
    scale = x.abs().amax(tuple(range(1, x.dim())), keepdim=True).clamp_min(1).cpu().double()
    first = FIRST_RADIUS * scale.minimum((inputs.highest - inputs.lowest).min())
    ball = L2Ball(first * math.prod(x.shape[1:]) ** 0.5) if norm == 2 else LinfBall(first)
    method = MinDistance(budget, read_target(target, len(x)), repeats)
    settings = {"norm": norm, "bounds": bounds} | vars(method)
    request = Request("min_distance", ball, Failure(), method, settings, True, LEAST_ATTACK_BUDGET)
    found = estimate(request, model, x, y, options)
    return replace(found, noise=f"any {'ℓ2' if norm == 2 else 'ℓ∞'} distance, {clamping(bounds)}")


def failure_probability(
    model: Forward,
    x: Tensor,
    y: Tensor,
    *,
    eps: PerChannel | None = None,
    perturbation: Perturbation | None = None,
    threshold: float | None = None,
    method: Adaptive | MonteCarlo = TAIL_METHOD,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """Each example's chance of a wrong class, or of a loss above `threshold`, however small.

    `value` is unbiased, and `stderr` is its relative error. `lower_bound` and `upper_bound` hold
    whatever the model is. Where no failure was found, `value` is 0, the flag "no_failure" is set,
    and `upper_bound` is all that is known. Takes the arguments that `ps_hmc` describes.
    """
    if threshold is not None:
        require_positive("threshold", threshold)
    elif options.get("loss") is not None:
        raise ValueError(
            "loss= needs threshold=, the loss above which an input counts as a failure. For the "
            "chance of a wrong class, leave both out"
        )
    noise, settings = read_space(eps, perturbation, bounds)
    settings |= {"threshold": threshold, "method": method}
    request = Request("failure_probability", noise, Failure(threshold), method, settings)
    return estimate_tail(request, model, x, y, options)


def cvar(
    model: Forward,
    x: Tensor,
    y: Tensor,
    alpha: float = 0.05,
    *,
    eps: PerChannel | None = None,
    perturbation: Perturbation | None = None,
    method: Adaptive | MonteCarlo = TAIL_METHOD,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """Each example's mean loss over the worst share `alpha` of its perturbations.

    `diagnostics["quantile"]` is the loss at which that share begins. Takes the arguments that
    `ps_hmc` describes.
    """
    require_positive("alpha", alpha)
    if alpha >= 1:
        raise ValueError(
            f"alpha is the worst share, below 1, as 0.05 is the worst 5%; got {alpha}. The mean "
            "over all perturbations is mc with q=1"
        )
    noise, settings = read_space(eps, perturbation, bounds)
    settings |= {"alpha": alpha, "method": method}
    request = Request("cvar", noise, Cvar(float(alpha)), method, settings)
    return estimate_tail(request, model, x, y, options)


def estimate_tail(
    request: Request, model: Forward, x: Tensor, y: Tensor, options: Options
) -> Estimate:
    """It follows gradients where the perturbation has them, and otherwise uses forwards alone."""
    method, noise = request.method, request.perturbation
    if isinstance(method, MonteCarlo):
        return estimate(request, model, x, y, options)
    if not isinstance(method, Adaptive):
        raise TypeError(f"method must be Adaptive(budget) or MonteCarlo(m), got {method!r}")
    method.refuse_tolerance(request.estimator)
    request = request._replace(method=RareEvents(method.budget), least_budget=LEAST_BUDGET)
    if noise.has_gradient:
        return estimate(request._replace(uses_gradient=True), model, x, y, options)
    if isinstance(noise, Transform) and noise.dimensions > FEW_PARAMETERS:
        try:
            return estimate(request._replace(uses_gradient=True), model, x, y, options)
        except NoTransformGradient:
            warn(
                f"The transform has {noise.dimensions} parameters and no gradient in them, so the "
                "search uses forwards alone, which seldom reach a chance below 1e-8. Write it in "
                "differentiable torch to go further."
            )
    return estimate(request, model, x, y, options)
