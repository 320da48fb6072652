"""What every kind of data offers: examples that are read one at a time."""

import abc
import contextlib
import random
import textwrap
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..messages import UsageError

LONGEST_CAUSE = 300  # characters of a library's own error, some of which list all its names
Label = int | str  # an index, or text that is still to be matched with the model's classes
OTHER_TASKS = (
    "each example needs one class label. For several tags, masks or real-valued targets, give "
    "loss= (--loss)"
)


class Choices(NamedTuple):
    """The user's answers to what data can leave open. They are `evaluate`'s keywords."""

    label_column: str | int | None = None
    skip_unlabelled: bool = False
    first_label: int | None = None
    layout: str | None = None


class LabelCell(str):
    """A label's text that also knows its `place`, such as "line 3 of val.txt", for messages."""

    place: str

    def __new__(cls, text: str, place: str = "") -> "LabelCell":
        cell = super().__new__(cls, text)
        cell.place = place
        return cell


def quote(label: Label) -> str:
    """A label as a message gives it, with its place if that is known."""
    return f"{label!r} ({label.place})" if isinstance(label, LabelCell) else repr(label)


class Example(NamedTuple):
    image: Any  # a tensor, an array or a PIL image
    label: Label | Tensor | None  # a tensor is a target for the user's own loss
    beside: Mapping[str, Any] = {}  # the other numbers that a loader gave, such as a mask


class Unreadable(Exception):
    """Why one example must be skipped."""


class Examples(abc.ABC):
    """A source of examples, of any size, that are read by their index."""

    description: str
    count: int | None  # None for a stream, whose length shows only at its end
    labels: Collection[Label] = ()  # the distinct ones, where they are known in advance
    classes: Sequence[str] = ()  # the names that its indices stand for, where they are known
    label_source = "the data"
    has_test_set = False  # whether its source keeps other examples for testing
    choices = Choices()
    notes: Sequence[str] = ()  # what a reader of the results should know about the data
    warnings: Sequence[str] = ()  # what is probably a mistake in it

    @abc.abstractmethod
    def read(self, index: int) -> Example | None:
        """One example, or None past the end of a stream. Raises `Unreadable`."""

    def fingerprint(self, indices: Sequence[int]) -> str:
        """A checksum that tells these examples from others, wherever they are kept."""
        return checksum(part for index in indices for part in self._contents(index))

    def _contents(self, index: int) -> Iterator[object]:
        with contextlib.suppress(Unreadable):
            x, y, _ = self.read(index) or Example(None, None)
            yield from (x.tobytes() if hasattr(x, "tobytes") else x, y)

    def name(self, index: int) -> str:
        return str(index)

    def sample(self, limit: int, seed: int) -> list[int]:
        """The indices of so many examples, drawn from the whole."""
        assert self.count is not None
        return sorted(random.Random(seed).sample(range(self.count), min(limit, self.count)))


@contextlib.contextmanager
def explained(fault: str, fix: str) -> Iterator[None]:
    """Turns a library's failure into a message. Each decoder and downloader has its own errors."""
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        cause = textwrap.shorten(str(error), LONGEST_CAUSE) or type(error).__name__
        raise UsageError(f"{fault} ({cause}): {fix}") from error


def checksum(parts: Iterable[object]) -> str:
    total = 0
    for part in parts:
        if isinstance(part, Tensor):
            flat = part.detach().cpu().flatten().contiguous()
            total = zlib.crc32(flat.view(torch.uint8).numpy().data, total)
        else:
            total = zlib.crc32(part if isinstance(part, bytes) else ascii(part).encode(), total)
    return f"{total:08x}"


def printable(text: str) -> str:
    """Spells out control characters and stray bytes, which would upset a terminal or a file."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cs") else character
        for character in unicodedata.normalize("NFC", text)
    )


def some(names: Sequence[object], most: int = 3) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
