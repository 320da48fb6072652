"""The paper's spatial transform as torchvision applies it: step by step, an image at a time."""

import torch
from torch import Tensor
from torchvision.transforms import functional


def one_by_one(images: Tensor, cube: Tensor, pad: list[int]) -> Tensor:
    """(B, C, H, W) images and (B, K, 5) points of the unit cube to (B, K, C, H, W)."""
    height, width = images.shape[2:]
    warped = []
    for image, points in zip(images, cube.tolist(), strict=True):
        for flip, scale, rotation, left, top in points:
            moved = functional.pad(image, pad[::-1], padding_mode="reflect")
            if flip < 0.5:
                moved = functional.hflip(moved)
            size = [int(side * (0.9 + 0.2 * scale)) for side in moved.shape[1:]]
            moved = functional.resize(moved, size, antialias=False)
            moved = functional.rotate(moved, 20 * rotation - 10)
            corner = int(top * (size[0] - height + 1)), int(left * (size[1] - width + 1))
            warped.append(functional.crop(moved, *corner, height, width))
    return torch.stack(warped).unflatten(0, cube.shape[:2])
