"""Warps: a general affine one, and the paper's whole transform as one gather."""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from .operator import Operator
from .signature import Spec

PADDINGS = ("zeros", "border", "reflection")

Warped = Annotated[Tensor, Spec("B K C H W", written=True)]
# The chance of a flip, the least and most scale, and the least and most degrees.
Ranges = Annotated[Tensor, Spec("5", torch.float64)]


@Operator
def affine_warp(
    warped: Warped,
    images: Annotated[Tensor, Spec("B C Y X")],
    theta: Annotated[Tensor, Spec("B K 2 3")],
    nearest: int,
    padding: int,
    align_corners: int,
) -> None:
    """grid_sample(images, affine_grid(theta)), K times an image. `padding` indexes PADDINGS."""
    mode, aligned = "nearest" if nearest else "bilinear", bool(align_corners)
    for draw in range(warped.shape[1]):
        # The grid is a matrix product, which torch may be set to run at low precision in float32.
        grid = affine_grid(theta[:, draw].double(), list(warped[:, draw].shape), aligned)
        warped[:, draw] = grid_sample(images, grid.to(images), mode, PADDINGS[padding], aligned)


def fold(x: Tensor, span: float) -> Tensor:
    """Into [0, span], as mirrors at both ends would."""
    period = 2 * max(span, 1e-30)
    return (x - period * (x / period).round()).abs().clamp(0, span)


class Placement(NamedTuple):
    """The transform that a point of the unit cube stands for."""

    flip: Tensor
    scale: Tensor
    degrees: Tensor
    resized: tuple[Tensor, Tensor]  # height and width
    corner: tuple[Tensor, Tensor]  # the crop's top and left


def place(cube: Tensor, ranges: Tensor, size: tuple[int, int], pad: tuple[int, int]) -> Placement:
    """The cube's five coordinates are flip, scale, rotation, left and top."""
    flip, scale, rotation, left, top = cube.unbind(-1)
    scale = ranges[1] + scale * (ranges[2] - ranges[1])

    def along(axis: int, offset: Tensor) -> tuple[Tensor, Tensor]:
        resized = ((size[axis] + 2 * pad[axis]) * scale).floor().clamp_min(size[axis])
        slack = resized - size[axis]
        return resized, (offset * (slack + 1)).floor().minimum(slack)

    (height, top), (width, left) = along(0, top), along(1, left)
    degrees = ranges[3] + rotation * (ranges[4] - ranges[3])
    return Placement(flip < ranges[0], scale, degrees, (height, width), (top, left))


@Operator
def spatial_warp(
    warped: Warped,
    images: Annotated[Tensor, Spec("B C H W")],
    cube: Annotated[Tensor, Spec("B K 5", torch.float64)],
    ranges: Ranges,
    pad_height: int,
    pad_width: int,
) -> None:
    """Reflect-pad, flip, resize bilinearly, rotate to the nearest pixel with zero fill, crop."""
    size, pad = (images.shape[2], images.shape[3]), (pad_height, pad_width)
    placed = place(cube[:, :, None, None], ranges, size, pad)
    angle = placed.degrees * (math.pi / 180)
    cos, sin = angle.cos().to(images), angle.sin().to(images)
    rows, columns = (torch.arange(n, device=images.device) for n in size)
    down = rows[:, None] + (placed.corner[0] - (placed.resized[0] - 1) / 2).to(images)
    across = columns + (placed.corner[1] - (placed.resized[1] - 1) / 2).to(images)

    def neighbours(axis: int, from_centre: Tensor) -> list[tuple[Tensor, Tensor]]:
        resized, padded = placed.resized[axis].to(images), size[axis] + 2 * pad[axis]
        nearest = (from_centre + (resized - 1) / 2).round()
        kept = nearest.clamp_min(0).minimum(resized - 1)
        x = (torch.full_like(resized, padded) / resized * (kept + 0.5) - 0.5).clamp_min(0)
        pair = []
        for index, weight in ((x.floor(), 1 - x.frac()), (x.floor() + 1, x.frac())):
            index = index.clamp_max(padded - 1)
            index = torch.where(placed.flip & (axis == 1), padded - 1 - index, index)
            source = fold(index - pad[axis], size[axis] - 1).long()
            pair.append((source, weight * (kept == nearest)))
        return pair

    source = images.flatten(2)[:, None]
    warped.zero_()
    for y, y_weight in neighbours(0, sin * across + cos * down):
        for x, x_weight in neighbours(1, cos * across - sin * down):
            values = source.take_along_dim((y * size[1] + x).flatten(2)[:, :, None], dim=3)
            warped += (y_weight * x_weight)[:, :, None] * values.view_as(warped)
