"""The estimators. Each turns its arguments into a perturbation, questions and a method."""

import math
from typing import Any, Literal, Unpack

from torch import Tensor

from ..messages import UsageError, require_choice, require_whole
from ..methods.adaptive import LEAST_BUDGET, Adaptive
from ..methods.monte_carlo import MonteCarlo
from ..methods.paper import Paper
from ..methods.pgd import Pgd, ReleasedPgd
from ..model.backward import NoGradient
from ..model.model import Forward
from ..perturbations.inputs import Bounds, PerChannel
from ..perturbations.linf import LinfBall
from ..perturbations.region import Perturbation
from ..perturbations.spatial import Spatial
from ..perturbations.transform import NoTransformGradient, Transform
from .arguments import Options, Powers, read_perturbation, read_q, read_space, require_ball
from .driver import Request, estimate
from .estimate import Estimate

HMC_METHOD, MH_METHOD = Adaptive(budget=200), Adaptive(budget=1000)
PAPER_TRANSFORM = Spatial()
MOST_WALKED_PARAMETERS = 16  # past this a search with no gradient reads low: bench/noises.py
PGD_VARIANTS = {"projected": Pgd, "released": ReleasedPgd}


def ps_hmc(
    model: Forward,
    x: Tensor,
    y: Tensor,
    q: Powers,
    *,
    eps: PerChannel | None = None,
    perturbation: Perturbation | None = None,
    method: Adaptive | Paper = HMC_METHOD,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """Z_q = E[loss^q]^(1/q) of each example, under any noise that has a gradient.

    The model runs in eval mode on its own device, and is left as it was found.

    Args:
        model: A module or function from a batch of inputs to logits.
        x: Inputs, shape (B, ...), before any normalisation.
        y: Class indices (B,), or class probabilities (B, C).
        q: A positive number, inf for the worst case found, or a sequence of them.
        eps: The radius of uniform noise in an ℓ∞ ball cut to `bounds`: a number (0.03 by default),
            one for each channel, or a tensor that broadcasts against x.
        perturbation: In place of eps: `Gaussian`, `L2Ball`, `LinfBall`, or a `Transform` that
            torch can differentiate.
        method: `Adaptive(budget)`, or `Paper(...)` for the estimator as published.
        bounds: The valid range of x, each side in any form that eps may take; or None.
        loss: `(outputs, y) -> (B,)`, non-negative and not logged. Cross-entropy by default.
        outputs: "probabilities" if the model returns those. A final softmax or sigmoid needs none.
        extra: Side inputs with a row for each example, which the model gets by their names.
        seed: Fixes the random numbers. With None, `torch.manual_seed` governs.
        index: Each example's position in its data set, which keys its random numbers.
        batch_size: The most inputs in one model call. It is halved if memory runs out.
        progress: Whether to show a progress bar.
        backend: "native" for the compiled kernels, "torch" for their twins, or "auto".
        graphs: Whether to replay the sampler's steps, model included, as CUDA graphs. By default
            ("auto") that is done for a plain module, where it is likely to pay.
        compile: Whether to call the model through `torch.compile`.
        precision: "bf16" runs the search under autocast. Scored passes stay at full precision.
    """
    noise, settings = read_space(eps, perturbation, bounds)
    # A `Transform` is tried when it is first called, since only that can tell.
    if not (noise.has_gradient or isinstance(noise, Transform)):
        raise TypeError(f"ps_hmc follows gradients, and {noise!r} has none: use ps_mh, or mc")
    request = path_sampling("ps_hmc", noise, q, method, settings)
    return estimate(request._replace(uses_gradient=True), model, x, y, options)


def ps_mh(
    model: Forward,
    x: Tensor,
    y: Tensor,
    q: Powers,
    *,
    perturbation: Perturbation = PAPER_TRANSFORM,
    method: Adaptive | Paper = MH_METHOD,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """Z_q of each example under transforms with a few parameters. The model needs no gradient.

    `perturbation` is `Spatial(...)` or a `Transform`. The result's `worst_transform` gives the
    parameters of the largest loss seen. Past 16 parameters it needs a gradient after all, and
    follows it as `ps_hmc` does. Takes the other arguments that `ps_hmc` describes.
    """
    if "eps" in options:
        raise TypeError("ps_mh takes perturbation=, not eps=. For the ℓ∞ ball use ps_hmc, or mc")
    if not isinstance(read_perturbation(perturbation), Spatial | Transform):
        raise TypeError(
            f"ps_mh searches a few parameters with no gradient, and {type(perturbation).__name__} "
            "has one for every coordinate: use ps_hmc, or mc if the model has no gradient"
        )
    settings = {"perturbation": perturbation, "bounds": bounds}
    request = path_sampling("ps_mh", perturbation, q, method, settings)
    if not isinstance(perturbation, Transform) or perturbation.dimensions <= MOST_WALKED_PARAMETERS:
        return estimate(request, model, x, y, options)
    too_many = UsageError(
        f"a search with no gradient reads far too low among {perturbation.dimensions} parameters, "
        f"and the limit is {MOST_WALKED_PARAMETERS}. Use fewer; or Adaptive, with a transform and "
        "a model that torch can differentiate; or at small q, mc"
    )
    if isinstance(method, Paper):
        raise too_many
    try:
        return estimate(request._replace(uses_gradient=True), model, x, y, options)
    except (NoTransformGradient, NoGradient) as error:
        raise too_many from error


def mc(
    model: Forward,
    x: Tensor,
    y: Tensor,
    q: Powers,
    *,
    eps: PerChannel | None = None,
    perturbation: Perturbation | None = None,
    m: int = 2000,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """Z_q from `m` independent draws an example, which serve every q. It needs no gradient.

    It is accurate at small q. At large q a few draws carry all the weight and it reads low: such
    examples get the flag "few_draws". It draws from any `perturbation`, or else from the ℓ∞
    ball (eps = 0.03 by default). Takes the arguments that `ps_hmc` describes.
    """
    noise, settings = read_space(eps, perturbation, bounds)
    request = Request("mc", noise, read_q(q), MonteCarlo(m), settings | {"m": m})
    return estimate(request, model, x, y, options)


def pgd(
    model: Forward,
    x: Tensor,
    y: Tensor,
    *,
    eps: PerChannel | None = None,
    perturbation: Perturbation | None = None,
    steps: int = 100,
    restarts: int = 1,
    variant: Literal["projected", "released"] = "projected",
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """The largest loss at any iterate of projected ascent from random starts.

    Steps follow the gradient's sign in the ℓ∞ ball, and its direction in an `L2Ball`.
    `robust_accuracy` is the share of examples that are classified right at x and at every iterate.
    `variant="released"` is the weaker attack behind the paper's figures, for comparison with them
    alone. Takes the arguments that `ps_hmc` describes.
    """
    ball, settings = read_space(eps, perturbation, bounds)
    require_ball("pgd", ball)
    require_choice("variant", variant, tuple(PGD_VARIANTS))
    if variant == "released" and not isinstance(ball, LinfBall):
        raise ValueError("variant='released' was written for the ℓ∞ ball alone: leave it out")
    settings |= {"steps": steps, "restarts": restarts, "variant": variant}
    method = PGD_VARIANTS[variant](steps, restarts)
    request = Request("pgd", ball, math.inf, method, settings, uses_gradient=True)
    return estimate(request, model, x, y, options)


def path_sampling(
    estimator: str, noise: Perturbation, q: Powers, method: object, settings: dict[str, Any]
) -> Request:
    if not isinstance(method, Adaptive | Paper):
        raise TypeError(f"method must be Adaptive(budget=...) or Paper(...), got {method!r}")
    request = Request(estimator, noise, read_q(q), method, settings | {"method": method})
    if isinstance(method, Paper):
        return request
    require_whole("budget", method.budget, LEAST_BUDGET)
    return request._replace(least_budget=LEAST_BUDGET)
