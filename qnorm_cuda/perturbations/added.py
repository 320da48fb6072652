"""Noise that is added to the input and then clamped to the bounds, whatever its distribution."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.added import add_noise, noise_gradient
from .inputs import Inputs, rows_of
from .region import Batch, Region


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
    spread = {"scale": scale, "lowest": inputs.lowest, "highest": inputs.highest}
    return {"centre": centre} | {
        name: rows_of(values, batch.examples, batch.x).expand_as(centre).contiguous()
        for name, values in spread.items()
    }
