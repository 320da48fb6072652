"""The compiled module: finding it, and launching its kernels on torch's threads and streams."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch  # before the module, so that both share one OpenMP pool

MODULE = "_qnorm_cuda"
CPU = torch.device("cpu")
DTYPE_NAMES = {torch.float32: "float32", torch.float64: "float64"}


class KernelsUnavailable(RuntimeError):
    """The native kernels cannot run on a device. The message says why."""


@functools.cache
def extension() -> ModuleType:
    try:
        return importlib.import_module(MODULE)
    except ModuleNotFoundError:
        raise KernelsUnavailable(
            "no kernels were built: reinstall qnorm_cuda with g++ or clang++ on the PATH"
        ) from None
    except ImportError as error:
        raise KernelsUnavailable(f"the kernels do not load ({error}): reinstall") from error


@functools.cache
def kernel_name(name: str, device: torch.device, dtype: torch.dtype) -> str:
    return f"{device.type}.{name}.{DTYPE_NAMES[dtype]}"


def find_kernel(name: str, device: torch.device, dtype: torch.dtype) -> Callable[..., None]:
    module = extension()
    if kernel := module.kernels.get(kernel_name(name, device, dtype)):
        return kernel
    if device.type == "cuda":
        raise KernelsUnavailable(
            f"{name} has no CUDA kernel (CUDA build: {module.cuda_build}): "
            "reinstall qnorm_cuda with nvcc on the PATH"
        )
    raise KernelsUnavailable(f"{name} has no kernel for {device.type} devices")


def check_arguments(name: str, parameters: list[str]) -> None:
    """Raises unless the kernels' struct names the twin's parameters, in their order."""
    listed = getattr(extension(), "arguments", {}).get(f"cpu.{name}.float32", "")
    fields = [field.strip().rpartition(".")[2] for field in listed.split(",")]
    if fields != parameters:
        raise KernelsUnavailable(
            f"the compiled {name} takes ({', '.join(fields)}), but its twin takes "
            f"({', '.join(parameters)}): reinstall qnorm_cuda"
        )


def describe(arguments: tuple[Any, ...]) -> tuple[bytes, bytes]:
    """All that a check of the arguments depends on, and the words that a kernel takes for them."""
    return extension().describe(torch.Tensor.__dlpack_c_exchange_api__, arguments)


def launch(name: str, device: torch.device, dtype: torch.dtype, words: bytes) -> None:
    kernel = find_kernel(name, device, dtype)
    if device == CPU:
        kernel(words, torch.get_num_threads(), 0, 0)
        return
    with torch.cuda.device(device.index):  # which puts back the device that the kernel selects
        kernel(words, 0, device.index, torch.cuda.current_stream(device.index).cuda_stream)
