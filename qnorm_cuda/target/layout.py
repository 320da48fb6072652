"""Running a model's convolutions in channels_last, which is faster, without touching the model."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from .backward import nodes_behind
from .outputs import tensors_in

MEASURED_FASTER = ("cpu",)
WEIGHTS_PER_ELEMENT = 400  # past this it is slower, as for ResNet-18 on a few 32×32 images
# A checkpoint is recomputed in the model's own layout, and may then save other tensors.
COMPLAINTS = ("contiguous", "stride", "memory format", "memory_format", "checkpoint")
VIEWS = (Tensor.view, Tensor.view_as)


class NeedsOwnLayout(Exception):
    pass


class ChannelsLast(TorchFunctionMode):
    """Inside it, convolutions get copies of their weights, and their results follow that layout."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._weights = {id(weight): weight for weight in weights}
        self._copies: dict[int, tuple[Hashable, Tensor]] = {}
        self._false_views: list[tuple[Tensor, int]] = []  # each side of one, with its version
        self._backward_checked = False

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
                source, args = args[0], (args[0].contiguous(), *args[1:])
                self._false_views += [(side, _version(side)) for side in (source, args[0])]
        return function(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        sides, self._false_views = self._false_views, []
        if not any(error) and any(_version(side) != version for side, version in sides):
            raise NeedsOwnLayout("it writes through a view that had to be a copy")

    def check_backward(self, *outputs: Any) -> None:
        """A hand-written backward may read raw memory, where no forward would show the fault."""
        if not self._backward_checked:
            if any(map(_is_hand_written, nodes_behind(*tensors_in(outputs)))):
                raise NeedsOwnLayout("it has a backward of its own")
            self._backward_checked = True

    def _copy_of(self, weight: Tensor) -> Tensor:
        """Made on use, since some layers rewrite their weight just before that."""
        state = weight.data_ptr(), _version(weight)
        if id(weight) not in self._copies or self._copies[id(weight)][0] != state:
            with torch.inference_mode(False):
                copy = weight.detach().to(memory_format=torch.channels_last)
            self._copies[id(weight)] = state, copy
        return self._copies[id(weight)][1]


class Verdicts(WeakKeyDictionary[nn.Module, bool]):
    """Whether each model that was probed took the layout. A pickle of it starts afresh."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Verdicts, ()


def blames_layout(error: Exception) -> bool:
    is_blamed = isinstance(error, NeedsOwnLayout | AssertionError)
    return is_blamed or any(word in str(error) for word in COMPLAINTS)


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


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _is_hand_written(node: Node) -> bool:
    return isinstance(node, FunctionCtx) or "CppNode" in node.name()


def _is_compiled(layer: nn.Module) -> bool:
    return hasattr(layer, "_orig_mod") or getattr(layer, "_compiled_call_impl", None) is not None
