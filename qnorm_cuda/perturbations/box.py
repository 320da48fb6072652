"""The ℓ∞ ball, cut to the bounds."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..messages import warn
from ..ops import Backend
from ..ops.box import box_uniform
from ..target.evaluator import Answer, Evaluator
from ..target.target import Target
from .bounds import Bounds, PerChannel, check_bounds, per_coordinate

DEFAULT_EPS = 0.03


@dataclass(frozen=True)
class Box:
    """The uniform distribution between (B, D) corners."""

    backend: Backend
    lower: Tensor
    upper: Tensor
    eps: Tensor  # (D,)
    bounds: tuple[Tensor, Tensor]  # (D,) each

    def inside_bounds(self, dtype: torch.dtype) -> "Box":
        """The same box, drawn back from the bounds by a step that `dtype` can tell.

        Many models clamp their input, and from torch 2.14 a clamp has no gradient at its limits:
        a coordinate that reached one would stay there.
        """
        lowest, highest = (side.nan_to_num(posinf=1, neginf=0) for side in self.bounds)
        floor = 1e-6 * (highest - lowest).abs()
        low, high = (floor.maximum(torch.finfo(dtype).eps * s.abs()) for s in (lowest, highest))
        lower = self.lower.maximum(self.bounds[0] + low).minimum(self.upper)
        upper = self.upper.minimum(self.bounds[1] - high).maximum(lower)
        return replace(self, lower=lower, upper=upper)

    def empty(self, draws: int) -> Tensor:
        return self.lower.new_empty(len(self.lower), draws, self.lower.shape[1])

    def draw(self, counter: Tensor, out: Tensor | None = None) -> Tensor:
        position = self.empty(counter.shape[1]) if out is None else out
        box_uniform(self.backend, position, self.lower, self.upper, counter)
        return position

    def sample(self, evaluate: Evaluator, counter: Tensor) -> Answer:
        shape = (*counter.shape[:2], self.lower.shape[1])
        return evaluate(self.draw(counter, evaluate.scratch("draws", self.lower, shape)))

    def worst_transform(self) -> dict[str, Tensor]:
        return {}


class Ball:
    """Checks `eps` and `bounds` against all of x once, then makes each batch's box."""

    def __init__(self, eps: PerChannel, bounds: Bounds, x: Tensor) -> None:
        self.eps = per_coordinate("eps", eps, x)
        if not ((self.eps >= 0) & self.eps.isfinite()).all():
            raise ValueError(f"eps must be finite and at least 0, got {eps!r}")
        self.lowest, self.highest = check_bounds(bounds, x)
        self._largest = float(x.abs().max()) if len(x) else 0.0
        if (self.eps > self.highest - self.lowest).all():
            largest = float(self.eps.max())
            warn(f"eps={largest:g} is wider than bounds={bounds!r}. Did you mean {largest:g}/255?")

    def around(self, target: Target) -> Box:
        x = target.x
        if target.examples.start == 0:
            self._check_resolution(target.boundary.model.input_dtype)
        eps, lowest, highest = (side.to(x) for side in (self.eps, self.lowest, self.highest))
        lower, upper = (torch.clamp(side, lowest, highest) for side in (x - eps, x + eps))
        return Box(target.backend, lower, upper, eps.contiguous(), (lowest, highest))

    def _check_resolution(self, dtype: torch.dtype) -> None:
        rounding, eps = torch.finfo(dtype).eps * self._largest / 4, float(self.eps.max())
        if 0 < eps < 8 * rounding:
            warn(
                f"The model takes {dtype}, which rounds x by about {rounding:.2g}: too coarse for "
                f"eps={eps:.2g}, so inputs can leave the ball. Use the model in a wider dtype."
            )
