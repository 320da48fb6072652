"""What the user's code did in one step: enough to tell whether a replay does the same.

Whole states cannot be compared, since cuDNN sums gradients in any order and a chain magnifies that.
But a step's first call of the model has the same inputs in both, and so all but the same outputs.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from .backward import nodes_behind
from .state import witness
from .trees import leaves, map_tensors, tensors_in

# As a share of the largest value. A gradient's sums may have been rounded to bfloat16.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-5, 2e-2


class Call(NamedTuple):
    """A call that can be made again."""

    function: Any
    arguments: tuple[tuple, dict[str, Any]]
    differentiates: bool
    autocast: tuple[str, torch.dtype, bool]


class Witness:
    """Keeps each function's first call at each size, with its outputs and its input's gradient."""

    def __init__(self) -> None:
        self.calls: dict[tuple[int, int], Call] = {}
        self.outputs: list[Tensor] = []
        self.gradients: list[Tensor] = []

    def watch(self, work: Callable[[], object]) -> "Witness":
        token = witness.set(self)
        try:
            work()
        finally:
            witness.reset(token)
        return self

    def call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        rows, kind, gradients = args[-1], args[-1].device.type, self.gradients
        if (key := (id(function), len(rows))) in self.calls:
            return function(*args, **kwargs)
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        arguments = map_tensors(_copy, (args, kwargs))  # a model may write to its input
        self.calls[key] = Call(function, arguments, rows.requires_grad, autocast)
        if rows.requires_grad:
            rows.register_hook(lambda gradient: gradients.append(_copy(gradient)))
        outputs = function(*args, **kwargs)
        self.outputs += map(_copy, tensors_in(outputs))
        return outputs

    def agrees_with(self, other: "Witness") -> bool:
        theirs = other.gradients
        return self.gave(other.outputs) and _agree(self.gradients, theirs, GRADIENT_TOLERANCE)

    def gave(self, outputs: list[Tensor]) -> bool:
        return bool(outputs) and _agree(self.outputs, outputs, OUTPUT_TOLERANCE)


class Trace(TorchFunctionMode):
    """The torch calls that some functions make, and the older tensors that those read.

    A graph has frozen both, wherever they came from: an attribute, a global or a cache. A mode
    takes torch's layers off their fast paths, so no step is traced: its calls are made again.

    Args:
        finds_writes: Whether to find the buffers that a call changes, and to put them back.

    Attributes:
        written: Those buffers, such as the running statistics of a layer in training mode.
        has_own_backward: Whether the backward runs code of the user's, which this cannot see.
    """

    def __init__(self, finds_writes: bool = False) -> None:
        self.calls: list[object] = []
        self.written: list[Tensor] = []
        self.has_own_backward, self._finds_writes, self._is_on_cpu = False, finds_writes, False
        self._before: dict[Tensor, Tensor] = {}
        self._read: list[tuple[weakref.ref[Tensor], int]] = []
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def add(self, call: Call) -> list[Tensor]:
        """Returns the call's outputs."""
        self._is_on_cpu = call.autocast[0] == "cpu"
        with torch.set_grad_enabled(call.differentiates), torch.autocast(*call.autocast):
            args, kwargs = self._note(map_tensors(_copy, call.arguments))
            if call.differentiates:  # it may be written to, so it must not be a leaf
                args[-1].copy_(args[-1].detach().requires_grad_())
            with self:
                outputs = tensors_in(call.function(*args, **kwargs))
        for buffer, before in self._before.items():
            if not _are_close(buffer, before, 0):
                self.written.append(buffer)
                buffer.data.copy_(before)
        self._before.clear()
        self.has_own_backward |= any(
            isinstance(node, BackwardCFunction) or "CppNode" in node.name()
            for node in nodes_behind(outputs)
        )
        return [output.detach() for output in outputs]

    def is_intact(self) -> bool:
        """Whether all the memory that was read still belongs to the same tensors."""
        return all((t := ref()) is not None and _address(t) == at for ref, at in self._read)

    def left_tensors_behind(self) -> bool:
        """In a capture these would lie in the graphs' shared memory, and be overwritten."""
        return bool(set(self._made) - {id(ref()) for ref, _ in self._read})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            self.calls += [func, *map(self._describe, leaves((args, kwargs)))]
        return self._note(func(*args, **(kwargs or {})))

    def _describe(self, argument: object) -> object:
        if not isinstance(argument, Tensor):
            return repr(argument)
        if argument.is_cpu and not (self._is_on_cpu or argument.dim()):  # a kernel gets its value
            return repr(argument.item())
        if id(argument) in self._made:
            return None
        self._read.append((weakref.ref(argument), _address(argument)))
        may_be_buffer = argument.layout == torch.strided and not isinstance(argument, nn.Parameter)
        if self._finds_writes and may_be_buffer and argument not in self._before:
            self._before[argument] = _copy(argument)
        return _address(argument)

    def _note(self, results: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._made.update({id(tensor): tensor for tensor in tensors_in(results)})
        return results


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _agree(ours: list[Tensor], theirs: list[Tensor], tolerance: float) -> bool:
    """It waits for the device."""
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in theirs]:
        return False
    return all(_are_close(*pair, tolerance) for pair in zip(ours, theirs, strict=True))


def _are_close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    if torch.equal(one, other):
        return True
    allowed = tolerance * float(one.nan_to_num(0, 0, 0).double().abs().max())
    return torch.allclose(one, other, rtol=0, atol=allowed, equal_nan=True)


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if tensor.layout == torch.strided else id(tensor)
