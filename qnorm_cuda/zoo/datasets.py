"""MNIST (LeCun, Cortes and Burges) and CIFAR-10 (Krizhevsky), in the usual forms."""

import gzip
import math
import pickle
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..messages import UsageError, require_choice, require_extra
from .examples import checksum

CLASSES = {
    "mnist": tuple("0123456789"),
    "cifar10": (
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    ),
}
SHAPES = {"mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
# Where torchvision and the makers' archives put the files.
SUBFOLDERS = {
    "mnist": ("mnist", "MNIST", "raw"),
    "cifar10": ("cifar10", "CIFAR10", "cifar-10-batches-py", "cifar-10-batches-bin"),
}
FORMS = {"mnist": "IDX files, packed or not", "cifar10": "CIFAR batches, Python or binary"}
PICTURES = (".png", ".jpg", ".jpeg", ".bmp")


class Images(NamedTuple):
    """Labelled images that are all held in memory."""

    pixels: Tensor  # (N, C, H, W) uint8, or a user's floats in any shape
    labels: Tensor  # (N,) int64, or the targets of a user's loss

    def take(self, chosen: slice | Tensor) -> "Images":
        return Images(self.pixels[chosen], self.labels[chosen])

    def to(self, device: torch.device) -> "Images":
        return Images(self.pixels.to(device), self.labels.to(device))

    def examples(self) -> tuple[Tensor, Tensor]:
        """The images as floats in [0, 1], and their labels."""
        return self.pixels if self.pixels.is_floating_point() else self.pixels / 255, self.labels

    def fingerprint(self) -> str:
        """A checksum that tells one copy of a data set from another, wherever each is kept."""
        return f"{len(self.labels)}-{checksum([self.pixels])}{checksum([self.labels])}"


def load_dataset(name: str, root: Path | None, train: bool) -> Images:
    """The training or test set in `root`. With None, torchvision downloads it to torch's cache."""
    require_choice("the data set", name, tuple(CLASSES))
    root = _download(name) if root is None else root
    for folder in _likely_folders(name, root):
        try:
            packed = _read_idx(folder, train) if name == "mnist" else _read_batches(folder, train)
            found = packed or _read_class_folders(name, folder, train)
        except UsageError:
            raise
        except Exception as error:  # each decoder has its own ways to fail
            raise UsageError(
                f"the {name} files in {folder} are damaged ({error}): fetch them again"
            ) from error
        if found:
            pixels, labels = found
            if not 0 < len(pixels) == len(labels) or not np.isin(labels, range(10)).all():
                raise UsageError(
                    f"{folder} lacks a label from 0 to 9 for each image: fetch it again"
                )
            return Images(
                torch.from_numpy(pixels.copy()), torch.from_numpy(labels.astype(np.int64))
            )
    raise UsageError(
        f"found no {name} {'training' if train else 'test'} set in {root}. It should hold "
        f"{FORMS[name]}, or train/<class>/ and test/<class>/ folders. With no folder given, the "
        "set is downloaded"
    )


def _likely_folders(name: str, root: Path) -> Iterator[Path]:
    """Where the files may lie. A subfolder named for the data set goes before its parent."""
    for subfolder in SUBFOLDERS[name]:
        if (root / subfolder).is_dir():
            yield from _likely_folders(name, root / subfolder)
    yield root


def _download(name: str) -> Path:
    require_extra("train", "torchvision")
    from torchvision.datasets import CIFAR10, MNIST

    root = Path(torch.hub.get_dir()).parent / "datasets"
    try:
        {"mnist": MNIST, "cifar10": CIFAR10}[name](root, download=True)
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"could not download {name} ({str(error).splitlines()[0]}): give a copy with --data"
        ) from error
    return root


def _read_idx(folder: Path, train: bool) -> tuple[np.ndarray, np.ndarray] | None:
    def read(kind: str, dimensions: int) -> np.ndarray | None:
        pattern = f"{'train' if train else 't10k'}-{kind}[-.]idx{dimensions}-ubyte*"
        for path in sorted(filter(Path.is_file, folder.glob(pattern))):
            content = path.read_bytes()
            content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
            shape = struct.unpack_from(f">{dimensions}I", content, 4)
            return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
        return None

    pixels, labels = read("images", 3), read("labels", 1)
    if pixels is None or labels is None:
        return None
    return pixels.reshape(len(pixels), *SHAPES["mnist"]), labels


class ArrayUnpickler(pickle.Unpickler):
    """A reader of CIFAR's pickled batches that builds their arrays, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "_reconstruct": np.empty(0).__reduce__()[0],
            "ndarray": np.ndarray,
            "dtype": np.dtype,
            "_frombuffer": np.empty(0).__reduce_ex__(5)[0],
            "encode": str.encode,
        }
        if name not in allowed:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return allowed[name]


def _read_batches(folder: Path, train: bool) -> tuple[np.ndarray, np.ndarray] | None:
    def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
        if path.suffix == ".bin":
            records = np.fromfile(path, np.uint8).reshape(-1, 1 + math.prod(SHAPES["cifar10"]))
            return records[:, 1:], records[:, 0]
        with path.open("rb") as file:
            batch = ArrayUnpickler(file, encoding="latin1").load()
        batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in batch.items()}
        return batch["data"], np.array(batch["labels"])

    names = [f"data_batch_{n}" for n in range(1, 6)] if train else ["test_batch"]
    for suffix in ("", ".bin"):
        if (folder / f"{names[0]}{suffix}").is_file():
            pixels, labels = zip(*(read(folder / f"{n}{suffix}") for n in names), strict=True)
            return np.concatenate(pixels).reshape(-1, *SHAPES["cifar10"]), np.concatenate(labels)
    return None


def _read_class_folders(
    name: str, folder: Path, train: bool
) -> tuple[np.ndarray, np.ndarray] | None:
    """The pictures in <split>/<class>/, in a fixed shuffle so that any prefix mixes the classes."""
    splits = ("train", "training") if train else ("test", "testing")
    found = (path for split in splits for path in folder.glob(f"{split}/[!.]*/[!.]*"))
    files = sorted(path for path in found if path.suffix.lower() in PICTURES)
    if not files:
        return None
    if strangers := {file.parent.name.lower() for file in files} - set(CLASSES[name]):
        raise UsageError(
            f"{folder} has a class folder {min(strangers)!r}, but the classes of {name} are "
            f"{', '.join(CLASSES[name])}"
        )
    require_extra("train", "PIL")
    from PIL import Image

    def read(path: Path) -> np.ndarray:
        with Image.open(path) as image:
            if image.size != SHAPES[name][1:]:
                raise ValueError(f"{path} is {image.width}×{image.height}")
            return np.atleast_3d(np.asarray(image.convert("L" if name == "mnist" else "RGB")))

    order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0), device="cpu")
    files = [files[position] for position in order.tolist()]
    labels = [CLASSES[name].index(file.parent.name.lower()) for file in files]
    return np.stack(list(map(read, files))).transpose(0, 3, 1, 2), np.array(labels)
