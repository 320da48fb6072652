"""Finished examples, kept so that a kill at any moment loses only the batch in hand.

Each process writes a new file: a header line, then a JSON line for each batch, in rising order of
index. No other process ever adds to it, so there are no locks and a torn line is harmless. Files
sort by age, and a later row for an example takes the place of an earlier one.
"""

import heapq
import itertools
import json
import os
import uuid
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..files import check_format, parse, write_atomically, writing
from ..messages import warn

FORMAT, VERSION = "qnorm-cuda journal", 1

Row = dict[str, Any]  # one example's results, with its "index"


class Journal:
    def __init__(self, folder: Path) -> None:
        age = len(list(folder.glob("*.jsonl")))
        self.folder, self._own = folder, folder / f"{age:08}-{uuid.uuid4().hex}.jsonl"

    def rows(self) -> Iterator[Row]:
        """In order of index, each example once, with one batch of each file in memory."""
        by_index = itemgetter("index")
        merged = heapq.merge(*map(_read, sorted(self.folder.glob("*.jsonl"))), key=by_index)
        return (list(same)[-1] for _, same in itertools.groupby(merged, by_index))

    def columns(self) -> dict[str, Tensor]:
        """All the rows at once, as float64, int64 or bool tensors whose first dimension is N."""
        rows = list(self.rows())
        names = rows[0] if rows else ()
        return {name: torch.from_numpy(np.array([row[name] for row in rows])) for name in names}

    def append(self, rows: list[Row]) -> None:
        """Returns once the batch is on the disk."""
        with writing(self._own):
            if not self._own.exists():
                self.folder.mkdir(parents=True, exist_ok=True)
                write_atomically(self._own, _line({"format": FORMAT, "version": VERSION}))
            with self._own.open("ab") as file:
                file.write(_line(rows))
                file.flush()
                os.fsync(file.fileno())


def _line(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def _read(path: Path) -> Iterator[Row]:
    for number, line in enumerate(_whole_lines(path), start=1):
        try:
            document = parse(line)
        except ValueError:
            warn(f"Line {number} of {path} is damaged, so its examples count as not yet done.")
            continue
        if number == 1:
            check_format(document, FORMAT, VERSION, path)
        else:
            yield from document


def _whole_lines(path: Path) -> Iterator[bytes]:
    """Holds no file open, since many ranks and restarts can leave more files than may be."""
    offset = 0
    while True:
        with path.open("rb") as file:
            file.seek(offset)
            line = file.readline()
        if not line.endswith(b"\n"):
            return
        offset += len(line)
        yield line
