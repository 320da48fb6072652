"""The estimators of what can go wrong: whether it can, how likely it is, and how bad."""

import math
from typing import Unpack

from torch import Tensor

from ..methods.attack.method import Attack
from ..model.model import Forward
from ..perturbations.inputs import Bounds, PerChannel
from ..perturbations.region import Perturbation
from .arguments import Options, noise_settings, read_noise, require_ball
from .driver import Request, estimate
from .estimate import Estimate

ATTACK_BUDGET = 1000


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
