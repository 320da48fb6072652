"""The highest points found so far, kept apart from each other so that they cover many modes."""

import math

import torch
from torch import Tensor

from ...ops.qnorm import nan_to_lowest
from ...perturbations.cube import CubeRegion

LEADERS = 32
APART = 0.2  # a point this close to a higher one in every parameter is dropped


class Leaders:
    """(B, LEADERS, P) points, the highest first. An empty place has a log-loss of -inf."""

    def __init__(self, region: CubeRegion) -> None:
        x = region.target.x
        self.cube = x.new_full((len(x), LEADERS, region.dimensions), 0.5, dtype=torch.float64)
        self.log_loss = x.new_full((len(x), LEADERS), -math.inf)

    def add(self, cube: Tensor, log_loss: Tensor) -> None:
        cube, log_loss = highest_first(
            torch.cat([self.cube, cube], dim=1),
            torch.cat([self.log_loss, nan_to_lowest(log_loss)], dim=1),
        )
        # A third faster than masking the comparisons with tril().
        not_higher = cube.new_full((cube.shape[1],) * 2, math.inf).triu()
        crowded = torch.cdist(cube, cube, p=math.inf).add_(not_higher).amin(-1) < APART
        cube, log_loss = highest_first(cube, log_loss.masked_fill(crowded, -math.inf))
        self.cube, self.log_loss = cube[:, :LEADERS], log_loss[:, :LEADERS]


def highest_first(cube: Tensor, log_loss: Tensor) -> tuple[Tensor, Tensor]:
    log_loss, order = log_loss.sort(dim=1, descending=True, stable=True)
    return cube.gather(1, order[..., None].expand_as(cube)), log_loss
