"""A model, with what it takes to feed it images and to read its answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ..api import Forward, owner_of
from ..messages import UsageError, require_extra
from .examples import Unreadable, checksum

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_UNSIZED = 1024**2  # a whole photo would exhaust the memory of most networks
WHITE_OF_BYTES = 127  # a bound this high is meant for bytes, centred or not


@dataclass(frozen=True)
class Classifier:
    """A network that takes pixels and does its own normalising, with the way to make its inputs.

    A picture goes through `transform`, or else is resized and cropped to `shape`. A tensor is
    left alone if it has that shape or there is none, and otherwise counts as a picture.
    """

    name: str
    network: Forward
    transform: "Callable[[Image], Tensor] | None" = None
    shape: tuple[int, ...] | None = None
    classes: Sequence[str] | None = None

    @property
    def bare(self) -> Forward:
        """The network as its maker gave it, without the normalising of their transform."""
        return self.network if self.transform is None else self.network.network  # type: ignore[attr-defined]

    @property
    def takes_images(self) -> bool:
        return bool(self.transform or self.shape or first_convolution(self.network))

    def to_input(self, image: Any) -> Tensor:
        """The network's input for a PIL image, a tensor or an array. Raises `Unreadable`."""
        if isinstance(image, np.ndarray):
            image = torch.as_tensor(image, device="cpu")
        if isinstance(image, Tensor):
            image = _to_floats(image.detach())
            if self.shape in (None, image.shape):
                return image
        elif not hasattr(image, "getbands"):
            raise UsageError(f"an input must be a tensor or an image, got {type(image).__name__}")
        require_extra("evaluate", "PIL")
        from .preprocessing import as_picture, to_pixels

        picture = as_picture(image, self.shape)
        if self.transform is not None:
            return self.transform(picture)
        if self.shape is None and picture.width * picture.height > MOST_UNSIZED:
            raise UsageError(
                f"an image is {image.width}×{image.height}, and {self.name} does not say what size "
                "it takes: give one, as in --size 224"
            )
        return to_pixels(picture, self.shape)

    def fingerprint(self) -> str:
        """A checksum of the network's weights. A plain function has none to sum."""
        owner = getattr(self.network, "__self__", self.network)
        state = owner.state_dict().values() if isinstance(owner, nn.Module) else ()
        return checksum(
            value
            for value in state
            if isinstance(value, Tensor)
            and value.layout == torch.strided
            and not value.is_quantized
        )


def first_convolution(network: Forward) -> nn.Conv2d | None:
    layers = owner.modules() if isinstance(owner := owner_of(network), nn.Module) else ()
    return next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)


def is_rescaled(image: Any) -> bool:
    """Whether `to_input` brings its values to [0, 1], as it does a picture's or an integer's."""
    if isinstance(image, np.ndarray):
        return image.dtype.kind != "f"
    return not (isinstance(image, Tensor) and image.is_floating_point())


def require_unit_scale(eps: Any, bounds: Any) -> None:
    """Refuses an `eps` or `bounds` in units of 0 to 255, for pixels that `to_input` rescaled."""
    highest = (
        torch.as_tensor(math.inf if bounds is None else bounds[1], device="cpu").flatten().tolist()
    )
    radius = 0 if eps is None else float(torch.as_tensor(eps).max())
    # Within bounds of 0 to 1, the estimators themselves warn of a radius above 1.
    if any(radius > 1 if side == math.inf else side >= WHITE_OF_BYTES for side in highest):
        raise UsageError(
            "image files and uint8 data are divided by 255 (uint16 by 65535), so eps and bounds "
            f"are in pixels of 0 to 1, but eps is {radius:g} and bounds are {bounds!r}. Divide "
            "those too, as in eps=8/255 with bounds=(0, 1), and let a model that takes 0 to 255 "
            "multiply its input by 255. Or give the data as floats, which are never rescaled"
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
