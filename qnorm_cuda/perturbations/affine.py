"""A batched affine warp, as a building block for users' own transforms."""

from typing import Literal

import torch
from torch import Tensor

from ..messages import require_choice, require_whole
from ..ops import warp
from ..ops.backend import BackendChoice, choose_backend


def affine_warp(
    images: Tensor,
    theta: Tensor,
    size: tuple[int, int] | None = None,
    *,
    mode: Literal["bilinear", "nearest"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
    backend: BackendChoice = "auto",
) -> Tensor:
    """`grid_sample(images, affine_grid(theta, size))` in one kernel, with no grid and no gradient.

    Takes (B, C, H, W) images and (B, 2, 3) matrices. `size` is the result's, (H, W) by default.
    """
    require_choice("mode", mode, ("bilinear", "nearest"))
    require_choice("padding_mode", padding_mode, warp.PADDINGS)
    if images.dim() != 4 or not images.is_floating_point() or 0 in images.shape[1:]:
        raise ValueError(
            f"images must be floats of shape (B, C, H, W), got {images.dtype} {tuple(images.shape)}"
        )
    if theta.shape != (len(images), 2, 3):
        raise ValueError(f"theta must have shape ({len(images)}, 2, 3), got {tuple(theta.shape)}")
    if torch.is_grad_enabled() and (images.requires_grad or theta.requires_grad):
        raise ValueError("affine_warp has no gradient: detach its arguments, or use grid_sample")
    height, width = images.shape[2:] if size is None else size
    require_whole("each of size", min(height, width), 1)

    source = images.to(torch.promote_types(images.dtype, torch.float32)).contiguous()
    warped = source.new_empty(len(images), 1, images.shape[1], height, width)
    warp.affine_warp(
        choose_backend(backend, images.device),
        warped,
        source,
        theta.to(source).contiguous()[:, None],
        int(mode == "nearest"),
        warp.PADDINGS.index(padding_mode),
        int(align_corners),
    )
    return warped[:, 0].to(images.dtype)
