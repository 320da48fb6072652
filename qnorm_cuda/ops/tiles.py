"""Workspaces with a value for each tile of a row, and their twins' view of them."""

import torch
from torch import Tensor

from .signature import SLOTS, TILE_SIZE, tiles_of


def per_tile_shape(rows: Tensor) -> tuple[int, ...]:
    return *rows.shape[:-1], tiles_of(rows.shape[-1])


def per_tile(rows: Tensor) -> Tensor:
    """Float64 zeros of shape (..., T) for rows of shape (..., D)."""
    return rows.new_zeros(per_tile_shape(rows), dtype=torch.float64)


def new_sums(like: Tensor, tiles: tuple[int, ...]) -> Tensor:
    """The workspace in which a kernel's phases hand on what they found in each tile."""
    return like.new_empty((*tiles, SLOTS), dtype=torch.float64)


def tile_sums(rows: Tensor) -> Tensor:
    tile = min(rows.shape[-1], TILE_SIZE)
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % tile))
    return padded.unflatten(-1, (-1, tile)).sum(-1, dtype=torch.float64)
