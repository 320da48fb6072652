"""MNIST (LeCun, Cortes and Burges) and CIFAR-10 (Krizhevsky), in the usual forms."""

import gzip
import math
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..messages import UsageError, require_choice, require_extra
from .examples import Choices, checksum, explained
from .image_folder import ImageFolder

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
SPLIT_FOLDERS = {True: ("train", "training"), False: ("test", "testing")}

PixelsAndLabels = tuple[np.ndarray, np.ndarray]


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
    read_packed = _read_idx if name == "mnist" else _read_batches
    for folder in _likely_folders(name, root):
        with explained(f"the {name} files in {folder} are damaged", "fetch them again"):
            if found := read_packed(folder, train) or _read_class_folders(name, folder, train):
                pixels, labels = found[0].reshape(-1, *SHAPES[name]), found[1].astype(np.int64)
                if not 0 < len(pixels) == len(labels) or not np.isin(labels, range(10)).all():
                    raise ValueError("each image needs a label from 0 to 9")
                return Images(torch.from_numpy(pixels.copy()), torch.from_numpy(labels))
    raise UsageError(
        f"found no {name} {'training' if train else 'test'} set in {root}. It should hold MNIST's "
        "IDX files, CIFAR's batches, or train/<class>/ and test/<class>/ folders. With no folder "
        "given, the set is downloaded"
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
    with explained(f"could not download {name}", "give a copy with --data"):
        {"mnist": MNIST, "cifar10": CIFAR10}[name](root, download=True)
    return root


def _read_idx(folder: Path, train: bool) -> PixelsAndLabels | None:
    def read(path: Path, header: int) -> np.ndarray:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        return np.frombuffer(content, np.uint8, offset=header)

    patterns = (f"{'train' if train else 't10k'}-{kind}[-.]idx*" for kind in ("images", "labels"))
    pixels, labels = (sorted(filter(Path.is_file, folder.glob(each))) for each in patterns)
    return (read(pixels[0], 16), read(labels[0], 8)) if pixels and labels else None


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


def _read_batches(folder: Path, train: bool) -> PixelsAndLabels | None:
    def read(path: Path) -> PixelsAndLabels:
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
            return np.concatenate(pixels), np.concatenate(labels)
    return None


def _read_class_folders(name: str, folder: Path, train: bool) -> PixelsAndLabels | None:
    """The pictures in <split>/<class>/, in a fixed shuffle so that any prefix mixes the classes."""
    if not (found := [folder / part for part in SPLIT_FOLDERS[train] if (folder / part).is_dir()]):
        return None
    images, pixels, labels = ImageFolder(found[0], None, True, Choices()), [], []
    if strangers := {str(label).lower() for label in images.labels} - set(CLASSES[name]):
        raise UsageError(
            f"{folder} has a class folder {min(strangers)!r}, but the classes of {name} are "
            f"{', '.join(CLASSES[name])}"
        )
    for index in fixed_shuffle(images.count).tolist():
        with explained(f"{found[0] / images.name(index)} is not a {name} image", "remove it"):
            picture, label, _ = images.read(index)
            if label is None or picture.size != SHAPES[name][1:]:
                raise ValueError("it has another size, or is in no class's folder")
        pixels.append(np.atleast_3d(picture.convert("L") if name == "mnist" else picture))
        labels.append(CLASSES[name].index(str(label).lower()))
    return np.stack(pixels).transpose(0, 3, 1, 2), np.array(labels)


def fixed_shuffle(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")
