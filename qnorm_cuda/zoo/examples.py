"""What every kind of data offers: examples that are read one at a time."""

import abc
import re
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

# Some of these cannot be read. They count as images so that they are listed as skipped.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".avif", ".bmp", ".gif", ".jp2", ".webp"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".jxl", ".dng"),
)

Label = int | str  # an index, or text that is still to be matched with the model's classes
NUMBER = re.compile(r"-?\d{1,18}(\.0*)?|\d(\.\d*)?[eE]\+\d\d")  # 3 may be saved as 3.0 or 3E+00
OTHER_TASKS = (
    "each example needs one class label. For several tags, masks or real-valued targets, give "
    "loss= (--loss)"
)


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
    image: "Tensor | Image"
    label: Label | Tensor | None  # a tensor is a target for the user's own loss


class Unreadable(Exception):
    """Why one example must be skipped."""


class Examples(abc.ABC):
    """A source of examples, of any size, that are read by their index.

    Attributes:
        count: None for a stream, whose length shows only at its end.
        labels: The distinct labels, where they are known in advance.
        classes: The names that its class indices stand for, where they are known.
        label_source: Where the labels come from, as in "labels from its subfolders".
        notes: What a reader of the results should know about the data.
        warnings: What is probably a mistake in it.
    """

    description: str
    count: int | None
    labels: Collection[Label] = ()
    classes: Sequence[str] = ()
    label_source = "the data"
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @abc.abstractmethod
    def read(self, index: int) -> Example | None:
        """One example, or None past the end of a stream. Raises `Unreadable`."""

    @abc.abstractmethod
    def fingerprint(self, indices: Sequence[int]) -> str:
        """A checksum that tells these examples from others, wherever they are kept."""

    def name(self, index: int) -> str:
        return str(index)


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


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
