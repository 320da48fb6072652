"""Examples from torch's data sets and loaders, and from any other iterable of batches."""

import copy
import heapq
import itertools
import operator
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from ..messages import UsageError
from .arrays import INPUT_NAMES, LABEL_NAMES
from .examples import Example, Examples, Unreadable, explained, printable
from .labels import LabelReader

FOLDERS = "torchvision.datasets.folder"  # by name, since it is too slow to import just to ask
HEAD = 16  # the first examples, which stand for data that is too costly to read twice


def open_loader(loader: Any, read: LabelReader) -> Examples:
    """What a loader yields, but with any shuffling undone, and the last batch kept."""
    examples: Examples
    dataset: Any = loader.dataset if isinstance(loader, data.DataLoader) else loader
    if isinstance(loader, data.IterableDataset):
        examples = Stream(loader, (_example(item, n, read) for n, item in enumerate(loader)))
    elif (positions := _positions(loader)) is None:
        examples = Stream(loader, _unbatched(loader, read))
    elif loader is dataset or loader.collate_fn is data.default_collate:
        examples = IndexedDataset(dataset, positions, read)
    else:  # another function may drop, join or mix the items, so it gets whole batches
        options = {name: getattr(loader, name) for name in ("collate_fn", "num_workers")}
        loader = data.DataLoader(dataset, loader.batch_size, sampler=positions, **options)
        examples = Stream(loader, _unbatched(loader, read))
    while isinstance(dataset, data.Subset):
        dataset = dataset.dataset
    if any(kind.__module__ == FOLDERS for kind in type(dataset).__mro__):
        examples.classes = _folder_names(dataset)
    return examples


def _folder_names(dataset: Any) -> Sequence[str]:
    """What an ImageFolder's indices stand for. It numbers whichever subfolders it finds.

    A subclass or a `target_transform` may number them in its own way, which then stands. An
    example of each class shows that.
    """
    if type(dataset).__module__ == FOLDERS and dataset.target_transform is None:
        return dataset.classes
    # In torchvision's ImageNet, class_to_idx has the synonyms of each folder.
    folders = dict(enumerate(getattr(dataset, "wnid_to_idx", getattr(dataset, "class_to_idx", ()))))
    samples = getattr(dataset, "samples", ()) if folders else ()
    for position in {sample[1]: n for n, sample in enumerate(samples)}.values():
        try:
            index = operator.index(_split(dataset[position])[1])
        except (OSError, IndexError):  # damaged, or left out by a subclass
            continue
        except TypeError:  # a name, or a target
            return ()
        if folders.get(index) not in Path(samples[position][0]).parts:
            return ()
    return list(folders.values())


def is_dataset(value: object) -> bool:
    """Whether it gives examples by index, as torch's data sets do. A list holds batches instead."""
    is_indexed = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return is_indexed and not isinstance(value, Sequence | Mapping)


def _positions(loader: Any) -> Sequence[int] | None:
    """The items that a loader visits, if it is one of torch's own that visits each once."""
    if getattr(type(loader), "__iter__", None) is not data.DataLoader.__iter__:
        return range(len(loader)) if is_dataset(loader) else None
    sampler: Any = loader.sampler
    kind = type(sampler) if loader.batch_size else None
    if kind is data.SubsetRandomSampler:
        return sorted(map(int, sampler.indices))
    if kind is data.DistributedSampler:
        return range(len(sampler.dataset))
    is_shuffle = kind is data.RandomSampler and not sampler.replacement
    if (is_shuffle or kind is data.SequentialSampler) and len(sampler) == len(sampler.data_source):
        return range(len(sampler))
    return None


