"""Noise that is added to the input and then clamped to the bounds, whatever its distribution."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.added import add_noise, noise_gradient
from .inputs import Inputs, rows_of
from .region import Batch, Region

ON_A_BOUND = 0.25  # an input this few standard deviations from a bound counts as lying on it


@dataclass(frozen=True, kw_only=True)
class Added(Region):
    """Inputs are clamp(centre + scale · point, lowest, highest). A base supplies the points."""

    centre: Tensor
    scale: Tensor
    lowest: Tensor
    highest: Tensor

    def write(self, inputs: Tensor, points: Tensor) -> None:
        add_noise(self.backend, inputs, points, *self._map())

    def pull_back(self, points: Tensor, gradient: Tensor) -> Tensor:
        pulled = torch.empty_like(points)
        noise_gradient(self.backend, pulled, points, gradient, *self._map())
        return pulled

    def _map(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.centre, self.scale, self.lowest, self.highest


def added_to(batch: Batch, inputs: Inputs, scale: Tensor) -> dict[str, Tensor]:
    """The (B, D) fields of `Added` for one batch, from a scale that `Inputs.spread` gave."""
    centre = batch.x.flatten(1)
    rows = rows_of(batch.x, batch.examples, scale, inputs.lowest, inputs.highest)
    scale, lowest, highest = rows.expand(-1, *centre.shape).contiguous()
    return {"centre": centre, "scale": scale, "lowest": lowest, "highest": highest}


def open_side(fields: dict[str, Tensor], deviation: Tensor) -> Tensor:
    """1 where the clamp undoes all negative noise of this size, -1 for positive, and else 0."""
    centre, near = fields["centre"], ON_A_BOUND * deviation
    on_lowest, on_highest = centre - fields["lowest"] < near, fields["highest"] - centre < near
    return on_lowest.to(centre) - on_highest.to(centre)
