"""Linear models whose chance of a wrong class is known exactly, however small it is.

Each rival reads a block of the inputs of its own, so in a box and under Gaussian noise the rivals
fail independently. In the ℓ2 ball they do so to about one part in the number of inputs.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, stats
from torch import Tensor, nn

import qnorm_cuda as qn

NOISES = {"linf": qn.LinfBall(0.3), "gaussian": qn.Gaussian(0.2), "l2": qn.L2Ball(5.0)}


class TailTarget(NamedTuple):
    model: nn.Linear
    x: Tensor
    y: Tensor
    options: dict

    def copies(self, count: int) -> tuple[nn.Linear, Tensor, Tensor]:
        return self.model, self.x.repeat(count, 1), self.y.repeat(count)


def log_tail_in_a_box(widths: np.ndarray, level: float) -> float:
    """log P(Σ widths · u > level) for u uniform on [-1, 1], by inversion through the saddle."""

    def log_moment(t: np.ndarray) -> np.ndarray:
        a = np.multiply.outer(t, widths)
        return (a + np.log(-np.expm1(-2 * a) / (2 * a))).sum(-1)

    spread = math.sqrt((widths**2).sum() / 3)
    saddle = optimize.minimize_scalar(
        lambda t: log_moment(np.array(t / spread)) - t / spread * level, bounds=(1, 1e4)
    ).x
    step = saddle / 20 if saddle < 5 else 0.25
    t = (saddle + 1j * step * np.arange(-300, 301)) / spread
    exponent = log_moment(t) - t * level
    peak = exponent.real.max()
    return peak + math.log((np.exp(exponent - peak) / t).real.sum() * step / spread / (2 * math.pi))


def level_of(noise: str, weights: np.ndarray, size: int) -> Callable[[float], float]:
    """From a chance to the level that weights · noise passes with that chance."""
    norm = float(np.linalg.norm(weights))
    if noise == "gaussian":
        return lambda chance: NOISES[noise].sigma * norm * stats.norm.isf(chance)
    if noise == "l2":
        half = (size + 1) / 2
        return lambda chance: (
            NOISES[noise].eps * norm * (1 - 2 * stats.beta.ppf(chance, half, half))
        )
    widths = np.abs(weights) * NOISES[noise].eps
    return lambda chance: optimize.brentq(
        lambda level: log_tail_in_a_box(widths, level) - math.log(chance),
        -0.2 * widths.sum(),
        0.85 * widths.sum(),
    )


def failing(
    noise: str, chance: float, rivals: int = 1, size: int = 784, seed: int = 0
) -> TailTarget:
    """The rivals are equally likely to win, and together do so with this chance."""
    generator, each = np.random.default_rng(seed), -math.expm1(math.log1p(-chance) / rivals)
    model = nn.Linear(size, 1 + rivals).requires_grad_(False)
    model.weight.zero_()
    model.bias.zero_()
    for rival, block in enumerate(np.array_split(np.arange(size), rivals), start=1):
        weights = generator.normal(0, 0.1 * rival, len(block))
        model.weight[rival, block] = torch.tensor(weights).float()
        model.bias[rival] = -level_of(noise, weights, size)(each)
    x, y = torch.zeros(1, size), torch.zeros(1, dtype=torch.int64)
    return TailTarget(model, x, y, {"perturbation": NOISES[noise], "bounds": None})


def exact_cvar(noise: str, model: nn.Linear, alpha: float) -> tuple[float, float]:
    """The CVaR of cross-entropy with one rival, and its quantile, by quadrature over the share."""
    weights, bias = model.weight[1].double().numpy(), float(model.bias[1])
    level = level_of(noise, weights, len(weights))
    depths, masses = np.polynomial.laguerre.laggauss(6)
    losses = [np.logaddexp(0, bias + level(alpha * math.exp(-depth))) for depth in depths]
    return float(masses @ losses), float(np.logaddexp(0, bias + level(alpha)))
