"""Accuracy under Gaussian noise, the ℓ2 ball and differentiable transforms.

    python -m bench.noises DATA OUT [--cases exact mnist-gaussian ...]

DATA is as for bench/accuracy.py. It resumes from OUT, and docs/noise.md has the figures. The
sampler's constants were chosen on MNIST test images 100 to 123 and on the exact targets of seed 0,
so none of those is used here.
"""

import argparse
import functools
import itertools
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate

import qnorm_cuda as qn

from . import networks
from .exact import linear_modes, linear_rivals
from .store import remembered

POWERS = (1, 10, 100, 1000)
ON_EXACT = (qn.Gaussian(0.25), qn.L2Ball(4.0))
GAUSSIAN, BALL = qn.Gaussian(0.25), qn.L2Ball(2.0)
MARGINS = (8, 70, 2000)  # the loss turns from exponential to linear early, late, or never
IMAGES, SEEDS = 16, range(1, 5)


def exact(data: Path, out: Path) -> None:
    print(f"mean absolute error of log Z_q at q = {POWERS}: the worst of margins {MARGINS}")
    for noise, rivals in itertools.product(ON_EXACT, (1, 2)):
        errors = torch.zeros(len(POWERS), len(MARGINS), len(SEEDS))
        for (row, q), (column, margin), (at, seed) in itertools.product(
            *map(enumerate, (POWERS, MARGINS, SEEDS))
        ):
            target = linear_rivals(rivals, margin, examples=4, seed=seed)
            found = qn.ps_hmc(
                target.model, target.x, target.y, q, perturbation=noise, bounds=None, seed=seed
            )
            errors[row, column, at] = (found.log_value - target.log_z(q, noise)).abs().mean()
        print(noise, rivals, "rivals:", *(f"{e:.4f}" for e in errors.mean(2).amax(1)), flush=True)


def lower_bound(data: Path, out: Path, copies: int = 400) -> None:
    print(f"share of {copies} runs whose lower bound at 50% and at 95% held, at q = {POWERS}")
    for noise, rivals in itertools.product(ON_EXACT, (1, 2)):
        target, cells = linear_rivals(rivals, MARGINS[0], examples=1, seed=1), []
        x, y = target.x.repeat(copies, 1), target.y.repeat(copies)
        for q in POWERS:
            found = qn.ps_hmc(target.model, x, y, q, perturbation=noise, bounds=None, seed=1)
            held = [found.lower_bound(c).log() <= target.log_z(q, noise) for c in (0.5, 0.95)]
            cells.append("/".join(f"{each.double().mean():.3f}" for each in held))
        print(noise, rivals, "rivals:", *cells, flush=True)


def clamped(data: Path, out: Path) -> None:
    print("against 10⁶ plain draws at q = 1, 2: mean absolute gap, and the largest in its stderr")
    target = linear_rivals(2, MARGINS[0], examples=4, seed=1)
    x = (3 * target.x - 1).clamp(0, 1)  # two thirds of it lies on a bound
    for noise in (*ON_EXACT, qn.LinfBall(0.3, clamp=True)):
        problem = target.model, x, target.y, [1, 2]
        plain = qn.mc(*problem, perturbation=noise, m=10**6, seed=1, batch_size=4000)
        found = qn.ps_hmc(*problem, perturbation=noise, seed=2)
        gap = (found.log_value - plain.log_value).abs()
        print(noise, f"{gap.mean():.4f} {(gap / found.stderr.hypot(plain.stderr)).max():.1f}")


def on_mnist(data: Path, out: Path, name: str, call: Callable[..., qn.Estimate]) -> Tensor:
    def measure() -> Tensor:
        model, x, y = networks.load("mnist", data)
        return call(model, x[:IMAGES], y[:IMAGES]).log_value

    return remembered(out, name, measure).double()


def budgets(noise: qn.Gaussian | qn.L2Ball, data: Path, out: Path) -> None:
    print(f"{noise} on {IMAGES} images: budget 200 over budget 5,000, by seed")
    for q in POWERS[1:]:

        def run(budget: int, seed: int, q: float = q) -> Tensor:
            settings = {"q": q, "perturbation": noise, "method": qn.Adaptive(budget), "seed": seed}
            name = f"{noise} {q} {budget} {seed}"
            return on_mnist(data, out, name, functools.partial(qn.ps_hmc, **settings))

        longest, short = run(5000, 0), torch.stack([run(200, seed) for seed in SEEDS])
        shares = short.exp().mean(1) / longest.exp().mean()
        print(
            f"q = {q}: mean Z {longest.exp().mean():.4g}, reached {shares.mean():.1%}",
            f"({shares.min():.1%} to {shares.max():.1%}),",
            f"mean absolute error of log Z {(short - longest).abs().mean():.3f}",
            flush=True,
        )


def cut_ball(x: Tensor, u: Tensor, eps: float = 0.3) -> Tensor:
    return torch.lerp((x - eps).clamp_min(0), (x + eps).clamp_max(1), u.view_as(x))


def linf_as_transform(data: Path, out: Path) -> None:
    print(f"the ℓ∞ ball as a Transform: mean absolute error of log Z_q at q = {POWERS}")
    target, ball = linear_modes(2, seed=1), qn.Transform(cut_ball, 784)
    for noise in (ball, qn.LinfBall(0.3)):
        found = qn.ps_hmc(target.model, target.x, target.y, POWERS, perturbation=noise, seed=1)
        errors = found.log_value - torch.stack([target.log_z(q) for q in POWERS])
        print(found.noise, *(f"{e:.4f}" for e in errors.abs().mean(1)))
    for name, noise in (("transform", ball), ("built in", qn.LinfBall(0.3))):
        call = functools.partial(qn.ps_hmc, q=POWERS[1:], perturbation=noise, seed=1)
        means = on_mnist(data, out, f"linf {name}", call).exp().mean(1)
        print(f"mean Z on MNIST at q = {POWERS[1:]}, {name}:", *(f"{z:.4g}" for z in means))


def light_field(x: Tensor, u: Tensor) -> Tensor:
    side = round(u.shape[1] ** 0.5)
    field = interpolate(2 * u.view(-1, 1, side, side) - 1, x.shape[2:], mode="bilinear")
    return (x + 0.5 * field).clamp(0, 1)


def with_and_without_gradients(data: Path, out: Path) -> None:
    print("a smooth field on MNIST at q = 100: mean Z from ps_hmc and ps_mh, at their defaults")
    for parameters in (4, 9, 16):
        settings = {"q": 100, "perturbation": qn.Transform(light_field, parameters), "seed": 1}
        found = [
            on_mnist(data, out, f"{parameters} {f.__name__}", functools.partial(f, **settings))
            for f in (qn.ps_hmc, qn.ps_mh)
        ]
        print(parameters, "parameters:", *(f"{each.exp().mean():.4g}" for each in found))


CASES = {
    "exact": exact,
    "lower-bound": lower_bound,
    "clamped": clamped,
    "mnist-gaussian": functools.partial(budgets, GAUSSIAN),
    "mnist-l2": functools.partial(budgets, BALL),
    "transform": linf_as_transform,
    "field": with_and_without_gradients,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", qn.QNormWarning)
    for name in arguments.cases:
        CASES[name](arguments.data, arguments.out)


if __name__ == "__main__":
    main()
