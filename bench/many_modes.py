"""`failure_probability` and `ps_hmc` on targets with several modes and exact answers.

    python -m bench.many_modes [--calibration]

Nothing was tuned on any but those of --calibration. Each reads two standardised sums of its inputs,
so its answer is an integral in a plane.
"""

import math
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import qnorm_cuda as qn

NOISES = ("linf", "gaussian", "l2")
RUNS, POINTS = 16, 1601


def faces(a: Tensor, b: Tensor, count: int, distance: float, growth: float) -> list[Tensor]:
    """How far beyond each side of a lopsided polygon."""
    angles = [2 * math.pi * (side + 0.3) / count for side in range(count)]
    return [
        a * math.cos(angle) + b * math.sin(angle) - distance - growth * side
        for side, angle in enumerate(angles)
    ]


def largest(*margins: Tensor) -> Tensor:
    return torch.stack(margins).amax(0)


class Target(NamedTuple):
    """`margins` gives each wrong class's. With several `planes`, the largest over them counts."""

    margins: Callable[[Tensor, Tensor], list[Tensor]]
    size: int
    planes: int = 1

    def model(self, x: Tensor) -> Tensor:
        sums = x.view(len(x), 2, self.planes, -1).sum(3) / math.sqrt(self.block)
        margins = [each.amax(1) for each in self.margins(*sums.unbind(1))]
        return torch.stack([0 * margins[0], *margins], dim=1)

    @property
    def block(self) -> int:
        return self.size // (2 * self.planes)

    def call(self, noise: str, runs: int = RUNS) -> tuple[tuple, dict]:
        """The arguments of an estimator. Each input has a variance of 1."""
        perturbation = {
            "linf": qn.LinfBall(math.sqrt(3)),
            "gaussian": qn.Gaussian(1.0),
            "l2": qn.L2Ball(math.sqrt(self.size + 2)),
        }[noise]
        problem = self.model, torch.zeros(runs, self.size), torch.zeros(runs, dtype=torch.int64)
        return problem, {"perturbation": perturbation, "bounds": None}

    def plane(self, noise: str, reach: float) -> tuple[list[Tensor], Tensor]:
        """The margins on a grid, and the log of each cell's chance."""
        line = torch.linspace(-reach, reach, POINTS, dtype=torch.float64)
        a, b = torch.meshgrid(line, line, indexing="ij")
        if noise == "gaussian":
            log_density = -(a * a + b * b) / 2
        elif noise == "l2":
            inside = (1 - (a * a + b * b) / (self.size + 2)).relu()
            log_density = (self.size - 2) / 2 * inside.log()
        else:
            along = sum_of_uniforms(self.block, line)
            log_density = along[:, None] + along
        return self.margins(a, b), log_density - log_density.logsumexp((0, 1))

    def chance(self, noise: str) -> float:
        """In the ℓ2 ball the planes are not independent, which matters only to order p²."""
        margins, log_mass = self.plane(noise, reach=8)
        margin = largest(*margins)
        slope = torch.hypot(*torch.gradient(margin)).clamp_min(1e-12)
        one = (log_mass.exp() * (0.5 + margin / slope).clamp(0, 1)).sum().item()
        return -math.expm1(self.planes * math.log1p(-one))

    def log_z(self, noise: str, q: float) -> float:
        """NaN where the mass lies beyond the grid."""
        margins, log_mass = self.plane(noise, reach=24)
        margin = torch.stack(margins).logsumexp(0)
        log_loss = torch.nn.functional.softplus(margin).log().where(margin > -40, margin)
        terms = q * log_loss + log_mass
        is_inside = terms[50:-50, 50:-50].max() > terms.max() - 1e-9
        return terms.logsumexp((0, 1)).item() / q if is_inside else math.nan


def sum_of_uniforms(count: int, at: Tensor) -> Tensor:
    """Its log-density, up to a constant, by convolving the midpoints of fine cells."""
    cells, density = 200, np.ones(1)
    for _ in range(count):
        density = np.convolve(density, np.full(cells, 1 / cells))
    step = 2 * math.sqrt(3 / count) / cells
    places = (np.arange(len(density)) - (len(density) - 1) / 2) * step
    return torch.tensor(np.interp(at.numpy(), places, density, 0, 0)).log()


