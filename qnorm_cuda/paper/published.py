"""The paper's own cells."""

import csv
import functools
from importlib import resources
from typing import NamedTuple


class Published(NamedTuple):
    mean: float
    sd: float | None


@functools.cache
def published_cells() -> dict[tuple[int, str, str], Published]:
    """By table, row and column."""
    lines = resources.files(__package__).joinpath("published.csv").read_text("utf-8").splitlines()
    cells = {}
    for record in csv.DictReader(line for line in lines if not line.startswith("#")):
        table, row = int(record.pop("table")), record.pop("row")
        for column, text in record.items():
            if text:
                mean, _, sd = text.partition("±")
                cells[table, row, column] = Published(float(mean), float(sd) if sd else None)
    return cells
