"""The cheapest way to call a model: in another layout, compiled, or at a lower precision."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..messages import UsageError, require_choice, warn
from .layout import ChannelsLast, blames_layout
from .model import Model, ModelView
from .state import Outside

Precision = Literal["full", "bf16"]
# As the user would call it; by any shortcut that keeps the result; or by any at all.
Route = Literal["plain", "exact", "rough"]

T = TypeVar("T")

# A model is compiled for each gradient mode, precision and kind of batch size. Past torch's
# limit of 8, which models can share, it would run uncompiled.
MOST_COMPILATIONS = 64


def check_shortcuts(compile: bool, precision: Precision) -> None:
    if not isinstance(compile, bool):
        raise TypeError(f"compile must be True or False, got {compile!r}")
    require_choice("precision", precision, ("full", "bf16"))


class Caller(Outside):
    """`layout` is dropped if the model turns out to need its own."""

    def __init__(
        self, model: ModelView, compile: bool, precision: Precision, layout: ChannelsLast | None
    ) -> None:
        self.model, self.is_rough = model, precision == "bf16"
        if self.is_rough:
            check_bf16(model)
        self.compiled = torch.compile(model.call) if compile else None
        self.layout = None if compile else layout  # the compiler chooses its own

    def __call__(self, inputs: Tensor, route: Route) -> Any:
        if route == "plain":
            return self.model.call(inputs)
        call = self.model.call if self.compiled is None else self.compiled
        with self.layout or contextlib.nullcontext():
            return self._roughly(call, inputs) if route == "rough" else call(inputs)

    def _roughly(self, call: Model, inputs: Tensor) -> Any:
        """The outputs are widened: in bfloat16 a small loss would round to 0, with no gradient."""
        try:
            with torch.autocast(self.model.device.type, torch.bfloat16):
                outputs = call(inputs)
        except Exception as error:
            error.add_note("The model was running under autocast, for precision='bf16'.")
            raise
        return tree_map_only(Tensor, _widened, outputs)

    def attempt(self, work: Callable[[], T]) -> T:
        """If `work` fails for its layout, it and all later calls run in the model's own."""
        if self.layout:
            try:
                return work()
            except Exception as error:
                if not blames_layout(error):
                    raise
                self.layout = None
        return work()

    def identity(self) -> Hashable:
        return self.model.identity(), self.compiled is None


def _widened(output: Tensor) -> Tensor:
    return output.float() if output.dtype == torch.bfloat16 else output


@contextlib.contextmanager
def prepared_caller(
    model: ModelView, compile: bool, precision: Precision, layout: ChannelsLast | None
) -> Iterator[Caller]:
    with compiling(model.module) if compile else contextlib.nullcontext():
        yield Caller(model, compile, precision, layout)


@contextlib.contextmanager
def compiling(module: nn.Module) -> Iterator[None]:
    """A compiled backward finds every gradient that it could, so the weights are frozen."""
    from torch._dynamo import config, exc

    trainable = [p for p in module.parameters() if p.requires_grad and not p.is_inference()]
    try:
        for weight in trainable:
            weight.requires_grad = False
        with config.patch(recompile_limit=max(config.recompile_limit, MOST_COMPILATIONS)):
            yield
    except exc.TorchDynamoException as error:
        error.add_note("torch.compile failed on this model: leave out compile=True.")
        raise
    finally:
        for weight in trainable:
            weight.requires_grad = True


def check_bf16(model: ModelView) -> None:
    if model.input_dtype != torch.float32:
        raise UsageError(
            f"precision='bf16' is for float32 models, and this one takes {model.input_dtype}: "
            "leave it out"
        )
    if not has_native_bf16(model.device):
        warn(
            f"This {model.device.type} has no bfloat16 arithmetic, so precision='bf16' is "
            "emulated, and far slower: leave it out."
        )


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
