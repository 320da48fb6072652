"""Which column of a table names the images, and which has their labels."""

import csv
import io
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ..messages import UsageError, require_extra
from .examples import OTHER_TASKS, Choices, LabelCell, explained, printable, quote, some

# Without case, spaces or punctuation.
FILE_HEADING = re.compile(r"(file|image|img|photo)?(name|path|file|id)?")
LABEL_HEADING = re.compile(r"labels?|class(name|id|index)?|category|synset|wnid|target|y")
SUFFIX = re.compile(r"\.[A-Za-z]\w{2,3}$")
SEPARATORS = ",;\t| "

Row = dict[int, str]  # the cells that are not empty, by their column
Table = dict[int, Row]  # the rows that are not empty, by their line
Finder = Callable[[str], list[str]]  # the files that a cell could name


def read_text(path: Path) -> str:
    """A file's text, in any of the encodings that spreadsheets save."""
    require_extra("evaluate", "bs4")
    from bs4 import UnicodeDammit

    with explained(f"could not read {path}", "correct the path"):
        content = path.expanduser().read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x93NUMPY")):
        raise UsageError(f"{path} is a spreadsheet's or NumPy's own file, not text: save it as CSV")
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def _finder(files: Sequence[str]) -> Finder:
    """Finds a file by its path, or else by the end of it, in any case, and without its suffix."""
    exact = {unicodedata.normalize("NFC", file): [file] for file in files}
    whole, ends = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for path, found in exact.items():
        whole[path.casefold()] += found
        for end in _ends(path):
            ends[end] += found
            ends[posixpath.splitext(end)[0]] += found

    def find(cell: str) -> list[str]:
        path = posixpath.normpath(unicodedata.normalize("NFC", cell).replace("\\", "/"))
        # The table may give the path from a folder further up, or from one further down.
        longer = next((whole[end] for end in _ends(path) if end in whole), [])
        return exact.get(path) or longer or ends.get(path.casefold(), [])

    return find


def _ends(path: str) -> list[str]:
    parts = path.casefold().split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def read_label_table(
    path: Path, files: Sequence[str], choices: Choices
) -> tuple[dict[str, str], list[str]]:
    """The label of each file that has one, and a warning of any rows that name no file."""
    find, text = _finder(files), read_text(path)

    def pairs(table: Table) -> Table:
        return {n: row for n, row in table.items() if len(row) > 1 and any(map(find, row.values()))}

    tables = (_split(path, text, separator) for separator in SEPARATORS if separator in text)
    table = max(tables, key=lambda table: len(pairs(table)), default={})
    first_line = min(pairs(table), default=0)
    above = (row for line, row in table.items() if line < first_line and len(row) > 1)
    headings = _find_headings(above, choices.label_column)
    file = _file_column(path, headings, pairs(table), find)
    named = {line: row for line, row in table.items() if find(row.get(file, ""))}
    column = _label_column(path, headings, named, file, choices.label_column)
    labels: dict[str, str] = {}
    for line, row in named.items():
        place, found = f"line {line} of {path}", find(row[file])
        if len(found) > 1:
            raise UsageError(f"{place} could be any of {some(found)}: give the file's whole path")
        label = row.get(column)
        if label and (first := labels.setdefault(found[0], LabelCell(label, place))) != label:
            raise UsageError(
                f"{place} labels {found[0]!r} as {label!r}, after {quote(first)}: remove one. "
                f"Note that {OTHER_TASKS}"
            )
    others = ((n, row[file]) for n, row in table.items() if n not in named and file in row)
    absent = [cell for line, cell in others if line > first_line or "." in cell]  # not a title
    lost = [printable(f"Files in {path.name} are not there: {some(absent)}.")] if absent else []
    unlabelled = [name for name in files if name not in labels]
    if unlabelled and not (labels and choices.skip_unlabelled):
        advice = "Correct the table, or give --skip-unlabelled to measure only the others"
        raise UsageError(" ".join([f"{path} has no label for {some(unlabelled)}.", *lost, advice]))
    return labels, lost


