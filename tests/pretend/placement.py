"""What Python sees: `.device`, `.to()`, `device=`, the default device, and no `.numpy()`."""

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .tags import CPU, CUDA, is_on_gpu, tag, tensors_in

PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
FROM_PYTHON = (torch.tensor, torch.as_tensor, Tensor.new_tensor)


class Placement(TorchFunctionMode):
    def __init__(self, rules):
        super().__init__()
        self.rules, self.tally = rules, rules.tally

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            field = getattr(function.__self__, "__name__", "")
            if field in PROPERTIES and is_on_gpu(args[0]):
                return PROPERTIES[field]
            return function(*args)
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        if function in (Tensor.cpu, Tensor.cuda):
            return self._to(args[0], name)
        if function is Tensor.to:
            return self._to(*args, **kwargs)

        on_gpu = any(map(is_on_gpu, tensors_in((args, kwargs))))
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if on_gpu and name == "tolist":
            self.tally.wait()
        if (device := device_asked_of(function, kwargs)) is not None and device.type != "meta":
            return self._make(function, args, kwargs, device, on_gpu)
        if function is Tensor.new_tensor or name == "__deepcopy__":
            return self._call(function, args, kwargs, on_gpu, named_gpu=is_on_gpu(args[0]))
        return self._call(function, args, kwargs, on_gpu)

    def _make(self, function, args, kwargs, device, on_gpu):
        if function is torch.as_tensor and isinstance(args[0], Tensor):
            return self._to(args[0], device, kwargs.get("dtype"))
        to_gpu = device.type == "cuda"
        if to_gpu and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        return self._call(function, args, kwargs | {"device": CPU}, on_gpu, to_gpu)

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        from_gpu = to_gpu = is_on_gpu(tensor)
        if like := tensors_in(args):
            to_gpu = is_on_gpu(like[0])
        elif device:
            to_gpu = device.type == "cuda"
        moves = to_gpu != from_gpu
        options = {"dtype": dtype or tensor.dtype, "copy": copy or moves}
        options |= {"memory_format": layout} if layout else {}
        result = self._call(Tensor.to, (tensor,), options, from_gpu, to_gpu)
        if moves:
            self.tally.wait()
            if result.grad_fn:
                result.grad_fn.register_hook(lambda grads, _: self._move_back(grads[0], from_gpu))
        return result

    def _move_back(self, gradient, to_gpu):
        tag(moved := gradient.clone(), to_gpu)
        self.rules.was_on_gpu = to_gpu
        return (moved,)

    def _call(self, function, args, kwargs, on_gpu, named_gpu=None):
        rules = self.rules
        before = rules.was_on_gpu, rules.named_gpu
        rules.was_on_gpu, rules.named_gpu = on_gpu, named_gpu
        try:
            result = function(*args, **kwargs)
        finally:
            rules.was_on_gpu, rules.named_gpu = before
        if named_gpu is not None and isinstance(result, Tensor):
            tag(result, named_gpu)
            if named_gpu and function in FROM_PYTHON:
                self.tally.wait()  # a copy from pageable memory synchronises the stream
        return result


def device_asked_of(function, kwargs):
    """torch applies its default device after every other mode, which is too late for this one."""
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"])
    if function in torch.utils._device._device_constructors():
        return torch.utils._device.CURRENT_DEVICE
    return None
