"""Uniform noise in an ℓ∞ ball that is cut to the bounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..messages import brief, warn
from .box import Box
from .inputs import Inputs, PerChannel, rows_of
from .region import Batch, Perturbation

DEFAULT_EPS = 0.03
LEAST_LEVELS = 8  # eps should span this many roundings of the model's dtype
LEAST_INSET = 1e-6  # of the bounds' range


@dataclass(frozen=True)
class LinfBall(Perturbation):
    """What `eps=` stands for."""

    eps: PerChannel

    has_gradient = True

    def place(self, inputs: Inputs) -> Callable[[Batch], "CutBall"]:
        eps = inputs.spread("eps", self.eps)
        if not ((eps >= 0) & eps.isfinite()).all():
            raise ValueError(f"eps must be finite and at least 0, got {brief(self.eps)}")
        largest, rounding = (
            float(eps.max()) if eps.numel() else 0,
            torch.finfo(inputs.dtype).eps * inputs.largest / 4,
        )
        if largest and (eps > inputs.highest - inputs.lowest).all():
            warn(
                f"eps={largest:g} is wider than bounds={brief(inputs.bounds)}. "
                f"Did you mean {largest:g}/255?"
            )
        if 0 < largest < LEAST_LEVELS * rounding:
            warn(
                f"The model takes {inputs.dtype}, which rounds x by about {rounding:.2g}: too "
                f"coarse for eps={largest:.2g}, so inputs can leave the ball. Use the model in a "
                "wider dtype."
            )

        def around(batch: Batch) -> CutBall:
            x = batch.x.flatten(1)
            radius, lowest, highest = (
                rows_of(side, batch.examples, batch.x)
                for side in (eps, inputs.lowest, inputs.highest)
            )
            lower, upper = (torch.clamp(side, lowest, highest) for side in (x - radius, x + radius))
            return CutBall(batch.backend, lower, upper, radius, (lowest, highest))

        return around


@dataclass(frozen=True)
class CutBall(Box):
    """The box where the ball and the bounds overlap. Its points are the model's inputs."""

    eps: Tensor
    bounds: tuple[Tensor, Tensor]

    points_are_inputs = True

    def stride(self, share: float) -> Tensor:
        return self.eps * share

    def inside_bounds(self, dtype: torch.dtype) -> "CutBall":
        lowest, highest = (side.nan_to_num(posinf=1, neginf=0) for side in self.bounds)
        least = LEAST_INSET * (highest - lowest).abs()
        low, high = (least.maximum(torch.finfo(dtype).eps * s.abs()) for s in (lowest, highest))
        lower = self.lower.maximum(self.bounds[0] + low).minimum(self.upper)
        upper = self.upper.minimum(self.bounds[1] - high).maximum(lower)
        return replace(self, lower=lower, upper=upper)

    def release(self, points: Tensor, inner: Box) -> Tensor:
        for held, wall in ((inner.lower, self.lower), (inner.upper, self.upper)):
            points = torch.where(points == held[:, None], wall[:, None], points)
        return points

    def without_bounds(self, x: Tensor) -> tuple["CutBall", tuple[Tensor, Tensor]]:
        return replace(self, lower=x - self.eps, upper=x + self.eps), self.bounds
