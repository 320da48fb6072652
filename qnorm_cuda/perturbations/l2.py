"""Uniform noise in an ℓ2 ball."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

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
from .region import Batch, Perturbation, Region, kernel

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
        return RoundBall(self.backend, self.centre, self.scale, walls, self)


@dataclass(frozen=True)
class RoundBall(Region):
    """Where the ball and the bounds overlap: all that `noise` reaches. Its points are inputs."""

    centre: Tensor
    radius: Tensor
    walls: CutBall  # the smallest box around it
    noise: AddedSphere

    points_are_inputs, norm = True, 2

    ascent_step = kernel(ball_step)
    attack_step = kernel(ball_attack)

    def parameters(self) -> dict[str, Any]:
        return {"centre": self.centre, "radius": self.radius} | self.walls.parameters()

    def new_points(self, count: int) -> Tensor:
        return self.walls.new_points(count)

    def draw(self, counter: Tensor, out: Tensor | None = None) -> Tensor:
        position = self.new_points(counter.shape[1]) if out is None else out
        self.noise.write(position, self.noise.draw(counter))
        return position

    def stride(self, share: float) -> Tensor:
        return self.radius * share

    def outermost(self) -> tuple[Tensor, Tensor]:
        return self.walls.bounds

    def resized(self, x: Tensor, radius: Tensor) -> "RoundBall":
        walls, noise = self.walls.resized(x, radius), replace(self.noise, scale=radius)
        return replace(self, radius=radius, walls=walls, noise=noise)

    def inside_bounds(self, dtype: torch.dtype) -> "RoundBall":
        """The centre moves in with the walls, and the radius shrinks by as much."""
        outer, inner = self.walls, self.walls.inside_bounds(dtype)
        most = self.stride(MOST_INSET / math.sqrt(self.radius.shape[1]))
        lower = inner.lower.minimum(outer.lower + most)
        upper = inner.upper.maximum(outer.upper - most).maximum(lower)
        centre = self.centre.clamp(lower, upper)
        moved = (centre - self.centre.clamp(outer.lower, outer.upper)) / self.radius
        radius = self.radius * (1 - moved.nan_to_num(0, 0, 0).norm(dim=1, keepdim=True)).relu()
        walls = replace(inner, lower=lower, upper=upper)
        return replace(self, centre=centre, radius=radius, walls=walls)

    def release(self, points: Tensor, inner: "RoundBall") -> Tensor:
        """This may leave the ball by a hair, so an `ascent_step` must follow."""
        return self.walls.release(points, inner.walls)
