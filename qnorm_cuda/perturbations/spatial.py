"""Flips, scaling, rotation and shifts."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops.warp import place, spatial_warp
from .box import PUBLISHED_STEP, Cube
from .inputs import Inputs
from .region import Batch, Perturbation

FRESH = 10.0  # a reflected step this long forgets where it began
PUBLISHED_STEPS = (FRESH, FRESH, PUBLISHED_STEP, PUBLISHED_STEP, PUBLISHED_STEP)


@dataclass(frozen=True, kw_only=True)
class Spatial(Perturbation):
    """The paper's transform: pad by reflection, flip, resize, rotate, and crop to the first size.

    Attributes:
        flip: The chance of a left-right flip.
        rotation: Degrees anticlockwise: a (least, most) pair, or r for (-r, r).
        scale: A (least, most) pair of factors, or s for (1 - s, 1 + s).
        shift: Each side's padding as a share of that dimension, rounded up to whole pixels. The
            crop lies anywhere in the resized image, so at scale 1 this is the largest shift.
    """

    flip: float = 0.5
    rotation: float | tuple[float, float] = 10.0
    scale: float | tuple[float, float] = (0.9, 1.1)
    shift: float = 0.125

    def __post_init__(self) -> None:
        if isinstance(self.flip, bool) and self.flip:
            raise ValueError("flip is a chance: use 0.5 for random flips, or 1.0 to flip always")
        for name, value in (("flip", self.flip), ("shift", self.shift)):
            if not isinstance(value, numbers.Real) or not 0 <= value <= 1:
                raise ValueError(f"{name} must be a share between 0 and 1, got {value!r}")
        least = self.ranges[1]
        if (1 + 2 * self.shift) * least < 1 - 1e-9:
            raise ValueError(
                f"scale={self.scale!r} with shift={self.shift!r} could leave less than a whole "
                f"crop: the least scale must be {1 / (1 + 2 * self.shift):.4g} or more"
            )

    @property
    def ranges(self) -> tuple[float, ...]:
        scale = read_range("scale", self.scale, 1)
        return (float(self.flip), *scale, *read_range("rotation", self.rotation, 0))

    def place(self, inputs: Inputs) -> Callable[[Batch], "SpatialCube"]:
        if inputs.x.dim() != 4:
            shape = tuple(inputs.x.shape)
            raise ValueError(f"Spatial needs images of shape (B, C, H, W), got {shape}")
        return lambda batch: SpatialCube(batch, self)


def read_range(name: str, value: Any, centre: float) -> tuple[float, float]:
    try:
        pair: Any = (centre - value, centre + value) if isinstance(value, numbers.Real) else value
        least, most = map(float, pair)
    except (TypeError, ValueError):
        least = most = math.nan
    if not -math.inf < least <= most < math.inf:
        raise ValueError(f"{name} must be a (least, most) pair or a half-width >= 0, got {value!r}")
    return least, most


class SpatialCube(Cube):
    """Its five parameters are the flip, the scale, the rotation, and the crop's left and top."""

    same_for_all, published_steps = ("ranges",), PUBLISHED_STEPS

    def __init__(self, batch: Batch, spatial: Spatial) -> None:
        super().__init__(batch, dimensions=5)
        self.ranges = self.x.new_tensor(spatial.ranges, dtype=torch.float64)
        self.size = height, width = self.x.shape[2], self.x.shape[3]
        self.pad = math.ceil(spatial.shift * height - 1e-9), math.ceil(spatial.shift * width - 1e-9)

    def write(self, inputs: Tensor, points: Tensor) -> None:
        warped = inputs.unflatten(2, self.x.shape[1:])
        spatial_warp(self.backend, warped, self.x, points, self.ranges, *self.pad)

    def describe(self, points: Tensor) -> dict[str, Tensor]:
        placed = place(points, self.ranges, self.size, self.pad)
        down, right = (
            (placed.resized[axis] - self.size[axis]) / 2 - placed.corner[axis] for axis in (0, 1)
        )
        turned = {"flip": placed.flip, "scale": placed.scale, "degrees": placed.degrees}
        return turned | {"pixels_right": right, "pixels_down": down}
