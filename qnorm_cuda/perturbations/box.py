"""The uniform distribution on a box: the base of the ℓ∞ ball, and of every transform."""

import abc
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..ops import anneal, attack, box, hmc, records, tilt
from .region import Batch, Region, kernel

PUBLISHED_STEP = 0.25  # of the paper's random walk, as a share of a parameter's range


@dataclass(frozen=True)
class Box(Region):
    """Points are uniform between (B, P) corners."""

    lower: Tensor
    upper: Tensor

    first_lean = 2.5

    draw_into = kernel(box.box_uniform)
    ascent_step = kernel(box.pgd_step)
    attack_step = kernel(attack.box_attack)
    tilt_draw = kernel(tilt.tilt_draw)
    tilt_log_density = kernel(tilt.tilt_log_density)
    tilt_update = kernel(tilt.tilt_update)
    fit_step = kernel(records.fit_step)
    anneal_turn = kernel(anneal.anneal_turn)
    hmc_leapfrog = kernel(hmc.hmc_leapfrog)
    hmc_turn = kernel(hmc.hmc_turn)

    def parameters(self) -> dict[str, Tensor]:
        return {"lower": self.lower, "upper": self.upper}

    def new_points(self, count: int) -> Tensor:
        return self.lower.new_empty(len(self.lower), count, self.lower.shape[1])

    def from_normal(self, latent: Tensor) -> Tensor:
        return torch.lerp(self.lower[:, None], self.upper[:, None], torch.special.ndtr(latent))

    def from_uniform(self, cube: Tensor) -> Tensor:
        return torch.lerp(self.lower[:, None], self.upper[:, None], cube.to(self.lower))

    def tilt_of(self, gradient: Tensor) -> Tensor:
        return gradient * ((self.upper - self.lower) / 2)[:, None]

    def widened(self, points: Tensor, factor: Tensor) -> Tensor:
        middle = torch.lerp(self.lower, self.upper, 0.5)[:, None]
        return torch.lerp(middle, points, factor).clamp(*(t[:, None] for t in self.outermost()))

    def outermost(self) -> tuple[Tensor, Tensor]:
        return self.lower, self.upper


class Cube(Box):
    """A transform's parameters, each a fraction of its range: in float64 for a random walk."""

    describes_points = True
    published_steps: ClassVar[tuple[float, ...]] = (PUBLISHED_STEP,)

    def __init__(self, batch: Batch, dimensions: int) -> None:
        dtype = batch.x.dtype if batch.uses_gradient else torch.float64
        origin = batch.x.new_zeros(len(batch.x), dimensions, dtype=dtype)
        super().__init__(batch.backend, origin, origin + 1)
        self.x = batch.x

    @abc.abstractmethod
    def write(self, inputs: Tensor, points: Tensor) -> None: ...

    def stride(self, share: float) -> Tensor:
        return self.upper * (share / 2)

    def inside_bounds(self, dtype: torch.dtype) -> "Cube":
        return self

    def release(self, points: Tensor, inner: Box) -> Tensor:
        return points
