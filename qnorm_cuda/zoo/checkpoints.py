"""Reading checkpoints: ours, and whatever other training scripts put round a state dict."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..files import check_format
from ..messages import UsageError
from .examples import checksum, explained, printable, some
from .networks import MnistCnn, PreActResNet

FORMAT, VERSION = "qnorm-cuda checkpoint", 2
OWN_NETWORK, CLASS_NAMES = "own_network", "classes"  # keys that ours have for a user's network
MNIST_LAYER, RESNET_LAYER = "net.0.weight", "layer1.0.conv1.weight"  # which tell our two networks
DEEPEST_WEIGHTS = 3  # as in {"state": {"model": {"state_dict": weights}}}
# Scripts also save their flags, and NumPy's numbers, which NumPy 1 pickled under other names.
_BUILDERS: list[Any] = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
PLAIN_TYPES = [argparse.Namespace, np.ndarray, np.dtype, *_BUILDERS]
PLAIN_TYPES += [(each, f"numpy.core.multiarray.{each.__name__}") for each in _BUILDERS]
PLAIN_TYPES += [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]


class DamagedCheckpoint(UsageError):
    """A file of weights that is cut short or overwritten, or that never was one."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is damaged, or is not a checkpoint ({cause}): restore a copy")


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
    if any(name.endswith("/constants.pkl") for name in archive.namelist()):
        raise UsageError(
            f"{path} is a TorchScript archive, which holds code. If you trust it, write a function "
            "that returns torch.jit.load of it, and give that as package.module:function"
        )


def read_checkpoint(path: Path) -> dict[str, Any]:
    """What a file holds. No code in it is run."""
    if not path.is_file():
        raise UsageError(f"there is no checkpoint at {path}")
    require_intact(path)
    try:
        with torch.serialization.safe_globals(PLAIN_TYPES):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail in any of the unpickler's steps
        with path.open("rb") as file:
            is_pickle = file.read(2).startswith((b"PK", pickle.PROTO))
        if is_pickle and isinstance(error, pickle.UnpicklingError):
            raise UsageError(
                f"{path} holds Python objects or has a pickle protocol above 3, and loading it "
                "could run code. If you trust it, load it yourself and save its state dict alone"
            ) from error
        raise DamagedCheckpoint(path, type(error).__name__) from error
    if not isinstance(stored, Mapping):
        raise UsageError(f"{path} holds a {type(stored).__name__}, not a checkpoint or state dict")
    if str(stored.get("format")).startswith("qnorm-cuda"):
        check_format(stored, FORMAT, VERSION, path)
    return dict(stored)


class Checkpoint:
    """The weights in FILE, or in FILE:KEY where it has several sets."""

    def __init__(self, name: Path) -> None:
        file, colon, key = str(name := name.expanduser()).rpartition(":")
        self._choice = key if colon and not name.exists() else None
        self.path = name if self._choice is None else Path(file)
        stored = read_checkpoint(self.path)
        self.ours = stored if stored.get("format") == FORMAT else {}
        self._entries = dict(_flattened({"model": stored["model"]} if self.ours else stored, ""))

    def weights(self, keys: Sequence[str]) -> dict[str, Any]:
        """The one set that has all of `keys`, under any prefix, which is removed. Or else none."""
        entries = self._entries
        starts = (name.removesuffix(keys[0]) for name in entries if name.endswith(keys[0]))
        prefixes = [p for p in starts if p[-1:] in "./" and all(p + k in entries for k in keys)]
        sets = {prefix[:-1]: self._under(prefix, prefixes) for prefix in prefixes}
        if not sets or self._choice in sets:
            return sets.get(self._choice or "", {})
        differ = len(sets) > 1 and len({checksum(each.values()) for each in sets.values()}) > 1
        if differ or self._choice is not None:
            raise UsageError(
                f"{self.path} holds weights under {some(list(sets), 6)}: choose by adding one to "
                f"its name, as in {self.path}:{list(sets)[-1]}"
            )
        # What a wrapper holds beside the network may be a part of the model.
        around = self._under(_home(prefixes[0]), prefixes) if prefixes[0].endswith(".") else {}
        if others := [k for k, v in around.items() if torch.is_tensor(v) and v.is_floating_point()]:
            raise UsageError(
                f"beside the network, {self.path} holds {some(others)}. If that normalises the "
                f"inputs, have the model do the same. Then name the file as {self.path}:{min(sets)}"
            )
        return sets[min(sets)]

    def _under(self, prefix: str, prefixes: list[str]) -> dict[str, Any]:
        """A state dict's entries that have this prefix, and no longer one."""
        longer = tuple(other for other in prefixes if len(other) > len(prefix))
        names = (n for n in self._entries if _home(n) == _home(prefix) and not n.startswith(longer))
        return {n.removeprefix(prefix): self._entries[n] for n in names if n.startswith(prefix)}

    def load_into(self, network: nn.Module) -> None:
        state = network.state_dict()
        keys = [key for key in state if not key.endswith("num_batches_tracked")]
        fix = "match the model, or a recipe's data set, --widths and --blocks"
        with explained(f"{self.path} holds another network", fix):
            if not (found := keys and self.weights(keys)):
                raise ValueError(f"it has {some(list(self._entries))}, and the model {some(keys)}")
            state.update(found)  # which keeps the versions of its layers
            network.load_state_dict(state)

    def checksum(self) -> str:
        """Of the state dicts, without what a script keeps beside them, such as the epoch."""
        homes = {_home(name) for name in self._entries if name.endswith("weight")}
        homes = {home for home in homes if not self._choice or f"{self._choice}/".startswith(home)}
        return checksum(v for n, v in self._entries.items() if _home(n) in homes or not homes)


def _flattened(stored: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Nested entries by names like "state_dict/module.fc.weight"."""
    for key, value in stored.items():
        is_nested = isinstance(value, Mapping) and not str(key).endswith("_extra_state")
        if not is_nested:
            yield f"{prefix}{key}", value
        elif prefix.count("/") < DEEPEST_WEIGHTS:
            yield from _flattened(value, f"{prefix}{key}/")


def _home(name: str) -> str:
    """The state dict that an entry is in."""
    return name[: name.rfind("/") + 1]


def load_network(path: Path) -> nn.Module:
    """The one of the paper's networks whose shape the weights have, in float32 and eval mode."""
    checkpoint = Checkpoint(path)
    if isinstance(name := checkpoint.ours.get(OWN_NETWORK), str):
        raise UsageError(
            f"{path} holds the weights of {printable(name)}, and no code is run on a file's word: "
            f"give that name as the model, with --weights {path} (--init, to train)"
        )
    weights = checkpoint.weights([MNIST_LAYER]) or checkpoint.weights([RESNET_LAYER])
    widths = [len(w) for k, w in weights.items() if re.fullmatch(r"layer\d+\.0\.conv1\.weight", k)]
    blocks = sum(bool(re.fullmatch(r"layer1\.\d+\.conv1\.weight", key)) for key in weights)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            network = PreActResNet(widths, blocks) if widths else MnistCnn()
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(
            f"{path} does not hold the paper's MNIST CNN or a PreAct ResNet. For another network, "
            "write a function that builds it, name it as package.module:function, and add --weights"
        ) from error
    return network.eval()
