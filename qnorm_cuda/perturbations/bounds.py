"""The range that inputs must lie in."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

PerChannel = float | Sequence[float] | Tensor
Bounds = tuple[PerChannel, PerChannel] | None


def per_coordinate(name: str, value: PerChannel, x: Tensor) -> Tensor:
    """Spreads a number, a value for each channel, or a map over one example's D coordinates."""
    try:
        spread = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
        if spread.dim() == 1:
            spread = spread.view(-1, *[1] * (x.dim() - 2))
        return spread.broadcast_to(1, *x.shape[1:]).flatten()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"{name} must be a number, or one for each of x's {x.shape[1]} channels, got {value!r}"
        ) from None


def check_bounds(bounds: Bounds, x: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest value of each coordinate, once x is known to lie between them."""
    if bounds is None:
        bounds = (-math.inf, math.inf)
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(f"bounds must be a pair (lowest, highest) or None, got {bounds!r}")
    lowest, highest = (per_coordinate("each of bounds", side, x) for side in bounds)
    if not (lowest < highest).all():
        raise ValueError(f"bounds must be (lowest, highest) with lowest < highest, got {bounds!r}")
    if len(x):
        least, most = (side.double().cpu() for side in x.flatten(1).aminmax(dim=0))
        # Resizing and normalising leave rounding errors.
        slack = max(torch.finfo(x.dtype).eps, 1e-5) * most.abs().maximum(least.abs()).clamp_min(1)
        if (least < lowest - slack).any() or (most > highest + slack).any():
            raise ValueError(
                f"x ranges from {least.min():.3g} to {most.max():.3g}, outside bounds={bounds!r}. "
                "If it is normalised, normalise inside the model instead, or pass per-channel "
                "bounds and eps in the normalised units; bounds=None sets no limits"
            )
    return lowest, highest