class IndexedDataset(Examples):
    """The examples at `positions` in a data set."""

    def __init__(self, dataset: Any, positions: Sequence[int], read: LabelReader) -> None:
        self.description, self.count = type(dataset).__name__, len(positions)
        self._dataset, self._positions, self._read_labels = dataset, positions, read

    def read(self, index: int) -> Example:
        position = self._positions[index]
        try:
            return _example(self._dataset[position], position, self._read_labels)
        except OSError as error:
            raise Unreadable(str(error)) from error

    def name(self, index: int) -> str:
        position = self._positions[index]
        is_folder = type(self._dataset).__module__ == FOLDERS
        return printable(str(self._dataset.samples[position][0] if is_folder else position))

    def fingerprint(self, indices: Sequence[int]) -> str:
        spread = indices[:: max(1, len(indices) // HEAD)]
        return f"{self.count}-{super().fingerprint(spread)}"


class Stream(Examples):
    """Examples that come in one order, once. Only the first few are kept, or else a sample."""

    def __init__(self, source: object, examples: Iterator[Example]) -> None:
        self.description, self._rest = type(source).__name__, examples
        self._is_finite = operator.length_hint(source) > 0 and not isinstance(source, Iterator)
        self._kept = dict(enumerate(itertools.islice(examples, HEAD)))
        self._next = len(self._kept)
        self.count = self._next if self._next < HEAD else None

    def read(self, index: int) -> Example | None:
        if index in self._kept:
            return self._kept[index]
        skipped, self._next = index - self._next, index + 1
        return next(itertools.islice(self._rest, skipped, None), None)

    def sample(self, limit: int, seed: int) -> list[int]:
        """Reads to the end, since the first examples may all be of one class."""
        if self.count is not None:
            return super().sample(limit, seed)
        draw, counter = random.Random(seed).random, itertools.count()
        examples = itertools.chain(self._kept.values(), self._rest)
        bounded = itertools.islice(examples, None if self._is_finite else limit + 1)
        numbered = ((next(counter), example) for example in bounded)
        self._kept = dict(heapq.nsmallest(limit, numbered, key=lambda _: draw()))
        self.count = next(counter)
        if self.count > limit and not self._is_finite:
            raise UsageError(
                f"limit takes a random sample, but this {self.description} may never end. Give a "
                "list or a data set, or leave limit out and cut it short with itertools.islice"
            )
        return sorted(self._kept)

    def fingerprint(self, indices: Sequence[int]) -> str:
        return super().fingerprint(sorted(self._kept)[:HEAD])


def _example(item: Any, row: int, read: LabelReader) -> Example:
    x, y, beside = _split(item)
    label = None if y is None else read(y[None] if isinstance(y, Tensor) else [y], 1, row)[0]
    return Example(x.clone() if isinstance(x, Tensor) else x, label, beside)


def _unbatched(batches: Iterable[Any], read: LabelReader) -> Iterator[Example]:
    """Each is a copy, since a loader may refill its buffer, and a view would hold its batch."""
    first = 0
    for x, y, beside in map(_split, batches):
        with explained(f"a batch's x is a {type(x).__name__}", "give (x, y), x or a dict"):
            count = len(x := x if isinstance(x, Tensor) else torch.as_tensor(x, device="cpu"))
        rows = {k: copy.deepcopy(t) for k, t in beside.items() if np.shape(t)[:1] == (count,)}
        for row, label in enumerate([None] * count if y is None else read(y, count, first)):
            yield Example(x[row].clone(), label, {key: t[row] for key, t in rows.items()})
        first += count


def _split(item: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The input, the label, and the other numbers. A tuple's are named by their place in it."""
    if not isinstance(item, Mapping):
        parts = item if isinstance(item, tuple | list) else [item]
        item = {{0: "x", 1: "y"}.get(n, f"[{n}]"): part for n, part in enumerate(parts)}
    rest = {str(key): value for key, value in item.items()}
    x, y = (
        next((rest.pop(name) for name in names if name in rest), None)
        for names in (("pixel_values", "img", *INPUT_NAMES), LABEL_NAMES)
    )
    if x is None or ("y" not in item and rest.keys() & LABEL_NAMES):
        raise UsageError(f"a batch has the keys {list(item)}: name the inputs x, the labels y")
    return x, y, {k: v for k, v in rest.items() if isinstance(v, Tensor | np.ndarray | Real)}
