"""Calling a user's model without changing it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from .state import Outside

Model = Callable[[Tensor], Any]


def distributed_wrapper(model: Model) -> DistributedDataParallel | None:
    """The model if it is a DDP wrapper, or the wrapper that it was compiled from."""
    inner = getattr(model, "_orig_mod", model)
    return inner if isinstance(inner, DistributedDataParallel) else None


class ModelView(Outside):
    """A module or function, with the device and dtype that its inputs need."""

    def __init__(self, model: Model, x: Tensor) -> None:
        if not callable(model):
            raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
        if (wrapper := distributed_wrapper(model)) is not None:
            model = wrapper.module  # sampling must not set off its collectives
        owner = getattr(model, "__self__", model)
        self.module = owner if isinstance(owner, nn.Module) else nn.Module()
        state = dict(itertools.chain(self.module.named_parameters(), self.module.named_buffers()))
        weight = next((tensor for tensor in state.values() if tensor.is_floating_point()), x)
        self.device, self.input_dtype = weight.device, weight.dtype
        # The samplers' own arithmetic needs float32 at least.
        self.dtype = torch.promote_types(weight.dtype, torch.float32)
        self.call = model
        # Autograd cannot save weights that were made under inference_mode.
        frozen = {
            name: tensor
            for name, tensor in state.items()
            if not is_lazy(tensor) and tensor.is_inference()
        }
        if frozen and model is owner:
            with torch.inference_mode(False):
                copies = {name: tensor.detach().clone() for name, tensor in frozen.items()}
            self.call = functools.partial(torch.func.functional_call, self.module, copies)

    def __call__(self, inputs: Tensor) -> Any:
        """The model gets a copy, since it may write to its input."""
        return self.call(inputs.to(self.input_dtype, copy=True))

    def identity(self) -> Hashable:
        """It changes when a recording of a call would no longer be right."""
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        addresses = (None if is_lazy(t) else (t.data_ptr(), t.dtype) for t in tensors)
        kind = self.device.type
        return (
            self.call,
            torch.is_autocast_enabled(kind),
            torch.get_autocast_dtype(kind),
            *addresses,
        )

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Eval mode and a known autograd state, with each submodule's own mode restored after."""
        # A frozen TorchScript module has no mode.
        modes = {m: m.training for m in self.module.modules() if hasattr(m, "training")}
        was_caching, had_cudnn = torch.is_autocast_cache_enabled(), torch.backends.cudnn.enabled
        try:
            if self.module in modes:
                self._set_mode(False)
            # Weights that autocast cached here would reach a later training step with no graph.
            torch.set_autocast_cache_enabled(False)
            if any(isinstance(module, nn.RNNBase) for module in modes):
                torch.backends.cudnn.enabled = False  # its RNNs have no backward in eval mode
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            torch.set_autocast_cache_enabled(was_caching)
            if torch.backends.cudnn.enabled != had_cudnn:
                torch.backends.cudnn.enabled = had_cudnn
            if self.module in modes:
                self._set_mode(modes[self.module])
            for module, training in modes.items():
                module.training = training

    def _set_mode(self, training: bool) -> None:
        with contextlib.suppress(NotImplementedError):  # an exported program's mode is fixed
            self.module.train(training)
