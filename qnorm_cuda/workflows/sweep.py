"""Measuring every example of a data set: shared among ranks, saved as it goes, and resumable.

The batches are fixed by the batch size alone. An example therefore has the same neighbours, and so
the same rounding, however many ranks there are and wherever a run was stopped.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from ..messages import require_whole
from .journal import Journal, Row
from .ranks import Ranks

Columns = Mapping[str, Tensor | Sequence[Any]]  # each has an entry for each example


def sweep_indices(
    work: Callable[[list[int]], list[Row]],
    indices: Iterable[int],
    folder: Path,
    ranks: Ranks,
    *,
    batch_size: int,
    progress: str | None = None,
) -> Journal:
    """Calls `work`, which returns a row for each index, on each batch that the journal lacks.

    Every rank calls it, and gets the whole journal. The caller claims a folder at or above
    `folder`, so that it holds one measurement only. `progress` is the label of a progress bar.
    `indices` rise. They may be endless, in which case `work` returns no rows past the data's end.
    """
    require_whole("batch_size", batch_size, 1)
    journal = Journal(folder)
    done = _finished(journal)
    ranks.barrier()

    def share() -> Iterator[list[int]]:
        return itertools.islice(_batches(indices, batch_size), ranks.rank, None, ranks.size)

    def pending(batch: list[int]) -> list[int]:
        return [index for index in batch if index >= len(done) or not done[index]]

    total, initial = None, 0
    if isinstance(indices, Sequence):
        total = sum(map(len, share()))
        initial = total - sum(len(pending(batch)) for batch in share())
    label = progress if ranks.size == 1 else f"{progress} (rank 0 of {ranks.size})"
    hidden = progress is None or not ranks.is_first
    with tqdm(desc=label, total=total, initial=initial, unit=" examples", disable=hidden) as bar:
        for batch in filter(None, map(pending, share())):
            if not (rows := work(batch)):
                break
            journal.append(sorted(rows, key=lambda row: row["index"]))
            bar.update(len(rows))
    ranks.barrier()
    return journal


def to_rows(indices: list[int], columns: Columns) -> list[Row]:
    lists = [c.tolist() if isinstance(c, Tensor) else c for c in columns.values()]
    names = ["index", *columns]
    return [dict(zip(names, row, strict=True)) for row in zip(indices, *lists, strict=True)]


def _batches(indices: Iterable[int], size: int) -> Iterator[list[int]]:
    remaining = iter(indices)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def _finished(journal: Journal) -> bytearray:
    """A byte for each index up to the last that is done."""
    done = bytearray()
    for row in journal.rows():
        done += bytes(row["index"] - len(done)) + b"\x01"
    return done
