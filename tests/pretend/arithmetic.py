"""Where CUDA's arithmetic differs from the CPU's by more than the order of a sum."""

import torch

from .tags import is_on_gpu

aten = torch.ops.aten
PRODUCTS = {
    aten.div.Tensor: aten.mul.Tensor,
    aten.div.Scalar: aten.mul.Scalar,
    aten.div_.Tensor: aten.mul_.Tensor,
    aten.div_.Scalar: aten.mul_.Scalar,
    aten.div.out: aten.mul.out,
}
SUMS = {aten.mean.default: aten.sum.default, aten.mean.dim: aten.sum.dim_IntList}
TF32_OPERANDS = {aten.convolution.default: 2, aten.convolution_backward.default: 3}


def compute_as_cuda(operator, args, kwargs):
    if operator in PRODUCTS and is_host_scalar(args[1]) and args[1] != 0:
        return PRODUCTS[operator](args[0], 1 / float(args[1]), **kwargs)
    if operator in SUMS and args[0].numel() and args[0].dtype in (torch.float32, torch.float64):
        total = SUMS[operator](*args, **kwargs)
        return total.mul_(total.numel() / args[0].numel())
    if (count := TF32_OPERANDS.get(operator)) and torch.backends.cudnn.allow_tf32:
        args = (*map(to_tf32, args[:count]), *args[count:])
    return operator(*args, **kwargs)


def is_host_scalar(value):
    if isinstance(value, torch.Tensor):
        return value.dim() == 0 and not is_on_gpu(value)
    return isinstance(value, int | float)


def to_tf32(tensor):
    """Keeps 10 of the 23 bits of a float32's mantissa."""
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
