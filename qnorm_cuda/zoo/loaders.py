"""Examples from torch's data sets and loaders, and from any other iterable of batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from ..messages import UsageError
from .arrays import INPUT_NAMES, LABEL_NAMES, LabelReader
from .examples import Example, Examples, Unreadable, checksum, printable

IMAGE_FOLDER = "torchvision.datasets.folder.ImageFolder"
HEAD = 16  # the first examples, which stand for data that is too costly to read twice


def open_loader(loader: Any, read: LabelReader) -> Examples:
    """A loader's examples, read from its data set where possible, so that shuffling is undone."""
    if isinstance(loader, data.DataLoader):
        if (positions := _positions(loader)) is not None:
            return IndexedDataset(loader.dataset, positions, loader.collate_fn, read)
    elif isinstance(loader, data.IterableDataset):
        return BatchStream(data.DataLoader(loader), read)
    elif is_dataset(loader):
        return IndexedDataset(loader, range(len(loader)), None, read)
    return BatchStream(loader, read)


def is_dataset(value: object) -> bool:
    """Whether it gives examples by index, as torch's data sets do. A list holds batches instead."""
    is_indexed = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return is_indexed and not isinstance(value, Sequence | Mapping)


def _positions(loader: Any) -> Sequence[int] | None:
    """The examples that a loader visits, if each is visited once."""
    sampler = loader.sampler
    if loader.batch_size is None or isinstance(loader.dataset, data.IterableDataset):
        return None
    if isinstance(sampler, data.SubsetRandomSampler):
        return sorted(map(int, sampler.indices))
    is_shuffle = isinstance(sampler, data.RandomSampler) and len(sampler) == len(loader.dataset)
    if is_shuffle or isinstance(sampler, data.SequentialSampler | data.DistributedSampler):
        return range(len(loader.dataset))
    return None


class IndexedDataset(Examples):
    """The examples at `positions` in a data set, each through a loader's `collate` if any."""

    def __init__(
        self,
        dataset: Any,
        positions: Sequence[int],
        collate: Callable[[list[Any]], Any] | None,
        read: LabelReader,
    ) -> None:
        self._read_labels = read
        self.description, self.count = type(dataset).__name__, len(positions)
        self._dataset, self._positions, self._collate = dataset, positions, collate
        while isinstance(dataset, data.Subset):
            dataset = dataset.dataset
        # It numbers whichever subfolders it finds, so its indices may not be the model's.
        if _is_image_folder(dataset) and dataset.target_transform is None:
            self.classes = dataset.classes

    def read(self, index: int) -> Example:
        position = self._positions[index]
        try:
            item = self._dataset[position]
        except OSError as error:
            raise Unreadable(str(error)) from error
        if self._collate is not None:
            return next(_examples_of(self._collate([item]), position, self._read_labels))
        x, y = _split(item)
        labels = y[None] if isinstance(y, Tensor) else [y]
        return Example(x, None if y is None else self._read_labels(labels, 1, position)[0])

    def name(self, index: int) -> str:
        position = self._positions[index]
        is_folder = _is_image_folder(self._dataset)
        return printable(str(self._dataset.samples[position][0] if is_folder else position))

    def fingerprint(self, indices: Sequence[int]) -> str:
        spread = indices[:: max(1, len(indices) // HEAD)]
        return f"{self.count}-{checksum(_contents(self, spread))}"


class BatchStream(Examples):
    """The examples of an iterable of batches. It is read once, and only its first are kept."""

    def __init__(self, batches: Iterable[Any], read: LabelReader) -> None:
        self.description = type(batches).__name__
        self._rest = _all_examples(batches, read)
        self._head = list(itertools.islice(self._rest, HEAD))
        self._next = len(self._head)
        self.count = self._next if self._next < HEAD else None

    def read(self, index: int) -> Example | None:
        if index < len(self._head):
            return self._head[index]
        skipped, self._next = index - self._next, index + 1
        return next(itertools.islice(self._rest, skipped, None), None)

    def fingerprint(self, indices: Sequence[int]) -> str:
        return checksum(_contents(self, range(len(self._head))))


def _is_image_folder(dataset: object) -> bool:
    """Whether it is torchvision's ImageFolder, which is too slow to import just to ask."""
    return f"{type(dataset).__module__}.{type(dataset).__name__}" == IMAGE_FOLDER


def _contents(examples: Examples, indices: Iterable[int]) -> Iterator[object]:
    for index in indices:
        try:
            x, y = examples.read(index) or (None, None)
        except Unreadable:
            continue
        yield x.tobytes() if x is not None and hasattr(x, "tobytes") else x
        yield y


def _all_examples(batches: Iterable[Any], read: LabelReader) -> Iterator[Example]:
    """The examples in all the batches, none of which is held while the next is fetched."""
    count = 0

    def unpack(batch: Any) -> list[Example]:
        nonlocal count
        examples = list(_examples_of(batch, count, read))
        count += len(examples)
        return examples

    return itertools.chain.from_iterable(map(unpack, batches))


def _examples_of(batch: Any, first: int, read: LabelReader) -> Iterator[Example]:
    """The examples in a batch whose first is row `first` of the data."""
    x, y = _split(batch)
    try:
        x = x if isinstance(x, Tensor) else torch.as_tensor(x, device="cpu")
        count = len(x)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"each batch must be (x, y), x alone or a dict of them, but x is a {type(x).__name__}"
        ) from None
    labels = [None] * count if y is None else read(y, count, first)
    return map(Example, x.clone(), labels)  # a loader may refill its buffer


def _split(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        x, y = (
            next((item[name] for name in names if name in item), None)
            for names in (("pixel_values", "img", *INPUT_NAMES), LABEL_NAMES)
        )
        if x is None:
            raise UsageError(f"a batch has the keys {list(item)}: name the inputs x, the labels y")
        return x, y
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None
