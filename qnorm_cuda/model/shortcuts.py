"""The faster ways to call a model that a user can ask for: compiled, in bfloat16, or replayed."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import nn

from ..messages import UsageError, require_choice, warn

Precision = Literal["full", "bf16"]

# A model is compiled for each gradient mode, precision and kind of batch size. Past torch's
# limit of 8, which models can share, it would run uncompiled.
MOST_COMPILATIONS = 64
COMPILED = "_compiled_call_impl", "_torchdynamo_orig_callable", "dynamo_ctx"


class Graphs:
    """The choice to use CUDA graphs. A caller that keeps it keeps its last model's graphs too.

    Unless they are `asked` for, they are used only where they are safe and pay.
    """

    def __init__(self, asked: bool = True) -> None:
        self.asked = asked
        self.store: Any = None

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return Graphs, (self.asked,)  # a copy or a pickle of whatever holds this starts afresh


GraphChoice = bool | Literal["auto"] | Graphs


def check_shortcuts(compile: bool, precision: Precision) -> None:
    if not isinstance(compile, bool):
        raise TypeError(f"compile must be True or False, got {compile!r}")
    require_choice("precision", precision, ("full", "bf16"))


def check_bf16(dtype: torch.dtype, device: torch.device) -> None:
    if dtype != torch.float32:
        raise UsageError(
            f"precision='bf16' is for float32 models, and this one takes {dtype}: leave it out"
        )
    if not has_native_bf16(device):
        warn(
            f"This {device.type} has no bfloat16 arithmetic, so precision='bf16' is emulated, and "
            "far slower: leave it out."
        )


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)


def is_compiled(module: nn.Module) -> bool:
    return any(vars(part).get(name) is not None for part in module.modules() for name in COMPILED)


@contextlib.contextmanager
def compiling(module: nn.Module) -> Iterator[None]:
    """A compiled backward finds every gradient that it could, so the weights are frozen."""
    config: Any = torch.compiler.config
    trainable = nn.ParameterList(
        p for p in module.parameters() if p.requires_grad and not p.is_inference()
    )
    try:
        trainable.requires_grad_(False)
        with config.patch(recompile_limit=max(config.recompile_limit, MOST_COMPILATIONS)):
            yield
    except Exception as error:
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            error.add_note("torch.compile failed on this model: leave out compile=True.")
        raise
    finally:
        trainable.requires_grad_(True)


def uncompiled() -> Any:
    """A context for watching: compiled code shows none of its steps, and would compile again."""
    # The stance is the whole process's, so two threads could put it back in the wrong order.
    if is_main_thread() and "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
