"""Path sampling: Z_q by a walk from the perturbation's own distribution towards loss^q."""

from typing import Unpack

from torch import Tensor

from ..ops.random import Streams
from ..perturbations.base import Bounds, PerChannel
from ..perturbations.box import DEFAULT_EPS, Ball
from ..target.model import Model
from ..target.target import CLEAN_PASSES, Target
from .adaptive import Adaptive
from .arguments import Powers, as_tuple, read_examples, read_q
from .driver import Algorithm, Options, Outcome, estimate
from .estimate import Estimate
from .published import Paper, published_hmc
from .tilted.run import adaptive_hmc

DEFAULT_METHOD = Adaptive()


def ps_hmc(
    model: Model,
    x: Tensor,
    y: Tensor,
    q: Powers,
    *,
    eps: PerChannel = DEFAULT_EPS,
    method: Adaptive | Paper = DEFAULT_METHOD,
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
    """
    (x, y), powers = read_examples(x, y), read_q(q)
    method, ball = read_method(method), Ball(eps, bounds, x)

    def run(target: Target, streams: Streams) -> list[Outcome]:
        box = ball.around(target)
        if isinstance(method, Adaptive):
            return adaptive_hmc(target, box, streams, as_tuple(powers), method.budget)
        return [published_hmc(target, box, streams, q, method) for q in as_tuple(powers)]

    each = method.budget if isinstance(method, Adaptive) else CLEAN_PASSES + method.evaluations
    algorithm = Algorithm(
        name="ps_hmc",
        q=powers,
        run=run,
        passes=each * len(as_tuple(powers)),
        settings={"eps": eps, "bounds": bounds, "method": method},
        has_stderr=isinstance(method, Adaptive),
        advice=method.advice(),
    )
    return estimate(algorithm, model, x, y, options)


def read_method(method: object) -> Adaptive | Paper:
    if not isinstance(method, Adaptive | Paper):
        raise TypeError(f"method must be Adaptive(budget=...) or Paper(...), got {method!r}")
    return method
