"""The estimators of what can go wrong: whether it can, how likely it is, and how bad."""

import math
from typing import Unpack

from torch import Tensor

from ..messages import require_positive, warn
from ..methods.adaptive import Adaptive
from ..methods.attack import Attack
from ..methods.monte_carlo import MonteCarlo
from ..methods.tails import FEW_PARAMETERS, RareEvents
from ..model.model import Forward
from ..perturbations.inputs import Bounds, PerChannel
from ..perturbations.region import Perturbation
from ..perturbations.transform import NoTransformGradient, Transform
from ..questions.tails import Cvar, Failure
from .arguments import Options, noise_settings, read_noise, require_ball
from .driver import Request, estimate
from .estimate import Estimate

ATTACK_BUDGET, TAIL_METHOD = 1000, Adaptive(budget=2000)


def attack(
    model: Forward,
    x: Tensor,
    y: Tensor,
    *,
    eps: PerChannel | None = None,
    perturbation: Perturbation | None = None,
    budget: int = ATTACK_BUDGET,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """Looks for a misclassified input in the ℓ∞ ball of each example, or in an `L2Ball`.

    `robust_accuracy` is the share of examples for which none was found. `worst_input` is the input
    where a wrong class came nearest to winning, or won, and `value` is the loss there. An example
    gets at most `budget` passes, and fewer once it is broken or far from it; `passes` is the mean.
    Takes the arguments that `ps_hmc` describes.
    """
    require_ball("attack", ball := read_noise(eps, perturbation))
    settings = noise_settings(eps, perturbation) | {"bounds": bounds, "budget": budget}
    request = Request("attack", ball, math.inf, Attack(budget), settings, uses_gradient=True)
    return estimate(request, model, x, y, options)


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
    settings = noise_settings(eps, perturbation) | {"bounds": bounds, "threshold": threshold}
    choices = read_noise(eps, perturbation), Failure(threshold), method
    return estimate_tail(Request("failure_probability", *choices, settings), model, x, y, options)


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
    settings = noise_settings(eps, perturbation) | {"bounds": bounds, "alpha": alpha}
    choices = read_noise(eps, perturbation), Cvar(float(alpha)), method
    return estimate_tail(Request("cvar", *choices, settings), model, x, y, options)


def estimate_tail(
    request: Request, model: Forward, x: Tensor, y: Tensor, options: Options
) -> Estimate:
    """It follows gradients where the perturbation has them, and otherwise uses forwards alone."""
    method, noise = request.method, request.perturbation
    request = request._replace(settings=request.settings | {"method": method})
    if isinstance(method, MonteCarlo):
        return estimate(request, model, x, y, options)
    if not isinstance(method, Adaptive):
        raise TypeError(f"method must be Adaptive(budget) or MonteCarlo(m), got {method!r}")
    method.refuse_tolerance(request.estimator)
    request = request._replace(method=RareEvents(method.budget))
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
