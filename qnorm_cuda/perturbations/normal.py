"""The standard normal distribution and the unit sphere: the bases of Gaussian and ℓ2 noise."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from ..ops import normal, records
from .region import Region, kernel


@dataclass(frozen=True)
class Normal(Region):
    """`Base` in ops/normal.py says what its fields are."""

    free: Tensor
    hinge: Tensor
    dimensions: Tensor

    on_sphere: ClassVar[bool] = False
    is_bounded: ClassVar[bool] = False
    first_lean = normal.LONGEST_SHIFT

    draw_into = kernel(normal.normal_plain)
    tilt_draw = kernel(normal.normal_draw)
    tilt_log_density = kernel(normal.normal_log_density, sums_beside="log_density")
    tilt_update = kernel(normal.normal_update)
    anneal_turn = kernel(normal.normal_turn)

    def fit_step(self, *given: Any, gradient: Tensor, keeps_reach: int) -> None:
        fit, record, log_loss, objective = given
        records.record_fit(self.backend, fit, record, log_loss, objective, keeps_reach)
        self.tilt_update(fit, gradient=gradient)

    def parameters(self) -> dict[str, Any]:
        tensors = {"free": self.free, "hinge": self.hinge, "dimensions": self.dimensions}
        return tensors | {"on_sphere": int(self.on_sphere)}

    def new_points(self, count: int) -> Tensor:
        return self.free.new_empty(len(self.free), count, self.free.shape[1])

    def from_normal(self, latent: Tensor) -> Tensor:
        points = latent * self.free[:, None]
        return points / points.norm(dim=2, keepdim=True) if self.on_sphere else points

    def tilt_of(self, gradient: Tensor) -> Tensor:
        return gradient

    def widened(self, points: Tensor, factor: Tensor) -> Tensor:
        return points * factor


class Sphere(Normal):
    """Points are the directions of normal draws, so they are uniform on the unit sphere."""

    on_sphere = is_bounded = True

    def tilt_of(self, gradient: Tensor) -> Tensor:
        return gradient / self.dimensions.sqrt()[:, None, None]

    def steep_tilt_of(self, gradient: Tensor) -> Tensor:
        """A shift t has the slope t · √(dimensions + |t|²)."""
        steepness = gradient.norm(dim=2, keepdim=True) / self.dimensions[:, None, None]
        return self.tilt_of(gradient) / (0.5 + (0.25 + steepness**2).sqrt()).sqrt()
