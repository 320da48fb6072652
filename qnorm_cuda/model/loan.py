"""Borrowing a module: it is in eval mode while any thread has it, and then just as it was."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

# Their buffers are fixed in eval mode, and too many to copy at each training step.
STEADY = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
CUDNN = -1  # in place of a module's id

_lock = threading.RLock()
_borrowers: Counter[int] = Counter()  # by each submodule's id, since two models may share some
_undo: dict[int, Callable[[], None]] = {}


@contextlib.contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """The first borrower of each submodule notes its state, and the last puts that back."""
    parts = {id(part): part for part in module.modules()}
    # cuDNN's recurrent layers have no backward in eval mode.
    keys = [*parts, *[CUDNN] * any(isinstance(part, nn.RNNBase) for part in parts.values())]
    with _lock:
        for key in keys:
            if not _borrowers[key]:
                _undo[key] = _without_cudnn() if key == CUDNN else _remember(parts[key])
        _borrowers.update(keys)
    try:
        with _lock:
            _set_mode(module, False)
        yield
    finally:
        with _lock:
            _borrowers.subtract(keys)
            for key in [key for key in keys if not _borrowers[key]]:
                del _borrowers[key]
                _undo.pop(key)()
            for key in parts.keys() & _borrowers.keys():  # their parent may just have left eval
                _set_mode(parts[key], False)


def _set_mode(module: nn.Module, training: bool) -> None:
    if not hasattr(module, "training"):  # a frozen TorchScript module has no mode
        return
    try:
        module.train(training)
    except NotImplementedError:  # an exported program's mode is fixed, but its siblings' is not
        module.training = training
        for child in module.children():
            _set_mode(child, training)


def _remember(module: nn.Module) -> Callable[[], None]:
    """Returns what restores the module's own mode and buffers. Parents go before their children."""
    training = getattr(module, "training", None)
    buffers = {} if type(module) in STEADY else _own_buffers(module)
    values = {
        name: buffer.detach().clone()
        for name, buffer in buffers.items()
        if buffer is not None and _is_plain(buffer)
    }
    marks, attributes = _marks(module, values), dict(vars(module)) if buffers else {}

    def undo() -> None:
        # A cache's length or an "is set up" flag must go back with the buffer that it describes.
        if _marks(module, values) != marks:
            vars(module).update(attributes)
        # A mode of the user's own making may do more than set a flag, as in merging weights.
        if training is not None and type(module).train is not nn.Module.train:
            with contextlib.suppress(NotImplementedError):
                module.train(training)
        if training is not None:
            module.training = training
        for name, buffer in buffers.items():
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
            if buffer is not None and name in values:
                _put_back(buffer, values[name])

    return undo


def _own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The public list leaves out those that are None for now, so it is the second choice."""
    listed = getattr(module, "_buffers", None)
    return dict(module.named_buffers(recurse=False) if listed is None else listed.items())


def _marks(module: nn.Module, plain: Container[str]) -> list[tuple[int, object]]:
    """They change when a buffer is replaced or written to, and always if torch will not say."""
    buffers = _own_buffers(module).items()
    return [
        (id(t), getattr(t, "_version", object()) if t is not None and name in plain else 0)
        for name, t in buffers
    ]


def _is_plain(buffer: Tensor) -> bool:
    """Whether it can be written to."""
    if is_lazy(buffer) or buffer.is_inference() or buffer.is_quantized:
        return False
    return buffer.layout == torch.strided and (buffer.numel() < 2 or 0 not in buffer.stride())


def _put_back(buffer: Tensor, value: Tensor) -> None:
    """Through `data`, so that an earlier forward's graph does not see a write."""
    if (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
        buffer.data.copy_(value)
    else:
        buffer.data = value


def _without_cudnn() -> Callable[[], None]:
    undo = functools.partial(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
    torch.backends.cudnn.enabled = False
    return undo
