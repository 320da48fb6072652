"""Reading checkpoints: ours, and those in the authors' layout, which ours extend."""

import argparse
import pickle
import re
import textwrap
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..files import check_format
from ..messages import UsageError
from .examples import checksum, printable, some
from .networks import MnistCnn, PreActResNet

FORMAT, VERSION = "qnorm-cuda checkpoint", 1
WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")  # from DataParallel and torch.compile
FIRST_LAYERS = ("net.0.weight", "layer1.0.conv1.weight")  # by which our two networks are known
# Where training scripts keep the network itself, beside its average or its optimiser.
USUAL_KEYS = re.compile(r"(model|net|network)?[_.]?(state|state_?dict|weights)?", re.IGNORECASE)
LONGEST_CAUSE = 300  # characters of a library's own error, some of which list all its names
OWN_NETWORK = "own_network"  # the key of its name, in a checkpoint of a user's network
DEEPEST_WEIGHTS = 3  # as in {"state": {"model": {"state_dict": weights}}}
# Scripts also save their flags, and NumPy numbers, which NumPy 1 pickled under another name.
_scalar: Any = np.float64(0).__reduce__()[0]
PLAIN_TYPES = [argparse.Namespace, _scalar, (_scalar, "numpy.core.multiarray.scalar"), np.dtype]
PLAIN_TYPES += [np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]


class DamagedCheckpoint(UsageError):
    """A file of weights that is cut short or overwritten, or that never was one."""

    def __init__(self, path: Path, cause: str, fix: str = "choose another file") -> None:
        super().__init__(
            f"{path} is damaged, or is not a checkpoint ({cause}): restore it from a copy, or {fix}"
        )
        self.cause = cause


def require_intact(path: Path) -> None:
    """Checks the CRCs in a file from `torch.save`, which `torch.load` does not look at."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return  # the format before torch 1.6 has none
        try:
            archive = zipfile.ZipFile(file)
            # After torch.serialization.set_crc32_options(False) they are all 0.
            broken = any(member.CRC for member in archive.infolist()) and archive.testzip()
        except Exception as error:  # a damaged index can fail in many ways
            raise DamagedCheckpoint(path, "it is cut short, or its index is broken") from error
    if broken:
        raise DamagedCheckpoint(path, f"its part {broken!r} fails its checksum")


def read_checkpoint(path: Path) -> dict[str, Any]:
    """What a file holds, with its weights under "model". No code in the file is run."""
    try:
        require_intact(path)
        with torch.serialization.safe_globals(PLAIN_TYPES):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except DamagedCheckpoint:
        raise
    except FileNotFoundError:
        raise UsageError(f"there is no checkpoint at {path}") from None
    except Exception as error:  # a damaged file can fail in any of the unpickler's steps
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UsageError(
                f"{path} holds Python objects, and loading those could run code. If you trust it, "
                "load it yourself and save model.state_dict() alone"
            ) from error
        raise DamagedCheckpoint(path, type(error).__name__) from error
    if not isinstance(stored, Mapping):
        raise UsageError(f"{path} holds a {type(stored).__name__}, not a checkpoint or state dict")
    if str(stored.get("format")).startswith("qnorm-cuda"):
        check_format(stored, FORMAT, VERSION, path)
    found = dict(_state_dicts(stored, ()))
    usual = [keys for keys in found if all(map(USUAL_KEYS.fullmatch, keys))]
    choices = [("model",)] if ("model",) in found else usual or list(found)
    if len(choices) > 1:
        raise UsageError(
            f"{path} holds weights under {some(['/'.join(keys) for keys in choices], 6)}, and it "
            "is unclear which to use: save the right ones alone, or under 'model'"
        )
    return dict(stored) | {"model": found[choices[0]] if choices else stored}


def _state_dicts(stored: Mapping[Any, Any], keys: tuple[str, ...]) -> Iterator[tuple[Any, Any]]:
    """Each network's weights in a checkpoint, after the keys that lead to them."""
    if any(str(k).endswith("weight") and isinstance(v, Tensor) for k, v in stored.items()):
        yield keys, stored
    for key, value in stored.items():
        if isinstance(value, Mapping) and len(keys) < DEEPEST_WEIGHTS:
            yield from _state_dicts(value, (*keys, str(key)))


def read_weights(path: Path) -> dict[str, Tensor]:
    """A checkpoint's state dict, without the prefix of any module that wrapped the network."""
    stored = read_checkpoint(path)["model"]
    weights = {WRAPPER_PREFIX.sub("", str(name)): value for name, value in stored.items()}
    prefixes = (n.removesuffix(end) for end in FIRST_LAYERS for n in weights if n.endswith(end))
    prefix = next(prefixes, "")  # such as Lightning's "model."
    return {name.removeprefix(prefix): value for name, value in weights.items()}


def load_weights(network: nn.Module, path: Path) -> None:
    """Under the names that the file has, if they are the network's, and else without prefixes."""
    stored = read_checkpoint(path)["model"]
    try:
        is_exact = stored.keys() == network.state_dict().keys()
        network.load_state_dict(stored if is_exact else read_weights(path))
    except RuntimeError as error:
        cause = textwrap.shorten(str(error).partition("\n")[2], LONGEST_CAUSE)
        raise UsageError(
            f"{path} holds another network: match the model, or a recipe's data set, --widths and "
            f"--blocks. {cause}"
        ) from error


def weights_checksum(path: Path) -> str:
    return checksum(read_weights(path).values())


def is_for_mnist(weights: Mapping[str, Tensor]) -> bool:
    return "net.0.weight" in weights


def load_network(path: Path) -> nn.Module:
    """The network whose shape the weights have, in float32 and eval mode."""
    if isinstance(name := read_checkpoint(path).get(OWN_NETWORK), str):
        raise UsageError(
            f"{path} holds the weights of {printable(name)}, and no code is run on a file's word: "
            f"give that name as the model, with --weights {path} (--init, to train)"
        )
    weights = read_weights(path)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            network = _network_for(weights)
        network.load_state_dict(weights)
    except (RuntimeError, IndexError, TypeError) as error:
        raise UsageError(
            f"{path} does not hold the paper's MNIST CNN or a PreAct ResNet. For another network, "
            "write a function that builds it, name it as package.module:function, and add --weights"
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
