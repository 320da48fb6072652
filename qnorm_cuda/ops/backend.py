"""Decides whether the native kernels or the twins run on a device, and never does so silently."""

import functools
from typing import Literal

import torch

from ..messages import require_choice, warn
from . import native
from .operator import OPERATORS, Backend
from .selfcheck import check_kernels

BackendChoice = Literal["auto", "native", "torch"]


def needs_selfcheck(device: torch.device) -> bool:
    """A good build can still meet an old driver or an unknown GPU."""
    return device.type == "cuda"


@functools.cache
def native_obstacle(device: torch.device) -> str | None:
    """Why the native kernels cannot be used on a device, or None if they can."""
    try:
        for name, operator in OPERATORS.items():
            native.find_kernel(name, device, torch.float32)
            native.check_arguments(name, operator.signature.names)
        if needs_selfcheck(device):
            check_kernels(device)
    except torch.OutOfMemoryError:
        raise  # it says nothing about the kernels, so it must not be remembered
    except (native.KernelsUnavailable, AssertionError) as error:
        return " ".join(str(error).split())
    except RuntimeError as error:
        return (
            f"the kernels do not launch ({error}): update the driver, or reinstall qnorm_cuda "
            "with a CUDA toolkit that supports this GPU and driver"
        )
    return None


def choose_backend(choice: BackendChoice, device: torch.device) -> Backend:
    require_choice("backend", choice, ("auto", "native", "torch"))
    if device.type == "mps":
        raise ValueError(
            "the samplers' sums need float64, which mps lacks: move the model to the CPU"
        )
    if choice == "torch":
        return "torch"
    if not (obstacle := native_obstacle(device)):
        return "native"
    cause = f"The native kernels cannot run on {device}: {obstacle}."
    if choice == "native":
        raise native.KernelsUnavailable(f"{cause} backend='torch' runs without them.")
    warn(f"{cause} Using the slower torch twin; backend='torch' asks for it without this warning.")
    return "torch"
