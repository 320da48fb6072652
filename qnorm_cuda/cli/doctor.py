"""Print what was built, what will run on each device, and why."""

import argparse
import platform

import torch

from .. import __version__
from ..ops import native
from ..ops.backend import native_obstacle, needs_selfcheck
from ..ops.selfcheck import check_kernels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strict", action="store_true", help="exit with 1 if any device would use the torch twin"
    )


def run(arguments: argparse.Namespace) -> int:
    print(
        f"qnorm_cuda {__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    )
    print("\nBuilt")
    try:
        module = native.extension()
        print(f"  CPU kernels   {module.cpu_build}; {module.vector_unit} on this processor")
        print(f"  CUDA kernels  {module.cuda_build}")
    except native.KernelsUnavailable as error:
        print(f"  {error}")

    print("\nWill run")
    healthy = [report(torch.device("cpu"), f"{torch.get_num_threads()} threads")]
    for index in range(torch.cuda.device_count()):
        healthy.append(report(torch.device("cuda", index), torch.cuda.get_device_name(index)))
    if len(healthy) == 1:
        reason = "torch sees no GPU" if torch.version.cuda else "this torch was built without CUDA"
        print(f"  cuda: nothing, because {reason}")
    return int(arguments.strict and not all(healthy))


def report(device: torch.device, description: str) -> bool:
    if obstacle := native_obstacle(device):
        print(f"  {device} ({description}): the torch twin, because {obstacle}")
        return False
    if not needs_selfcheck(device):
        check_kernels(device)
    print(f"  {device} ({description}): native kernels, which agree with their torch twins")
    return True
