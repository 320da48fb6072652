"""The first look: low-discrepancy draws, which estimate Z_q and give the search its starts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...ops.qnorm import RunningQNorm
from ...ops.random import Streams
from ...perturbations.cube import CubeRegion
from ...samplers.sobol import SobolStream, sobol_streams
from ..adaptive import pool
from .leaders import Leaders

CHUNK = 16  # not the model's batch size, which must not change who leads


class Spread:
    """Independent replicates of low-discrepancy draws over the whole cube."""

    def __init__(
        self, region: CubeRegion, streams: Streams, powers: list[float], most: int
    ) -> None:
        self.region, self.streams, self.powers = region, streams, powers
        self.replicates = 8 if most >= 32 else 2
        self.draws = most - most % self.replicates
        self.leaders = Leaders(region)
        self.norms = [
            self.new_norm([*powers, *(2 * q for q in powers)]) for _ in range(self.replicates)
        ]
        series = self.points(self.draws // self.replicates, region.dimensions)
        for norm, cubes in zip(self.norms, series, strict=True):
            for cube in cubes:
                log_loss = region.evaluate(cube).log_loss
                norm.add(log_loss)
                for chunk in zip(cube.split(CHUNK, 1), log_loss.split(CHUNK, 1), strict=True):
                    self.leaders.add(*chunk)

    def new_norm(self, powers: list[float]) -> RunningQNorm:
        target = self.region.target
        return RunningQNorm(target.backend, len(target.x), powers, target.x.device)

    def points(self, count: int, dimensions: int) -> list[Iterator[Tensor]]:
        """For each replicate, so many fresh points, in stacks that fill a model call."""
        sobols = sobol_streams(self.streams.take(self.replicates), dimensions)
        return [self._in_stacks(sobol, count) for sobol in sobols]

    def _in_stacks(self, sobol: SobolStream, count: int) -> Iterator[Tensor]:
        target = self.region.target
        for chunks in target.boundary.batching.stacks(-(-count // CHUNK), len(target.x), CHUNK):
            yield sobol.take(min(chunks * CHUNK, count))
            count -= chunks * CHUNK

    def estimates(self, q: float, doubled: bool = False) -> Tensor:
        """(B, replicates) estimates of log Z_q, or of log Z_2q."""
        column = self.powers.index(q) + doubled * len(self.powers)
        return torch.stack([norm.log_value[:, column] for norm in self.norms], dim=1)

    def evenness(self, q: float) -> Tensor:
        """(B,) effective draws over all draws: 1 where the loss is flat."""
        ratio = pool(self.estimates(q), q)[0] - pool(self.estimates(q, doubled=True), 2 * q)[0]
        return (2 * q * ratio).exp().nan_to_num(0).clamp_max(1)
