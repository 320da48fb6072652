"""A call's clean inputs, and the range that every perturbed input must stay in."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..messages import UsageError, brief

PerChannel = float | Sequence[float] | Tensor
Bounds = tuple[PerChannel, PerChannel] | None

LEAST_SLACK = 1e-5  # resizing and normalising leave x this far outside its bounds
LEAST_LEVELS = 8  # noise should span this many roundings of the model's dtype
LEAST_WHITE = 8  # normalised pixels stay well below this


class Inputs:
    """All of x, once it is known to lie within `bounds`.

    Attributes:
        dtype: What the model will round its input to.
        lowest, highest: The bounds of each coordinate, as `spread` gives them.
        magnitude: That of x, or the largest at each coordinate.
    """

    def __init__(self, x: Tensor, bounds: Bounds, dtype: torch.dtype) -> None:
        self.x, self.bounds, self.dtype = x, bounds, dtype
        self.magnitude = torch.zeros((), device="cpu")
        sides = (-math.inf, math.inf) if bounds is None else bounds
        if not hasattr(sides, "__len__") or len(sides) != 2:
            raise ValueError(
                f"bounds must be a pair (lowest, highest) or None, got {brief(bounds)}"
            )
        self.lowest, self.highest = (self.spread("each of bounds", side) for side in sides)
        if not (self.lowest < self.highest).all():
            raise ValueError(
                f"bounds must be (lowest, highest) with lowest < highest, got {brief(bounds)}"
            )
        if len(x):
            self._check_range()

    def spread(self, name: str, value: PerChannel) -> Tensor:
        """A number, a value for each channel, or a map, as float64 that broadcasts against x."""
        x = self.x
        try:
            spread = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
            if spread.dim() == 1:
                spread = spread.view(-1, *[1] * (x.dim() - 2))
            spread = spread[(None,) * (x.dim() - spread.dim())]
            spread.broadcast_to(x.shape)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(
                f"{name} must be a number, one for each of x's {x.shape[1]} channels, or a tensor "
                f"that broadcasts against x, such as {(len(x), *[1] * (x.dim() - 1))} for one "
                f"value an example; got {brief(value)}"
            ) from None
        return spread

    def size(self, name: str, value: PerChannel, shared_by: int = 1) -> Tensor:
        """A noise's size, checked and spread. An ℓ2 radius is `shared_by` all the coordinates."""
        size = self.spread(name, value)
        if not ((size >= 0) & size.isfinite()).all():
            raise ValueError(f"{name} must be finite and at least 0, got {brief(value)}")
        largest, each = float(size.max()) if size.numel() else 0, 1 / math.sqrt(shared_by)
        if largest and largest * each > (self.highest - self.lowest).max():
            raise UsageError(
                f"{name}={largest:g} is wider than bounds={brief(self.bounds)}. Did you mean "
                f"{largest:g}/255? If x has no such limits, pass bounds=None (--unbounded)"
            )
        moving = self.magnitude * (size > 0).any(0, keepdim=True)
        rounding = torch.finfo(self.dtype).eps * float(moving.max()) / 4
        if 0 < largest * each < LEAST_LEVELS * rounding:
            raise UsageError(
                f"the model takes {self.dtype}, which rounds x by about {rounding:.2g}: too coarse "
                f"for {name}={largest:.2g}. Use the model in a wider dtype, as with model.float()"
            )
        return size

    def _check_range(self) -> None:
        if max(len(self.lowest), len(self.highest)) > 1:
            least = most = self.x.cpu().double()
        else:
            least, most = (side.cpu().double() for side in self.x.aminmax(dim=0))
        self.magnitude = magnitude = most.abs().maximum(least.abs())
        slack = max(torch.finfo(self.x.dtype).eps, LEAST_SLACK) * magnitude.clamp_min(1)
        if not ((least < self.lowest - slack).any() or (most > self.highest + slack).any()):
            return
        cure = (
            "If it is normalised, normalise inside the model instead, or pass per-channel bounds "
            "and eps in the normalised units; bounds=None, or --unbounded, sets no limits"
        )
        if least.min() >= 0 and LEAST_WHITE * self.highest.max() < most.max() <= 255:
            cure = "For pixels up to 255, divide x by 255, or give bounds and eps in those units"
        raise ValueError(
            f"x ranges from {least.min():.3g} to {most.max():.3g}, outside "
            f"bounds={brief(self.bounds)}. {cure}"
        )


def clamping(bounds: Bounds) -> str:
    return "not clamped" if bounds is None else f"clamped to {brief(bounds)}"


def rows_of(batch_x: Tensor, examples: slice, *values: Tensor) -> Tensor:
    """What `Inputs.spread` gave, for one batch: each as (B, D), or (1, D) if all share them."""
    own = torch.broadcast_tensors(*(each if len(each) == 1 else each[examples] for each in values))
    return torch.stack(own).to(batch_x).expand(-1, -1, *batch_x.shape[1:]).flatten(2).contiguous()