def _split(path: Path, text: str, separator: str) -> Table:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    with explained(f"{path} is not valid CSV", "check its quotes"):
        rows = [(reader.line_num, enumerate(map(str.strip, cells))) for cells in reader]
    return {n: row for n, cells in rows if (row := {c: cell for c, cell in cells if cell})}


def _plain(heading: object) -> str:
    return re.sub(r"[\W_]", "", str(heading).casefold())


def _find_headings(rows: Iterable[Row], chosen: object) -> Row:
    """The first of these rows that heads a column of labels, if any does."""
    for row in rows:
        names = list(map(_plain, row.values()))
        if (chosen and _plain(chosen) in names) or any(map(LABEL_HEADING.fullmatch, names)):
            return dict(zip(row, names, strict=True))
    return {}


def _file_column(path: Path, headings: Row, rows: Table, find: Finder) -> int:
    """With no suffixes, a label or a row's number may equal the stem of a file's name."""
    headed = {column for column, heading in headings.items() if FILE_HEADING.fullmatch(heading)}
    names = defaultdict(set)
    for column, cell in (item for row in rows.values() for item in row.items()):
        if find(cell) or (column in headed and SUFFIX.search(cell)):  # even if it is misnamed
            names[column].add(cell)
    most = max(map(len, names.values()), default=0)

    def evidence(column: int) -> tuple[bool, ...]:
        has_suffix, has_many = any(map(SUFFIX.search, names[column])), 2 * len(names[column]) > most
        return has_suffix, headings.get(column) == "file", column in headed, has_many

    ranked = sorted(names, key=evidence, reverse=True)
    is_tied = ranked[1:] and evidence(ranked[0]) == evidence(ranked[1])
    if not ranked or is_tied or not any(map(find, names[ranked[0]])):
        raise UsageError(
            f"{path} has no one column that names the folder's images, with labels beside it: "
            "correct the table or the folder, or head the columns `file` and `label`"
        )
    return ranked[0]


def _label_column(path: Path, headings: Row, rows: Table, file: int, chosen: object) -> int:
    columns = sorted({column for row in rows.values() for column in row} - {file})
    if len(columns) > 1 and file and _is_counter([row.get(0) for row in rows.values()]):
        del columns[0]
    if isinstance(chosen, int):
        return chosen - 1
    headed = [c for c, name in headings.items() if name == _plain(chosen or "label")]
    if not headed and chosen is None:
        headed = [c for c, name in headings.items() if LABEL_HEADING.fullmatch(name)]
    if headed and file not in headed:
        # A cell with no heading may be a second tag, or the rest of a label with a separator in it.
        columns = [*headed, *(column for column in columns if column > max(headings))]
    elif chosen is not None:
        raise UsageError(f"{path} has no column of labels that is headed {chosen!r}")
    elif all(_is_boxed(row) for row in rows.values()):
        return 1
    if len(columns) > 1:
        line, row = max(rows.items(), key=lambda item: len(item[1].keys() & set(columns)))
        cells = " or ".join(f"{row.get(c, '')!r} in column {c + 1}" for c in columns[:6])
        raise UsageError(
            f"on line {line} of {path}, the label could be {cells}. Choose with --label-column, "
            f"or put quotes round a cell that holds a separator. Note that {OTHER_TASKS}"
        )
    return columns[0]


def _is_counter(cells: list[str | None]) -> bool:
    """Whether a column only numbers the rows, as pandas' index does."""
    return any(cells == [str(start + n) for n in range(len(cells))] for start in (0, 1))


def _is_boxed(row: Row) -> bool:
    """Whether a name and then a box's four edges follow the file, as in Tiny ImageNet."""
    return [cell.isdecimal() for cell in list(row.values())[1:]] == [False, *[True] * 4]
