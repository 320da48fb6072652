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


def split_tiles(rows: Tensor, fill: float = 0.0) -> Tensor:
    """(..., D) to (..., T, TILE_SIZE), or (..., 1, D) where one tile is enough."""
    size = rows.shape[-1]
    if size <= TILE_SIZE:
        return rows[..., None, :]
    padded = torch.nn.functional.pad(rows, (0, -size % TILE_SIZE), value=fill)
    return padded.unflatten(-1, (-1, TILE_SIZE))


def tile_sums(rows: Tensor) -> Tensor:
    return split_tiles(rows).sum(-1, dtype=torch.float64)