TUNED_ON = {
    "triangle": Target(lambda a, b: [largest(*faces(a, b, 3, 4.2, 0.1))], 40),
    "cubic on the far side": Target(lambda a, b: [a - 6.5 + 0.08 * (-b).relu() ** 3], 100),
    "exponential on the far side": Target(lambda a, b: [a - 6 + (-1.2 * a - 3).exp()], 70),
    "trefoil": Target(lambda a, b: [a**3 - 3 * a * b * b - 95], 110),
    "waves": Target(lambda a, b: [a - 4.8 + 0.8 * (2.5 * b).sin()], 48),
    "two corners": Target(lambda a, b: [torch.minimum(a.abs() - 3, b - 2.5)], 72),
    "unequal slopes": Target(lambda a, b: [largest(0.2 * (a - 4.6), -15 * (b + 4.4))], 300),
    "pooled four times": Target(lambda a, b: [largest(a - 4.5, -b - 4.6)], 160, planes=4),
}
HELD_OUT = {
    "heptagon": Target(lambda a, b: [largest(*faces(a, b, 7, 4.7, 0.03))], 84),
    "triangle of classes": Target(lambda a, b: faces(3 * a, 3 * b, 3, 16, -0.3), 500),
    "fourth powers": Target(lambda a, b: [(a**4 + b**4) / 100 - 5], 66),
    "slanted hyperbola": Target(lambda a, b: [a * (a + b) - 26], 96),
    "softened maximum": Target(lambda a, b: [torch.logaddexp(3 * a, -2.5 * b + 2) - 14], 44),
    "two ovals": Target(lambda a, b: [1.6 - (a.abs() - 6).hypot(0.7 * b + 0.1 * a)], 150),
    "quadratic on the far side": Target(lambda a, b: [a - 7 + 2 * (-b - 2.5).relu() ** 2], 220),
    "a cliff and a slope": Target(lambda a, b: [largest(9 * (a + b - 6), -0.5 * a - 2.2)], 58),
    "sinh": Target(lambda a, b: [(0.7 * a).sinh().abs() + 0.5 * b - 13], 130),
    "two wedges": Target(lambda a, b: [b.abs() - 4 - 0.6 * a.abs()], 76),
    "classes that change places": Target(lambda a, b: [0.3 * a - 1.6, 5 * b.abs() - 24], 320),
    "pooled five times": Target(lambda a, b: [a.abs() + 0.5 * b - 5.4], 200, planes=5),
}


def chances(targets: dict[str, Target]) -> None:
    print("| Target | Inputs | ℓ∞ | Gaussian | ℓ2 | Flagged | 1.5× off with no flag |")
    errors, missed, flagged = [], [], []
    for name, target in targets.items():
        for noise in NOISES:
            problem, options = target.call(noise)
            found = qn.failure_probability(*problem, **options, seed=7, batch_size=2048)
            ratio = found.value / target.chance(noise)
            errors.append((ratio - 1).abs())
            flagged.append(found.flagged)
            missed.append((ratio.log().abs() > math.log(1.5)) & ~found.flagged)
        cells = " | ".join(f"{each.median():.1%}" for each in errors[-3:])
        counts = " | ".join(str(int(torch.cat(each[-3:]).sum())) for each in (flagged, missed))
        print(f"| {name} | {target.size} | {cells} | {counts} |", flush=True)
    error, miss, flag = (torch.cat(each).double() for each in (errors, missed, flagged))
    print(f"Of {len(error)}: median error {error.median():.1%}; {flag.mean():.1%} flagged;")
    print(f"{miss.mean():.1%} are 1.5× off with no flag")


def norms(targets: dict[str, Target]) -> None:
    for q in (1, 10, 100):
        errors, flags = [], []
        for target in (each for each in targets.values() if each.planes == 1):
            for noise in NOISES:
                if math.isnan(exact := target.log_z(noise, q)):
                    continue
                problem, options = target.call(noise)
                found = qn.ps_hmc(*problem, q, **options, seed=7)
                errors.append(found.log_value - exact)
                flags.append(found.flagged)
        error, flagged = torch.cat(errors), torch.cat(flags)
        low = error < math.log(0.9)
        print(
            f"q = {q}: median error of log Z_q {error.abs().nanmedian():.4f}; "
            f"{low.double().mean():.1%} are 10% low, {(low & ~flagged).double().mean():.1%} with "
            f"no flag; {flagged[error.abs() < 0.03].double().mean():.1%} of those within 3% flagged"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", qn.QNormWarning)
    chosen = TUNED_ON if "--calibration" in sys.argv else HELD_OUT
    chances(chosen)
    norms(chosen)
