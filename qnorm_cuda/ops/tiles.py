"""Workspaces with a value for each tile of a row, and their twins' view of them."""

import torch
from torch import Tensor

from .signature import TILE_SIZE, tiles_of

SLOTS = 7  # kSlots in csrc/math/phases.h


def per_tile(rows: Tensor) -> Tensor:
    """Float64 zeros of shape (..., T) for rows of shape (..., D)."""
    return rows.new_zeros((*rows.shape[:-1], tiles_of(rows.shape[-1])), dtype=torch.float64)


def new_sums(rows: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """The `sums` in which a kernel's phases hand on what they found, for (..., D) rows."""
    shape = shape or (*rows.shape[:-1], tiles_of(rows.shape[-1]))
    return rows.new_empty((*shape, SLOTS), dtype=torch.float64)


def split_tiles(rows: Tensor, fill: float = 0.0) -> Tensor:
    """(..., D) to (..., T, TILE_SIZE), or (..., 1, D) where one tile is enough."""
    size = rows.shape[-1]
    if size <= TILE_SIZE:
        return rows[..., None, :]
    padded = torch.nn.functional.pad(rows, (0, -size % TILE_SIZE), value=fill)
    return padded.unflatten(-1, (-1, TILE_SIZE))


def tile_sums(rows: Tensor) -> Tensor:
    return split_tiles(rows).sum(-1, dtype=torch.float64)
