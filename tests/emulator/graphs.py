"""CUDA graphs, emulated on the CPU.

As on a GPU, a capture records operators with their addresses and frozen numbers, and runs nothing;
and a replay runs no Python of the step's. So a step that keeps anything on the host goes wrong.
"""

import inspect
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from qnorm_cuda.model.model import Model

aten = torch.ops.aten
USERS_CODE = "torch.nn.modules.module", "torch.autograd", "tests.estimators"
HOST_TRAFFIC = {
    aten._local_scalar_dense,  # item(), bool() and float()
    aten.lift_fresh,  # a tensor from Python's numbers
    aten.nonzero,
    aten.masked_select,
    aten.equal,
    aten.allclose,
    aten.repeat_interleave,
}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def freed_with_its_owner(tensor):
    """A tape keeps memory alive, which a real graph does not. This makes reading it an error."""
    weakref.finalize(tensor, setattr, tensor.untyped_storage(), "is_freed", True)
    return tensor


def is_freed(tensor):
    return getattr(tensor.untyped_storage(), "is_freed", False)


def our_line():
    """The package's line that is running, unless it has handed over to the model or autograd."""
    frame = inspect.currentframe()
    while frame := frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(USERS_CODE):
            return None
        # The model's copy of its input is its own to keep.
        is_exempt = module == "qnorm_cuda.model.witness" or frame.f_code is Model.__call__.__code__
        if is_exempt or makes_a_workspace(frame):
            return None
        if module.startswith("qnorm_cuda"):
            return f"{module}:{frame.f_lineno}"
    return None


def makes_a_workspace(frame):
    """A capture starts with none, whereas an ordinary step makes them only once."""
    while frame and frame.f_code.co_qualname != "Scratch.once":
        frame = frame.f_back
    return frame is not None


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.allocations = [], [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        masks = operator is aten.index.Tensor and any(
            i.dtype == torch.bool for i in tensors_in(args[1])
        )
        if masks or operator.overloadpacket in HOST_TRAFFIC:
            raise RuntimeError(f"called a synchronizing operation: {operator}")
        given = dict(zip((a.name for a in operator._schema.arguments), args, strict=False)) | kwargs
        for argument in operator._schema.arguments:
            # Batch norm's schema does not say that it writes its running statistics.
            is_written = argument.alias_info and argument.alias_info.is_write
            if is_written or argument.name.startswith("running_"):
                self.overwritten += [(t.data, t.clone()) for t in tensors_in(given[argument.name])]
        result = operator(*args, **kwargs)
        known = set(map(address, tensors_in((args, kwargs))))
        if any(address(t) not in known for t in tensors_in(result)) and (line := our_line()):
            self.allocations.append(f"{operator} at {line}")
        if not operator.is_view:
            self.calls.append(
                tree_map_only(torch.Tensor, lambda t: t.data, (operator, args, kwargs, result))
            )
        return result

    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, recorded in self.calls:
                if any(map(is_freed, tensors_in((args, kwargs)))):
                    raise RuntimeError("an illegal memory access was encountered")
                results = tensors_in(operator(*args, **kwargs))
                for place, value in zip(tensors_in(recorded), results, strict=True):
                    if address(place) != address(value):
                        place.copy_(value)


class EmulatedRecorder:
    """Stands in for CudaRecorder, and keeps the tapes for the tests to read."""

    def __init__(self):
        self.tapes, self.replays = [], 0
        self.memory, self.capacity, self.is_host_bound = 0, 1 << 34, True

    def is_current(self):
        return True

    def waits_on_host(self, step):
        step()
        return self.is_host_bound

    def capture(self, step):
        with Tape() as tape:
            step()
        tape.undo()
        self.tapes.append(tape)

        def replay():
            self.replays += 1
            tape.replay()

        return replay
