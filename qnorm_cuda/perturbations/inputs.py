"""A call's clean inputs, and the range that every perturbed input must stay in."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

PerChannel = float | Sequence[float] | Tensor
Bounds = tuple[PerChannel, PerChannel] | None

LEAST_SLACK = 1e-5  # resizing and normalising leave x this far outside its bounds


class Inputs:
    """All of x, once it is known to lie within `bounds`.

    Attributes:
        dtype: What the model will round its input to.
        lowest, highest: The bounds of each coordinate, as `spread` gives them.
        largest: The largest magnitude in x.
    """

    def __init__(self, x: Tensor, bounds: Bounds, dtype: torch.dtype) -> None:
        self.x, self.bounds, self.dtype, self.largest = x, bounds, dtype, 0.0
        sides = (-math.inf, math.inf) if bounds is None else bounds
        if not hasattr(sides, "__len__") or len(sides) != 2:
            raise ValueError(f"bounds must be a pair (lowest, highest) or None, got {bounds!r}")
        self.lowest, self.highest = (self.spread("each of bounds", side) for side in sides)
        if not (self.lowest < self.highest).all():
            raise ValueError(
                f"bounds must be (lowest, highest) with lowest < highest, got {bounds!r}"
            )
        if len(x):
            self._check_range()

    def spread(self, name: str, value: PerChannel) -> Tensor:
        """A number, a value for each channel, or a map, as (1, D) float64 on the CPU."""
        x = self.x
        try:
            spread = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
            if spread.dim() == 1:
                spread = spread.view(-1, *[1] * (x.dim() - 2))
            return spread.broadcast_to(1, *x.shape[1:]).flatten(1)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                f"{name} must be a number, or one for each of x's {x.shape[1]} channels, "
                f"got {value!r}"
            ) from None

    def _check_range(self) -> None:
        least, most = (side.double().cpu() for side in self.x.flatten(1).aminmax(dim=0))
        magnitude = most.abs().maximum(least.abs())
        self.largest = float(magnitude.max())
        slack = max(torch.finfo(self.x.dtype).eps, LEAST_SLACK) * magnitude.clamp_min(1)
        if (least < self.lowest - slack).any() or (most > self.highest + slack).any():
            raise ValueError(
                f"x ranges from {least.min():.3g} to {most.max():.3g}, outside "
                f"bounds={self.bounds!r}. If it is normalised, normalise inside the model instead, "
                "or pass per-channel bounds and eps in the normalised units; bounds=None sets no "
                "limits"
            )
