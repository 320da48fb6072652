"""What the user's code did in one step: enough to tell whether a replay does the same.

Whole states cannot be compared, since cuDNN sums gradients in any order and a chain magnifies that.
But a step's first call of the model has the same inputs in both, and so all but the same outputs.
"""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .trees import leaves, map_tensors, tensors_in

# As a share of the largest value. A gradient's sums may have been rounded to bfloat16.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 2e-2

_witness: ContextVar["Witness | None"] = ContextVar("witness", default=None)


def observed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a user's model or loss, whose last argument has a row for each input."""
    if (witness := _witness.get()) is None:
        return function(*args, **kwargs)
    return witness.call(function, args, kwargs)


class Trace(TorchFunctionMode):
    """The torch calls that some functions make, and the older tensors that those read.

    A graph has frozen both, wherever they came from: an attribute, a global or a cache.
    """

    def __init__(self) -> None:
        self.calls: list[object] = []
        self._read: list[tuple[weakref.ref[Tensor], int]] = []
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def add(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        """By a call of its own, since a mode takes torch's layers off their fast paths."""
        args, kwargs = self._note(map_tensors(lambda t: t.detach().clone(), (args, kwargs)))
        with self:
            function(*args, **kwargs)

    def is_intact(self) -> bool:
        """Whether all the memory that was read still belongs to the same tensors."""
        return all((t := ref()) is not None and _address(t) == at for ref, at in self._read)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_compiling():
            self.calls += [function, *map(self._describe, leaves((args, kwargs)))]
        return self._note(function(*args, **(kwargs or {})))

    def _describe(self, argument: object) -> object:
        if not isinstance(argument, Tensor):
            return repr(argument)
        if argument.is_cpu and not argument.dim():  # a kernel gets it by value
            return repr(argument.item())
        if id(argument) in self._made:
            return None
        self._read.append((weakref.ref(argument), _address(argument)))
        return _address(argument)

    def _note(self, results: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._made.update({id(tensor): tensor for tensor in tensors_in(results)})
        return results


class Witness:
    """Keeps the outputs and the input gradient of each function's first call at each size."""

    def __init__(self, trace: Trace | None = None) -> None:
        self._trace = trace
        self._seen: set[tuple[int, int]] = set()
        self._values: list[tuple[Tensor, float]] = []

    def watch(self, work: Callable[[], object]) -> None:
        token = _witness.set(self)
        try:
            work()
        finally:
            _witness.reset(token)

    def call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if (key := (id(function), len(args[-1]))) in self._seen:
            return function(*args, **kwargs)
        self._seen.add(key)
        if self._trace is not None:
            self._trace.add(function, args, kwargs)
        if args[-1].requires_grad:
            args[-1].register_hook(lambda gradient: self._keep(gradient, GRADIENT_TOLERANCE))
        outputs = function(*args, **kwargs)
        self._keep(outputs, OUTPUT_TOLERANCE)
        return outputs

    def agrees_with(self, other: "Witness") -> bool:
        """It waits for the device."""
        ours, theirs = ([(t.shape, t.dtype) for t, _ in side._values] for side in (self, other))
        if not ours or ours != theirs:
            return False
        return all(
            _are_close(one, two, tolerance)
            for (one, tolerance), (two, _) in zip(self._values, other._values, strict=True)
        )

    def _keep(self, values: Any, tolerance: float) -> None:
        self._values += [(t.detach().clone(), tolerance) for t in tensors_in(values) if t.numel()]


def _are_close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    if torch.equal(one, other):
        return True
    allowed = tolerance * float(one.nan_to_num(0, 0, 0).double().abs().max())
    return torch.allclose(one, other, rtol=0, atol=allowed, equal_nan=True)


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided else id(tensor)
