"""A frozen mixture of tilts: the proposal that the scored draws and chains start from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.box import lots
from ..ops.signature import tiles_of
from ..ops.tilt import tilt_draw, tilt_log_density
from ..perturbations.box import Box
from ..target.state import Scratch


@dataclass(frozen=True)
class Mixture:
    box: Box
    tilts: Tensor  # (B, M, D)
    shares: Tensor  # (B, M) float64, summing to 1

    def allot(self, counter: Tensor, turn: Tensor, turns: int) -> Tensor:
        """The components of some of `turns` draws, which together match the shares closely.

        Turns that belong together share their counter: this is systematic sampling.
        """
        quantiles = (turn + lots(self.box.backend, counter)) / turns
        return torch.searchsorted(self.shares.cumsum(1)[:, :-1].contiguous(), quantiles)

    def draw(self, component: Tensor, counter: Tensor, point: Tensor, points: int) -> Tensor:
        box, position = self.box, self.box.empty(component.shape[1])
        tilt_draw(
            box.backend,
            position,
            self.tilts,
            component,
            box.lower,
            box.upper,
            counter,
            point,
            points,
        )
        return position

    def log_density(self, position: Tensor, scratch: Scratch | None = None) -> Tensor:
        """(B, K) float64, with respect to the uniform distribution."""
        (examples, draws, size), box, shares = position.shape, self.box, self.shares
        scratch = scratch or Scratch()
        parts = scratch("density by tile", shares, (*shares.shape, draws, tiles_of(size)))
        tilt_log_density(box.backend, self.tilts, position, box.lower, box.upper, parts)
        terms = torch.sum(parts, -1, out=scratch("density by tilt", parts[..., 0]))
        terms += torch.log(shares, out=scratch("log shares", shares))[..., None]
        return torch.logsumexp(terms, 1, out=scratch("density", shares, (examples, draws)))
