"""A table of images and their labels, as spreadsheets, scripts and data sets write them."""

import csv
import io
import itertools
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..messages import UsageError
from .examples import NUMBER, OTHER_TASKS, LabelCell, is_image, some

# In order of preference, without case, spaces or punctuation.
FILE_HEADINGS = (
    *("file", "filename", "filepath", "path", "image", "imagepath", "imagename", "imagefile"),
    *("img", "photo", "imageid", "name", "id"),
)
LABEL_HEADINGS = (
    *("label", "labels", "class", "classname", "category", "synset", "wnid", "target"),
    *("classid", "classindex", "y"),
)
DELIMITERS = ",;\t| "
FIGURE = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)  # any number, such as a box's edge
LONGEST_TITLE = 50  # rows in which the headings are looked for
LAST_FILE_COLUMN = 16  # columns in which the files are looked for, where there are no headings
MOST_WORDS = 32  # in the name of a file, where spaces also separate the columns
ADD_HEADINGS = "head them `file` and `label`, on a first line that has a heading for each column"


class TableRow(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class TableLayout(NamedTuple):
    """A table's rows of data, its columns of files and labels, and any doubts about those."""

    rows: list[TableRow]
    file: int
    label: int
    faults: list[str]


class LabelledFile(NamedTuple):
    line: int
    file: str
    label: LabelCell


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
    entries, faults = _entries(path, finder)
    for entry in entries:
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
                f"{entry.label!r} on line {entry.line}: remove one. Note that {OTHER_TASKS}"
            )
    if not matched:
        raise UsageError(
            f"{path} labels none of the images. It has labels for {some(absent) or 'nothing'}, "
            f"and the folder holds {some(files)}: correct the names or the folder"
        )
    if absent:
        faults.append(f"{path.name} names files that are not there: {some(absent)}.")
    if unlabelled := [file for file in files if file not in matched]:
        faults.append(f"Images with no label in {path.name} were left out: {some(unlabelled)}.")
    return {file: entry.label for file, entry in matched.items()}, faults


def read_text(path: Path) -> str:
    """A file's text, in any of the encodings that spreadsheets save."""
    from bs4 import UnicodeDammit

    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"could not read {path}: {error.strerror}") from error
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a spreadsheet's own file, not text: save it as CSV")
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def _entries(path: Path, finder: FileFinder) -> tuple[list[LabelledFile], list[str]]:
    """The rows that have a file and a label, and warnings about how they were read."""
    text, tables = read_text(path), {}
    for delimiter in DELIMITERS:
        tables[delimiter] = rows = _rows(path, text, delimiter, finder)
        if delimiter != " " and (layout := _by_heading(path, rows)):
            break
    else:
        spaced, tables[" "] = tables[" "], [_join_words(row) for row in tables[" "]]
        rows, file = _find_files(path, list(tables.values()), finder)
        # Split at spaces, a title or a heading of several words could pass for the headings.
        layout = _by_heading(path, spaced) if rows is tables[" "] else None
        if layout is None or not _fits_headings(layout, spaced):
            layout = _by_content(path, rows, file, finder)
    rows, file, label, faults = layout
    return [
        LabelledFile(
            row.line, row.cell(file), LabelCell(row.cell(label), f"line {row.line} of {path}")
        )
        for row in rows
        if row.cell(file) and row.cell(label)
    ], faults


