"""Which tensors are on the pretend GPU. The tag is on the storage, so views share it."""

import torch
from torch import Tensor

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


def tensors_in(tree):
    """Several times quicker than torch's pytrees, and it runs for every operator."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    return [t for part in tree for t in tensors_in(part)] if isinstance(tree, tuple | list) else []


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def is_on_gpu(tensor):
    return getattr(storage_of(tensor), "is_on_gpu", False)


def tag(tensor, on_gpu):
    storage_of(tensor).is_on_gpu = on_gpu
