"""A CSV file of images and their labels, as spreadsheets and scripts write them."""

import csv
import io
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..messages import UsageError, require_extra
from .examples import is_image, some

# In order of preference, without case, spaces or punctuation.
FILE_HEADINGS = (
    *("file", "filename", "filepath", "path", "image", "imagepath", "imagename", "imagefile"),
    *("img", "photo", "imageid", "name", "id"),
)
LABEL_HEADINGS = (
    *("label", "labels", "class", "classname", "category", "synset", "wnid", "target"),
    *("classid", "classindex", "y"),
)
DELIMITERS = ",;\t|"
LONGEST_TITLE = 50  # rows in which the headings are looked for


class LabelledFile(NamedTuple):
    line: int
    file: str
    label: str


class FileFinder:
    """Finds a file by its path, or else by the end of it, in any case, and without its suffix."""

    def __init__(self, files: Sequence[str]) -> None:
        self._exact = {unicodedata.normalize("NFC", file): file for file in files}
        self._whole: dict[str, list[str]] = defaultdict(list)
        self._ends: dict[str, list[str]] = defaultdict(list)
        for path, file in self._exact.items():
            self._whole[path.casefold()].append(file)
            for end in _ends(path.casefold()):
                self._ends[end].append(file)
                self._ends[posixpath.splitext(end)[0]].append(file)

    def find(self, cell: str) -> list[str]:
        path = posixpath.normpath(unicodedata.normalize("NFC", cell).replace("\\", "/"))
        if path in self._exact:
            return [self._exact[path]]
        path = path.casefold()
        # The table may give the path from a folder further up, or from one further down.
        whole = next((self._whole[end] for end in _ends(path) if end in self._whole), [])
        return whole or self._ends.get(path, [])


def _ends(path: str) -> Iterator[str]:
    parts = path.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)))


def read_label_table(path: Path, files: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The label of each file that has one, and warnings of what did not match."""
    finder = FileFinder(files)
    matched: dict[str, LabelledFile] = {}
    absent = []
    for entry in _entries(path, finder):
        found = finder.find(entry.file)
        if len(found) > 1:
            raise UsageError(
                f"line {entry.line} of {path} names {entry.file!r}, which could be any of "
                f"{some(found)}: give its whole path within the folder"
            )
        if not found:
            absent.append(entry.file)
        elif (first := matched.setdefault(found[0], entry)).label != entry.label:
            raise UsageError(
                f"{path} labels {found[0]!r} as {first.label!r} on line {first.line} and as "
                f"{entry.label!r} on line {entry.line}: remove one"
            )
    if not matched:
        raise UsageError(
            f"{path} labels none of the images. It has labels for {some(absent) or 'nothing'}, "
            f"and the folder holds {some(files)}: correct the names or the folder"
        )
    faults = [f"{path.name} names files that are not there: {some(absent)}."] if absent else []
    if unlabelled := [file for file in files if file not in matched]:
        faults.append(f"Images with no label in {path.name} were left out: {some(unlabelled)}.")
    return {file: entry.label for file, entry in matched.items()}, faults


def read_text(path: Path) -> str:
    """A file's text, in any of the encodings that spreadsheets save."""
    require_extra("evaluate", "bs4")
    from bs4 import UnicodeDammit

    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"could not read {path}: {error.strerror}") from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a spreadsheet's own file, not text: save it as CSV")
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def _entries(path: Path, finder: FileFinder) -> list[LabelledFile]:
    text = read_text(path)
    for find_columns in (_by_heading, _by_content):
        for delimiter in DELIMITERS:
            rows = _rows(path, text, delimiter)
            if layout := find_columns([cells for _, cells in rows], finder):
                start, file, label = layout
                return [
                    LabelledFile(line, cells[file], cells[label])
                    for line, cells in rows[start:]
                    if len(cells) > max(file, label) and cells[file] and cells[label]
                ]
    raise UsageError(
        f"found no column of image files with a column of labels in {path}: "
        "head them `file` and `label`"
    )


def _rows(path: Path, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV at line {reader.line_num}: {error}") from error


def _by_heading(rows: list[list[str]], finder: FileFinder) -> tuple[int, int, int] | None:
    """The first row of data, and the columns of the file and the label."""
    for number, cells in enumerate(rows[:LONGEST_TITLE]):
        headings = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
        files = [headings.index(name) for name in FILE_HEADINGS if name in headings]
        labels = [headings.index(name) for name in LABEL_HEADINGS if name in headings]
        if files and labels:
            return number + 1, files[0], labels[0]
    return None


def _by_content(rows: list[list[str]], finder: FileFinder) -> tuple[int, int, int] | None:
    """With just two columns, the headings may be anything, or absent."""
    for number, cells in enumerate(rows):
        filled = [column for column, cell in enumerate(cells) if cell]
        if len(filled) != 2:
            continue
        # A cell with a suffix goes first, since a label may equal the stem of a file's name.
        file, label = sorted(filled, key=lambda column: "." not in cells[column])
        if finder.find(cells[file]) or is_image(cells[file]):
            return number, file, label
    return None
