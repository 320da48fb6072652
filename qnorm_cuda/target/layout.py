"""Running a model's convolutions in channels_last, which is faster, without touching the model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

MEASURED_FASTER = ("cpu",)
WEIGHTS_PER_ELEMENT = 400  # past this it is slower, as for ResNet-18 on a few 32×32 images
# A checkpoint is recomputed in the model's own layout, and may then save other tensors.
COMPLAINTS = ("contiguous", "stride", "memory format", "memory_format", "checkpoint")
VIEWS = (Tensor.view, Tensor.view_as)


class ChannelsLast(TorchFunctionMode):
    """Inside it, convolutions get copies of their weights, and their results follow that layout."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._weights = {id(weight): weight for weight in weights}
        self._copies: dict[int, Tensor] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is torch.conv2d and len(args) > 1 and id(args[1]) in self._weights:
            args = (args[0], self._copy_of(args[1]), *args[2:])
        elif function in VIEWS:
            try:
                return function(*args, **(kwargs or {}))
            except RuntimeError:  # as in `features.view(len(features), -1)`
                args = (args[0].contiguous(), *args[1:])
        return function(*args, **(kwargs or {}))

    def _copy_of(self, weight: Tensor) -> Tensor:
        """Made at its first use, since some layers rewrite their weight just before that."""
        if id(weight) not in self._copies:
            self._copies[id(weight)] = weight.detach().to(memory_format=torch.channels_last)
        return self._copies[id(weight)]


def blames_layout(error: Exception) -> bool:
    return isinstance(error, AssertionError) or any(word in str(error) for word in COMPLAINTS)


def channels_last_for(module: nn.Module, elements: int) -> ChannelsLast | None:
    """None unless a model call on so many `elements` of input stands to gain."""
    layers = list(module.modules())
    weights = [
        weight
        for layer in layers
        if isinstance(layer, nn.Conv2d)
        for name, weight in layer.named_parameters(recurse=False)
        if name == "weight" and _is_plain(weight)
    ]
    # A transformer's one convolution gains nothing, and compiled code would be compiled again.
    if len(weights) < 2 or any(map(_is_compiled, layers)):
        return None
    if sum(map(Tensor.numel, weights)) > WEIGHTS_PER_ELEMENT * elements:
        return None
    return ChannelsLast(weights)


def _is_plain(weight: Tensor) -> bool:
    return (
        type(weight) is nn.Parameter
        and weight.dtype == torch.float32
        and weight.device.type in MEASURED_FASTER
        and not torch.is_autocast_enabled(weight.device.type)
        and weight.stride(1) != 1
    )


def _is_compiled(layer: nn.Module) -> bool:
    return hasattr(layer, "_orig_mod") or getattr(layer, "_compiled_call_impl", None) is not None
