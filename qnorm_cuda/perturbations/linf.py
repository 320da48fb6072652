"""Uniform noise in an ℓ∞ ball, which is either cut or clamped to the bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..messages import brief
from ..ops import Backend
from .added import Added, added_to
from .box import Box
from .inputs import Bounds, Inputs, PerChannel, clamping, rows_of
from .region import Batch, Perturbation

DEFAULT_EPS = 0.03
LEAST_INSET = 1e-6  # of the bounds' range


@dataclass(frozen=True)
class LinfBall(Perturbation):
    """Noise that is uniform in an ℓ∞ ball. `eps=0.3` stands for `LinfBall(0.3)`.

    Attributes:
        eps: The radius: a number, one for each channel, or a tensor that broadcasts against x.
            0 masks.
        clamp: With False, inputs are uniform where the ball and `bounds` overlap. With True the
            noise is uniform in the whole ball and then clamped, so some lands on the bounds.
    """

    eps: PerChannel
    clamp: bool = field(default=False, kw_only=True)

    has_gradient = True

    def __post_init__(self) -> None:
        if not isinstance(self.clamp, bool):
            raise TypeError(f"clamp must be True or False, got {self.clamp!r}: bounds= sets where")

    def summary(self, bounds: Bounds) -> str:
        edge = clamping(bounds) if self.clamp or bounds is None else f"cut to {brief(bounds)}"
        return f"LinfBall(eps={brief(self.eps)}), {edge}"

    def place(self, inputs: Inputs) -> Callable[[Batch], Box]:
        eps = inputs.size("eps", self.eps)

        def cut(batch: Batch) -> CutBall:
            rows = rows_of(batch.x, batch.examples, eps, inputs.lowest, inputs.highest)
            return cut_ball(batch.backend, batch.x.flatten(1), *rows).held_by(inputs.dtype)

        def clamped(batch: Batch) -> ClampedBall:
            fields = added_to(batch, inputs, eps)
            radius = fields["scale"]
            fields["scale"] = radius.sign()
            return ClampedBall(batch.backend, -radius, radius, inputs.dtype, **fields)

        return clamped if self.clamp else cut


def cut_ball(
    backend: Backend, x: Tensor, eps: Tensor, lowest: Tensor, highest: Tensor
) -> "CutBall":
    lower, upper = (side.clamp_(lowest, highest) for side in (x - eps, x + eps))
    return CutBall(backend, lower, upper, eps, (lowest, highest))


@dataclass(frozen=True)
class ClampedBall(Added, Box):
    """Its points are the noise itself, so the paper's step sizes keep their meaning."""

    input_dtype: torch.dtype

    def widened(self, points: Tensor, factor: Tensor) -> Tensor:
        return points * factor

    def for_ascent(self) -> "CutBall":
        ball = cut_ball(self.backend, self.centre, self.upper, self.lowest, self.highest)
        return ball.held_by(self.input_dtype)


@dataclass(frozen=True)
class CutBall(Box):
    """The box where the ball and the bounds overlap. Its points are the model's inputs."""

    eps: Tensor
    bounds: tuple[Tensor, Tensor]

    points_are_inputs, norm = True, math.inf

    def outermost(self) -> tuple[Tensor, Tensor]:
        """The corners of where points have a meaning."""
        return self.bounds

    def stride(self, share: float) -> Tensor:
        """For `ascent_step`, so that each step covers this share of the radius."""
        return self.eps * share

    def resized(self, x: Tensor, radius: Tensor) -> "CutBall":
        """The ball of another (B, D) radius around the same inputs, within the same bounds."""
        return cut_ball(self.backend, x, radius, *self.bounds)

    def held_by(self, dtype: torch.dtype) -> "CutBall":
        """Draws the walls in to numbers of a half precision, so that no input is rounded out."""
        if dtype.itemsize >= 4:
            return self
        lower, upper = self.lower.to(dtype), self.upper.to(dtype)
        lower = lower.where(lower >= self.lower, lower.nextafter(upper))
        upper = upper.where(upper <= self.upper, upper.nextafter(lower))
        fits = (self.lower <= lower) & (upper <= self.upper)  # a masked coordinate may hold none
        return replace(
            self, lower=lower.where(fits, self.lower), upper=upper.where(fits, self.upper)
        )

    def inside_bounds(self, dtype: torch.dtype) -> "CutBall":
        """This region, drawn back from the bounds by a step that `dtype` can tell.

        Many models clamp their input, and from torch 2.14 a clamp has no gradient at its limits:
        a coordinate that reached one would stay there.
        """
        lowest, highest = (side.nan_to_num(posinf=1, neginf=0) for side in self.bounds)
        least = LEAST_INSET * (highest - lowest).abs()
        low, high = (least.maximum(torch.finfo(dtype).eps * s.abs()) for s in (lowest, highest))
        bounds = self.bounds[0] + low, self.bounds[1] - high
        lower = self.lower.maximum(bounds[0]).minimum(self.upper)
        upper = self.upper.minimum(bounds[1]).maximum(lower)
        return replace(self, lower=lower, upper=upper, bounds=bounds)

    def release(self, points: Tensor, inner: Box) -> Tensor:
        """Moves what `inner`, from `inside_bounds`, held back the rest of the way."""
        for held, wall in ((inner.lower, self.lower), (inner.upper, self.upper)):
            points = torch.where(points == held[:, None], wall[:, None], points)
        return points

    def without_bounds(self, x: Tensor) -> "CutBall":
        """The whole ball around (B, D) inputs. Its `outermost` is still the bounds."""
        return replace(self, lower=x - self.eps, upper=x + self.eps)
