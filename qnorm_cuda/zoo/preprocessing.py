"""Splitting a model's preprocessing in two, so that noise is added to pixels in between.

Resizing and cropping come before the perturbation, and normalising after it. Libraries describe
their normalising in many ways, so it is read off what the whole transform does to plain colours.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from ..messages import UsageError
from .classifier import first_convolution
from .pictures import to_rgb

PROBE = (320, 256)  # the size of the plain pictures
GREY, TOLERANCE = 77, 0.005  # a scale and shift keeps this grey in place, to within about 1/255
REPEATS = 8  # a random flip passes for a fixed transform one time in 128


class Normalised(nn.Module):
    """A network behind its own normalising, so that it takes pixels in [0, 1]."""

    black: Tensor
    span: Tensor

    def __init__(self, network: nn.Module, black: Tensor, span: Tensor, is_bgr: bool) -> None:
        super().__init__()
        self.network, self.is_bgr = network, is_bgr
        weight = next((w for w in network.parameters() if w.is_floating_point()), black)
        self._dtype = weight.dtype
        self.register_buffer("black", black.to(weight.device))
        self.register_buffer("span", span.to(weight.device))

    def forward(self, pixels: Tensor, **extra: Tensor) -> Any:
        pixels = pixels.flip(1) if self.is_bgr else pixels
        return self.network(torch.addcmul(self.black, pixels, self.span).to(self._dtype), **extra)


def split_transform(
    network: nn.Module, given: Callable[[Image.Image], Tensor]
) -> tuple[nn.Module, Callable[[Image.Image], Tensor], tuple[int, ...] | None]:
    """The network with its normalising, the rest of the transform, and any fixed input shape."""
    is_grey = getattr(first_convolution(network), "in_channels", None) == 1

    def transform(picture: Image.Image) -> Tensor:
        output = given(picture.convert("L") if is_grey else picture)
        if not isinstance(output, Tensor) or output.dim() != 3:
            raise UsageError(
                "the model's transform must take a PIL image to a (C, H, W) tensor, but gave "
                f"{tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__}"
            )
        return output

    def centre(colour: tuple[int, int, int]) -> Tensor:
        output = transform(Image.new("RGB", PROBE, colour))
        return output[:, output.shape[1] // 2, output.shape[2] // 2, None, None].float()

    black = centre((0, 0, 0))
    span = centre((255, 255, 255)) - black
    is_bgr = len(span) == 3 and int(((centre((255, 0, 0)) - black) / span).argmax()) == 2
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(200, 300, 3), dtype="u1"))
    with torch.random.fork_rng(devices=[]):
        first, *others = (transform(noise) for _ in range(REPEATS))
    if not all(torch.equal(first, other) for other in others):
        raise UsageError("the model's transform is random: give the one for evaluation")
    is_linear = ((centre((GREY,) * 3) - black) / span - GREY / 255).abs().max() < TOLERANCE
    # A shift that differs by pixel, such as a mean image, takes some outside the range.
    ends = torch.stack([transform(Image.new("RGB", PROBE, name)) for name in ("black", "white")])
    if not (is_linear and ((ends - black) / span - 0.5).abs().max() < 0.5 + TOLERANCE):
        raise UsageError(
            "the model's transform does more to colours than scale and shift each channel, so "
            "pixels cannot be perturbed before it: move that step into the model"
        )

    def prepare(picture: Image.Image) -> Tensor:
        pixels = ((transform(picture) - black) / span).clamp(0, 1)
        return pixels.flip(0) if is_bgr else pixels

    is_fixed = transform(Image.new("RGB", PROBE)).shape == first.shape
    shape = tuple(first.shape) if is_fixed else None
    return Normalised(network, black, span, is_bgr), prepare, shape


def to_pixels(picture: Image.Image, shape: tuple[int, ...] | None) -> Tensor:
    """A picture's (C, H, W) values in [0, 1], resized to cover any `shape` and cropped to it."""
    if shape is not None:
        channels, height, width = shape
        picture = picture.convert("L" if channels == 1 else "RGB")
        picture = ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1) / 255


def to_picture(pixels: Tensor) -> Image.Image:
    """The picture of (C, H, W) values in [0, 1], with 1, 3 or 4 channels."""
    values = (pixels * 255).round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2)
    return Image.fromarray(values.cpu().numpy())


def as_picture(image: Tensor | Image.Image, shape: tuple[int, ...] | None) -> Image.Image:
    """An input as an RGB picture, which can be resized for a model that takes `shape`."""
    if not isinstance(image, Tensor):
        return to_rgb(image)
    if image.dim() != 3 or len(image) not in (1, 3, 4) or image.min() < 0 or image.max() > 1:
        raise UsageError(
            f"the model takes images of shape {shape}, or others with values in [0, 1] to "
            f"resize, but an input has shape {tuple(image.shape)} and values from "
            f"{image.min():.3g} to {image.max():.3g}: give plain pixels, as uint8 or in [0, 1]"
        )
    return to_rgb(to_picture(image))
