"""A model, with what it takes to feed it images and to read its answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ..api import Forward
from ..messages import UsageError
from .examples import Unreadable, checksum

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_UNSIZED = 1024**2  # a whole photo would exhaust the memory of most networks

Preparation = Callable[["Tensor | Image"], Tensor]


@dataclass(frozen=True)
class Classifier:
    """`network` takes the pixels that `prepare` makes, and does its own normalising."""

    name: str
    network: Forward
    prepare: Preparation | None = None
    classes: Sequence[str] | None = None

    def to_input(self, image: Any) -> Tensor:
        """From a PIL image, a tensor or an array. Raises `Unreadable`."""
        if isinstance(image, np.ndarray):
            image = torch.as_tensor(image, device="cpu")
        if isinstance(image, Tensor):
            image = _to_floats(image.detach())
            return image if self.prepare is None else self.prepare(image)
        if not hasattr(image, "getbands"):
            raise UsageError(f"an input must be a tensor or an image, got {type(image).__name__}")
        from .preprocessing import to_pixels, to_rgb

        if self.prepare is not None:
            return self.prepare(image)
        if image.width * image.height > MOST_UNSIZED:
            raise UsageError(
                f"an image is {image.width}×{image.height}, and {self.name} does not say what size "
                "it takes: give one, as in --size 224"
            )
        return to_pixels(to_rgb(image))

    def fingerprint(self) -> str:
        """Of the weights. A plain function shows none."""
        owner = getattr(self.network, "__self__", self.network)
        state = owner.state_dict().values() if isinstance(owner, nn.Module) else ()
        return checksum(
            value
            for value in state
            if isinstance(value, Tensor)
            and value.layout == torch.strided
            and not value.is_quantized
        )


def _to_floats(values: Tensor) -> Tensor:
    if values.dtype in (torch.uint8, torch.uint16):
        return values.float() / torch.iinfo(values.dtype).max
    if not values.is_floating_point():
        raise UsageError(
            f"the inputs are {values.dtype}, whose white is unknown: give uint8, or floats"
        )
    if not values.isfinite().all():
        raise Unreadable("it contains NaN or inf")
    return values
