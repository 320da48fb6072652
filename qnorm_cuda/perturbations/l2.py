"""Uniform noise in an ℓ2 ball."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..messages import brief
from ..ops.attack import ball_attack
from ..ops.ball import ball_step
from .added import Added, added_to, open_side
from .inputs import Bounds, Inputs, PerChannel, clamping
from .linf import CutBall, cut_ball
from .normal import Sphere
from .region import Batch, Perturbation, kernel

# The first d coordinates of a uniform point on the sphere in d + 2 are uniform in the ball.
HIDDEN_COORDINATES = 2
MOST_INSET = 0.01  # the share of the radius that drawing back from the bounds may cost


@dataclass(frozen=True)
class L2Ball(Perturbation):
    """Noise that is uniform in an ℓ2 ball, added and then clamped to `bounds`.

    Attributes:
        eps: The radius: a number, one for each channel, or a tensor that broadcasts against x. The
            ball is that of noise / eps, over the coordinates where eps is not 0.
    """

    eps: PerChannel

    has_gradient = True

    def summary(self, bounds: Bounds) -> str:
        return f"L2Ball(eps={brief(self.eps)}), {clamping(bounds)}"

    def place(self, inputs: Inputs) -> Callable[[Batch], "AddedSphere"]:
        eps = inputs.size("eps", self.eps, shared_by=math.prod(inputs.x.shape[1:]))

        def around(batch: Batch) -> AddedSphere:
            fields = added_to(batch, inputs, eps)
            free = pad(fields["scale"].sign(), (0, HIDDEN_COORDINATES), value=1)
            dimensions = free.sum(1)
            hinge = open_side(fields, fields["scale"] / dimensions.sqrt()[:, None])
            hinge = pad(hinge, (0, HIDDEN_COORDINATES))
            return AddedSphere(batch.backend, free, hinge, dimensions, **fields)

        return around


@dataclass(frozen=True)
class AddedSphere(Added, Sphere):
    def for_ascent(self) -> "RoundBall":
        walls = cut_ball(self.backend, self.centre, self.scale, self.lowest, self.highest)
        return RoundBall(**vars(walls), centre=self.centre, noise=self)


@dataclass(frozen=True)
class RoundBall(CutBall):
    """All that `noise` reaches: where the ball of radius `eps` overlaps the box around it."""

    centre: Tensor
    noise: AddedSphere

    norm = 2

    ascent_step = kernel(ball_step)
    attack_step = kernel(ball_attack)

    def parameters(self) -> dict[str, Tensor]:
        return {"centre": self.centre, "radius": self.eps} | super().parameters()

    def draw_into(self, position: Tensor, counter: Tensor) -> None:
        self.noise.write(position, self.noise.draw(counter))

    def resized(self, x: Tensor, radius: Tensor) -> "RoundBall":
        walls = vars(super().resized(x, radius))
        return replace(self, **walls, noise=replace(self.noise, scale=radius))

    def inside_bounds(self, dtype: torch.dtype) -> "RoundBall":
        """The centre moves in with the walls, and the radius shrinks by as much.

        So `release` may leave the ball by a hair, and an `ascent_step` must follow it.
        """
        inner, most = (
            super().inside_bounds(dtype),
            self.stride(MOST_INSET / math.sqrt(self.eps.shape[1])),
        )
        lower = inner.lower.minimum(self.lower + most)
        upper = inner.upper.maximum(self.upper - most).maximum(lower)
        centre = self.centre.clamp(lower, upper)
        moved = (centre - self.centre.clamp(self.lower, self.upper)) / self.eps
        eps = self.eps * (1 - moved.nan_to_num(0, 0, 0).norm(dim=1, keepdim=True)).relu()
        return replace(self, lower=lower, upper=upper, eps=eps, bounds=inner.bounds, centre=centre)
