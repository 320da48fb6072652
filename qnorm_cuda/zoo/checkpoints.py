"""Reading checkpoints: ours, and those in the authors' layout, which ours extend."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..messages import UsageError
from .examples import checksum
from .formats import check_format
from .networks import MnistCnn, PreActResNet

FORMAT, VERSION = "qnorm-cuda checkpoint", 1
WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")  # from DataParallel and torch.compile
# The authors' optimiser state holds its rate as a NumPy number, pickled by NumPy 1.
_scalar: Any = np.float64(0).__reduce__()[0]
NUMPY_FLOAT = [_scalar, (_scalar, "numpy.core.multiarray.scalar"), np.dtype, np.dtypes.Float64DType]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """What a file holds, with its weights under "model". No code in the file is run."""
    try:
        with torch.serialization.safe_globals(NUMPY_FLOAT):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise UsageError(f"there is no checkpoint at {path}") from None
    except Exception as error:  # a damaged file can fail in any of the unpickler's steps
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UsageError(
                f"{path} holds Python objects, and loading those could run code. If you trust it, "
                "load it yourself and save model.state_dict() alone"
            ) from error
        raise UsageError(
            f"{path} is damaged, or is not a checkpoint ({type(error).__name__}): "
            "restore it from a copy, or choose another file"
        ) from error
    if not isinstance(stored, Mapping):
        raise UsageError(f"{path} holds a {type(stored).__name__}, not a checkpoint or state dict")
    if "format" in stored:
        check_format(stored, FORMAT, VERSION, path)
    return dict(stored) if isinstance(stored.get("model"), Mapping) else {"model": stored}


def read_weights(path: Path) -> dict[str, Tensor]:
    stored = read_checkpoint(path)["model"]
    return {WRAPPER_PREFIX.sub("", str(name)): value for name, value in stored.items()}


def weights_checksum(path: Path) -> str:
    return checksum(read_weights(path).values())


def is_for_mnist(weights: Mapping[str, Tensor]) -> bool:
    return "net.0.weight" in weights


def load_network(path: Path) -> nn.Module:
    """The network whose shape the weights have, in float32 and eval mode."""
    weights = read_weights(path)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            network = _network_for(weights)
        network.load_state_dict(weights)
    except (RuntimeError, IndexError, TypeError) as error:
        raise UsageError(
            f"{path} does not hold the paper's MNIST CNN or a PreAct ResNet. For another network, "
            "write a function that builds and loads it, and name it as package.module:function"
        ) from error
    return network.eval()


def _network_for(weights: Mapping[str, Tensor]) -> nn.Module:
    if is_for_mnist(weights):
        return MnistCnn()
    widths: list[int] = []
    while (name := f"layer{len(widths) + 1}.0.conv1.weight") in weights:
        widths.append(len(weights[name]))
    blocks = sum(bool(re.fullmatch(r"layer1\.\d+\.conv1\.weight", name)) for name in weights)
    return PreActResNet(widths, blocks)
