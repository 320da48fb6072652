"""From what a user gives as the data to its examples."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..files import PathLike
from ..messages import UsageError, require_choice, require_extra
from .arrays import Arrays, LabelReader, Npz, read_labels, read_targets
from .datasets import CLASSES, load_dataset
from .examples import Examples, is_image
from .image_folder import ImageFolder
from .loaders import is_dataset, open_loader

NO_LABELS = "none"


def open_data(
    data: Any,
    labels: PathLike | None,
    root: PathLike | None,
    split: str,
    has_own_loss: bool = False,
) -> Examples:
    """With the user's own loss, numbers are its targets, and are not read as classes."""
    read: LabelReader = read_targets if has_own_loss else read_labels
    require_choice("split", split, ("test", "train"))
    table = None if labels in (None, NO_LABELS) else Path(labels or "")
    is_named = isinstance(data, str) and data in CLASSES
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) and not is_named else None
    if root is not None and not is_named:
        raise UsageError("--data (root=) says where mnist or cifar10 is kept: leave it out here")
    if path is not None and not path.exists():
        raise UsageError(
            f"there is no {path}: the data must be a folder of images, an image, an .npz file, "
            f"{' or '.join(CLASSES)}"
        )
    if path is not None and (path.is_dir() or is_image(path.name)):
        require_extra("evaluate", "PIL")
        return ImageFolder(path, table, by_subfolder=labels is None)
    if path is not None and path.suffix.lower() != ".npz":
        raise UsageError(
            f"{path} is not a folder, an image or an .npz file. A CSV file goes after --labels"
        )
    if table is not None:
        raise UsageError("a CSV file of labels needs a folder of images: leave --labels out here")
    if path is not None:
        return Npz(path, split, read)
    return _open_named(data, root, split) if is_named else _open_object(data, read)


def _open_named(name: str, root: PathLike | None, split: str) -> Examples:
    images = load_dataset(name, None if root is None else Path(root), train=split == "train")
    examples = Arrays(images.pixels, images.labels, f"{name} ({split} set)")
    examples.classes = CLASSES[name]
    return examples


def _open_object(data: Any, read: LabelReader) -> Examples:
    if isinstance(data, Tensor | np.ndarray):
        return Arrays(data, None, "an array")
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    # A pair may also be two batches of images, unless the second may be targets.
    is_pair = is_pair and isinstance(data[0], Tensor | np.ndarray)
    if is_pair and (read is read_targets or not _is_like(*data)):
        return Arrays(data[0], data[1], "arrays", read)
    if is_dataset(data) or (isinstance(data, Iterable) and not isinstance(data, Mapping)):
        return open_loader(data, read)
    raise UsageError(
        f"data must be a loader, a data set, (x, y), a path or a name, got {type(data).__name__}"
    )


def _is_like(first: Any, second: Any) -> bool:
    return first.ndim > 2 and first.shape[1:] == getattr(second, "shape", ())[1:]
