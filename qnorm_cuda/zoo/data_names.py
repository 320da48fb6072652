"""From what a user gives as the data to its examples."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..files import PathLike
from ..messages import UsageError, require_choice, require_whole
from .arrays import LAYOUTS, ArrayFile, Arrays
from .datasets import CLASSES, load_dataset
from .examples import Choices, Examples
from .image_folder import SUFFIXES, ImageFolder
from .labels import LabelReader, read_labels, read_targets
from .loaders import is_dataset, open_loader

NO_LABELS = "none"


def open_data(
    data: Any,
    labels: PathLike | None,
    root: PathLike | None,
    split: str,
    has_own_loss: bool = False,
    choices: Choices = Examples.choices,
) -> Examples:
    """With the user's own loss, numbers are its targets, and are not read as classes."""
    read: LabelReader = read_targets if has_own_loss else read_labels
    require_choice("split", split, ("test", "train"))
    require_choice("layout", choices.layout or LAYOUTS[0], LAYOUTS)
    require_whole("first_label", choices.first_label or 0, -1)
    if not isinstance(choices.label_column, str | None):
        require_whole("label_column", choices.label_column, 1)
    table = None if labels in (None, NO_LABELS) else Path(labels or "").expanduser()
    is_named = isinstance(data, str) and data in CLASSES
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) and not is_named else None
    suffix = path.suffix.lower() if path else ""
    if root is not None and not is_named:
        raise UsageError("--data (root=) says where mnist or cifar10 is kept: leave it out here")
    if table is None and (choices.label_column or choices.skip_unlabelled):
        raise UsageError("--label-column and --skip-unlabelled need a table: give --labels")
    examples: Examples
    if path and path.exists() and (path.is_dir() or suffix in SUFFIXES):
        examples = ImageFolder(path, table, labels is None, choices)
    elif path and not (path.exists() and suffix in (".npy", ".npz")):
        raise UsageError(
            f"there is no {'data in ' * path.exists()}{path}: give a folder of images, an image, "
            "an .npz or .npy file, mnist or cifar10. A CSV file goes after --labels"
        )
    elif table and (suffix, table.suffix.lower()) != (".npy", ".npy"):
        raise UsageError("--labels needs a folder of images, or to be .npy like the data")
    elif path:
        examples = ArrayFile(path, table, split, read)
    elif is_named:
        images = load_dataset(data, None if root is None else Path(root), train=split == "train")
        examples = Arrays(images.pixels, images.labels, f"{data} ({split} set)")
        examples.classes, examples.has_test_set = CLASSES[data], True
    else:
        examples = _open_object(data, read)
    if choices.layout and not isinstance(examples, ArrayFile):
        raise UsageError("--layout is for an .npz or .npy file: leave it out here")
    examples.choices = choices
    return examples


def _open_object(data: Any, read: LabelReader) -> Examples:
    if isinstance(data, Tensor | np.ndarray):
        return Arrays(data, None, "an array")
    x, y = data if isinstance(data, tuple | list) and len(data) == 2 else (None, None)
    if isinstance(x, Tensor | np.ndarray):
        # A pair may also be two batches of images, unless the second may be targets.
        is_alike = x.ndim > 2 and x.shape[1:] == getattr(y, "shape", ())[1:]
        if read is read_targets or not is_alike:
            return Arrays(x, y, "arrays", read)
    if is_dataset(data) or (isinstance(data, Iterable) and not isinstance(data, Mapping)):
        return open_loader(data, read)
    raise UsageError(
        f"data must be a loader, a data set, (x, y), a path or a name, got {type(data).__name__}"
    )
