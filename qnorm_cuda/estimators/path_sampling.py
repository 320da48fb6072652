"""Path sampling: Z_q by a walk from the perturbation's own distribution towards loss^q."""

from typing import Unpack

from torch import Tensor

from ..messages import require_whole
from ..ops.random import Streams
from ..perturbations.bounds import Bounds, PerChannel
from ..perturbations.box import DEFAULT_EPS, Ball, Box
from ..perturbations.cube import CubePerturbation, CubeRegion
from ..perturbations.spatial import Spatial
from ..target.model import Model
from ..target.target import CLEAN_PASSES, Target
from .adaptive import LEAST_BUDGET, Adaptive
from .arguments import (
    Options,
    Powers,
    as_tuple,
    read_examples,
    read_perturbation,
    read_q,
    refuse_perturbation,
)
from .driver import Algorithm, estimate
from .estimate import Estimate
from .outcome import Outcome
from .published import Paper, published_hmc, published_walk
from .searched.run import adaptive_walk
from .tilted.run import adaptive_hmc

HMC_METHOD, MH_METHOD = Adaptive(budget=200), Adaptive(budget=1000)
PAPER_TRANSFORM = Spatial()


def ps_hmc(
    model: Model,
    x: Tensor,
    y: Tensor,
    q: Powers,
    *,
    eps: PerChannel = DEFAULT_EPS,
    method: Adaptive | Paper = HMC_METHOD,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """Z_q = E[loss^q]^(1/q) of each example, under uniform noise in an ℓ∞ ball cut to `bounds`.

    The model runs in eval mode on its own device, and is left as it was found.

    Args:
        model: A module or function from a batch of inputs to logits.
        x: Inputs, shape (B, ...), before any normalisation.
        y: Class indices (B,), or class probabilities (B, C).
        q: A positive number, inf for the worst case found, or a sequence of them.
        eps: The ball's radius, or one for each channel.
        method: `Adaptive(budget)`, or `Paper(...)` for the estimator as published.
        bounds: The valid range of x, each side a number or one for each channel; or None.
        loss: `(outputs, y) -> (B,)`, non-negative and not logged. Cross-entropy by default.
        outputs: "probabilities" if the model ends in a softmax or sigmoid.
        seed: Fixes the random numbers. With None, `torch.manual_seed` governs.
        index: Each example's position in its data set, which keys its random numbers.
        batch_size: The most inputs in one model call. It is halved if memory runs out.
        progress: Whether to show a progress bar.
        backend: "native" for the compiled kernels, "torch" for their twins, or "auto".
        graphs: Whether to replay the sampler's steps, model included, as CUDA graphs.
        compile: Whether to call the model through `torch.compile`.
        precision: "bf16" runs the search under autocast. Scored passes stay at full precision.
    """
    refuse_perturbation("ps_hmc", options)
    (x, y), powers = read_examples(x, y), read_q(q)
    method, ball = read_method(method), Ball(eps, bounds, x)

    def run(target: Target, box: Box, streams: Streams) -> list[Outcome]:
        if isinstance(method, Adaptive):
            return adaptive_hmc(target, box, streams, as_tuple(powers), method.budget)
        return published_hmc(target, box, streams, as_tuple(powers), method)

    each = method.budget if isinstance(method, Adaptive) else CLEAN_PASSES + method.evaluations
    algorithm = Algorithm(
        name="ps_hmc",
        q=powers,
        around=ball.around,
        run=run,
        passes=each * len(as_tuple(powers)),
        settings={"eps": eps, "bounds": bounds, "method": method},
        has_stderr=isinstance(method, Adaptive),
        searches=isinstance(method, Adaptive),
        advice=method.advice(),
    )
    return estimate(algorithm, model, x, y, options)


def ps_mh(
    model: Model,
    x: Tensor,
    y: Tensor,
    q: Powers,
    *,
    perturbation: CubePerturbation = PAPER_TRANSFORM,
    method: Adaptive | Paper = MH_METHOD,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """Z_q of each example under transforms with a few parameters. The model needs no gradient.

    `perturbation` is `Spatial(...)` or a `Transform`. The result's `worst_transform` gives the
    parameters of the largest loss seen. Takes the other arguments that `ps_hmc` describes.
    """
    if "eps" in options:
        raise TypeError("ps_mh takes perturbation=, not eps=. For the ℓ∞ ball use ps_hmc, or mc")
    (x, y), powers = read_examples(x, y), read_q(q)
    method, perturbation = read_method(method), read_perturbation(perturbation, bounds, x)
    if isinstance(method, Paper):
        method.require_no_momentum()

    def run(target: Target, region: CubeRegion, streams: Streams) -> list[Outcome]:
        if isinstance(method, Adaptive):
            return adaptive_walk(region, streams, as_tuple(powers), method.budget)
        return published_walk(region, streams, as_tuple(powers), method)

    each = method.budget if isinstance(method, Adaptive) else CLEAN_PASSES + method.evaluations / 2
    algorithm = Algorithm(
        name="ps_mh",
        q=powers,
        around=perturbation.around,
        run=run,
        passes=each * len(as_tuple(powers)),
        settings={"perturbation": perturbation, "bounds": bounds, "method": method},
        has_stderr=isinstance(method, Adaptive),
        searches=isinstance(method, Adaptive),
        advice=method.advice(),
    )
    return estimate(algorithm, model, x, y, options)


def read_method(method: object) -> Adaptive | Paper:
    if not isinstance(method, Adaptive | Paper):
        raise TypeError(f"method must be Adaptive(budget=...) or Paper(...), got {method!r}")
    if isinstance(method, Adaptive):
        require_whole("budget", method.budget, LEAST_BUDGET)
    return method
