"""Measuring every example of a data set: shared among ranks, saved as it goes, and resumable.

The batches are fixed by the batch size alone. An example therefore has the same neighbours, and so
the same rounding, however many ranks there are and wherever a run was stopped.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ..api import progress_bar
from .journal import Journal, Row
from .ranks import Ranks


def sweep_indices(
    work: Callable[[list[Row]], list[Row]],
    indices: Iterable[int],
    folder: Path,
    ranks: Ranks,
    *,
    batch_size: int,
    progress: str | None = None,
    is_done: Callable[[Row], bool] = lambda row: len(row) > 1,
) -> Journal:
    """Has `work` finish the rows of each batch that are not done. A new row has only its index.

    Every rank calls it, and gets the whole journal. The caller claims a folder at or above
    `folder`. `progress` is the label of a progress bar. `indices` rise. They may be endless, in
    which case `work` returns no rows past the data's end.
    """
    journal = Journal(folder)

    def share() -> Iterator[list[Row]]:
        rows = _rows_at(indices, journal.rows())
        batches = iter(lambda: list(itertools.islice(rows, batch_size)), [])
        return itertools.islice(batches, ranks.rank, None, ranks.size)

    total, initial, batches = None, 0, share()
    if isinstance(indices, Sequence):
        done = [is_done(row) for batch in share() for row in batch]
        total, initial = len(done), sum(done)
    ranks.barrier()
    label = progress if ranks.size == 1 else f"{progress} (rank 0 of {ranks.size})"
    look = {"desc": label, "unit": " examples", "disable": progress is None or not ranks.is_first}
    with progress_bar(total=total, initial=initial, **look) as bar:
        for pending in filter(None, ([r for r in batch if not is_done(r)] for batch in batches)):
            if not (rows := work(pending)):
                break
            journal.append(sorted(rows, key=lambda row: row["index"]))
            bar.update(len(rows))
    ranks.barrier()
    return journal


def fill(rows: list[Row], columns: Mapping[str, Any]) -> list[Row]:
    """Gives each row its entry of every column."""
    for name, column in columns.items():
        values = column.tolist() if isinstance(column, Tensor) else column
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def _rows_at(indices: Iterable[int], stored: Iterator[Row]) -> Iterator[Row]:
    row = next(stored, None)
    for index in indices:
        while row and row["index"] < index:
            row = next(stored, None)
        yield row if row and row["index"] == index else {"index": index}