def _rows(path: Path, text: str, delimiter: str, finder: FileFinder) -> list[TableRow]:
    text = re.sub(r"[\t\xa0]", " ", text) if delimiter == " " else text
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [TableRow(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV at line {reader.line_num}: {error}") from error
    return [_join_name(row, finder) for row in rows] if delimiter == " " else rows


def _join_name(row: TableRow, finder: FileFinder) -> TableRow:
    """A row that was split at spaces, with the name of its file in one cell again."""
    cells = [cell for cell in row.cells if cell]
    end = next((number for number, cell in enumerate(cells, 1) if is_image(cell)), 0)
    starts = (
        start for start in range(end)[-MOST_WORDS:] if finder.find(" ".join(cells[start:end]))
    )
    if end > 1 and (start := next(starts, 0 if end < len(cells) else None)) is not None:
        cells[start:end] = [" ".join(cells[start:end])]
    return TableRow(row.line, cells)


def _join_words(row: TableRow) -> TableRow:
    """A row that was split at spaces, with a label such as "golden retriever" in one cell again."""
    if not any(map(is_image, row.cells)):
        return row
    cells: list[str] = []
    for apart, run in itertools.groupby(
        row.cells, lambda c: is_image(c) or bool(FIGURE.fullmatch(c))
    ):
        words = list(run)
        cells += words if apart else [" ".join(words)]
    return TableRow(row.line, cells)


def _fits_headings(layout: TableLayout, table: list[TableRow]) -> bool:
    """Whether the longest row of data has just one cell for each heading."""
    headings = table[-len(layout.rows) - 1].cells
    return max((len(row.cells) for row in layout.rows), default=0) == len(headings)


def _by_heading(path: Path, rows: list[TableRow]) -> TableLayout | None:
    """The layout of a table that has one of the known headings for each of the two columns."""
    for number, (line, cells) in enumerate(rows[:LONGEST_TITLE]):
        headings = [re.sub(r"[\W_]", "", cell.casefold()) for cell in cells]
        files = [headings.index(name) for name in FILE_HEADINGS if name in headings]
        labels = [headings.index(name) for name in LABEL_HEADINGS if name in headings]
        if not (files and labels):
            continue
        rows_below, label = rows[number + 1 :], labels[0]
        longer = [row for row in rows_below if any(row.cells[len(cells) :])]
        if headings.count(headings[label]) > 1:
            raise UsageError(
                f"line {line} of {path} heads several columns {cells[label]!r}: keep one. Note "
                f"that {OTHER_TASKS}"
            )
        _refuse_tags(path, rows_below, label, len(cells))
        faults = [
            f"Line {row.line} of {path.name} has more cells than there are headings. Its label "
            f"was taken to be {row.cell(label)!r}: put quotes round a cell that holds a separator."
            for row in longer[:1]
        ]
        return TableLayout(rows_below, files[0], label, faults)
    return None


def _find_files(
    path: Path, tables: list[list[TableRow]], finder: FileFinder
) -> tuple[list[TableRow], int]:
    """Of the ways to split a table, the one with the best column of files, and that column."""

    def evidence(rows: list[TableRow], column: int) -> tuple[int, int, int]:
        cells = {row.cell(column) for row in rows if sum(map(bool, row.cells)) > 1} - {""}
        found = list(filter(finder.find, cells))
        # A suffix counts first, since a label may equal the stem of a file's name.
        return sum(map(is_image, found)), len(found), sum(map(is_image, cells))

    widths = [max((len(row.cells) for row in rows), default=1) for rows in tables]
    choices = [
        (t, c)
        for t, n in zip(tables, widths, strict=True)
        for c in range(n or 1)[:LAST_FILE_COLUMN]
    ]
    table, file = max(choices, key=lambda choice: evidence(*choice))
    if not any(evidence(table, file)):
        raise _no_columns(path)
    return table, file


def _by_content(path: Path, table: list[TableRow], file: int, finder: FileFinder) -> TableLayout:
    """The layout of a table with no known headings. Its labels are in the column by the files."""
    # A word in a title may equal the stem of a file that a later row names in full.
    named = {f for row in table if is_image(row.cell(file)) for f in finder.find(row.cell(file))}
    rows = [r for r in table if is_image(r.cell(file)) or set(finder.find(r.cell(file))) - named]
    width = max(len(row.cells) for row in rows)
    columns = {c: [row.cell(c) for row in rows if row.cell(c)] for c in range(width) if c != file}
    columns = {c: cells for c, cells in columns.items() if cells}
    if len(columns) > 1 and file and _is_counter(columns.get(0, [])):
        del columns[0]
    label = next((column for column in columns if column > file), max(columns))
    # A column with gaps is a remark or a further tag, and no rival to the label's.
    rivals = [c for c in columns if c != label and len(columns[c]) >= len(columns[label])]
    is_numeric = {c: all(map(FIGURE.fullmatch, cells)) for c, cells in columns.items()}
    faults = []
    if rivals and (is_numeric[label] or not all(is_numeric[c] for c in rivals)):
        if any(all(map(row.cell, (file, label, *rivals))) for row in table[: table.index(rows[0])]):
            raise _no_columns(path)  # it has headings, and they say that none is the label
        if {cell for c in (label, *rivals) for cell in columns[c]} <= {"-1", "0", "1"}:
            raise _several_tags(path, rows[0])
        faults.append(
            f"{path.name} has several columns that could be the labels, and column {label + 1} "
            f"was taken ({some(columns[label])}). To choose, {ADD_HEADINGS}."
        )
    elif not named and 1 < len(rows) <= sum(bool(finder.find(c)) for c in set(columns[label])):
        faults.append(
            f"Both columns of {path.name} could name the files, and column {file + 1} was taken. "
            f"To choose, {ADD_HEADINGS}."
        )
    _refuse_tags(path, rows, label, max([file, label, *rivals]) + 1)
    return TableLayout(table[table.index(rows[0]) :], file, label, faults)


def _is_counter(cells: list[str]) -> bool:
    """Whether a column only numbers the rows, as pandas' index does."""
    return any(cells == [str(start + n) for n in range(len(cells))] for start in (0, 1))


def _refuse_tags(path: Path, rows: list[TableRow], label: int, width: int) -> None:
    """Refuses a row that has a second label beyond the table's `width` columns."""
    known = {row.cell(label) for row in rows} - {""}
    for row in rows:
        is_index = NUMBER.fullmatch(row.cell(label))
        if any(
            cell in known or (is_index and NUMBER.fullmatch(cell)) for cell in row.cells[width:]
        ):
            raise _several_tags(path, row)


def _no_columns(path: Path) -> UsageError:
    return UsageError(
        f"found no column of image files with a column of labels in {path}: {ADD_HEADINGS}"
    )


def _several_tags(path: Path, row: TableRow) -> UsageError:
    return UsageError(
        f"line {row.line} of {path} seems to have several labels ({some(row.cells, 6)}), but "
        f"{OTHER_TASKS}. If just one column has labels, and another the files, {ADD_HEADINGS}"
    )
