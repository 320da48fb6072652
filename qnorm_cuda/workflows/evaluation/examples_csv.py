"""examples.csv: a row for each example and q. Later releases only ever add columns at the end."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ...files import replacing
from ...zoo.class_names import Classes
from ..journal import Row
from .summary import COLUMNS, RISK_COLUMNS

FILE = "examples.csv"
HEADINGS = (
    *("index", "name", "q", "log_value", "value", "stderr", "flags"),
    *("label", "label_name", "predicted", "predicted_name", "clean_loss", "random_accuracy"),
    *("worst_loss", "worst_predicted", "worst_predicted_name", "robust"),
    *RISK_COLUMNS,
)
# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
ESCAPED = re.compile(FORMULA.pattern.replace("(?=", "'(?="))
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, csv.Error)


def as_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from reading a name as a formula."""
    return FORMULA.sub(r"\1'", text)


def write_examples(
    rows: Iterable[Row], powers: tuple[float, ...], classes: Classes | None, folder: Path
) -> None:
    with replacing(folder / FILE) as file:
        text = codecs.getwriter("utf-8")(file)
        writer = csv.DictWriter(text, HEADINGS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for row in rows:
            if "skipped" not in row:
                writer.writerows(_lines(row, powers, classes))


def read_examples(path: Path, powers: tuple[float, ...]) -> Iterator[Row]:
    """The rows that were written, with the columns that a summary needs."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for _, group in itertools.groupby(csv.DictReader(file), lambda line: line["index"]):
            lines = list(group)
            if [float(line["q"]) for line in lines] != [float(f"{q:.9g}") for q in powers]:
                raise ValueError("its rows are not in their first order")
            first = lines[0]
            row: Row = {name: _number(first[name]) for name in COLUMNS if first.get(name)}
            row |= {key: [_number(line[key]) for line in lines] for key in ("log_value", "stderr")}
            flags = [line["flags"].split() for line in lines]
            yield row | {"name": ESCAPED.sub(r"\1", first["name"]), "flags": flags}


def _number(text: str) -> float:
    """Nine digits give a float32 back exactly."""
    with np.errstate(over="ignore"):
        single = float(np.float32(text))
    return single if f"{single:.9g}" == text else float(text)


def _lines(row: Row, powers: tuple[float, ...], classes: Classes | None) -> Iterable[Row]:
    shared = {k: int(v) if isinstance(v, bool) else v for k, v in row.items()}
    shared["name"] = as_cell(row["name"])
    for column in ("label", "predicted", "worst_predicted"):
        if classes is not None and column in row:
            shared[f"{column}_name"] = as_cell(classes.name(row[column]))
    for q, log_value, stderr, flags in zip(
        powers, row["log_value"], row["stderr"], row["flags"], strict=True
    ):
        own = {"q": q, "log_value": log_value, "value": np.exp(log_value), "stderr": stderr}
        line = shared | own | {"flags": " ".join(flags)}
        yield {name: f"{v:.9g}" if isinstance(v, float) else v for name, v in line.items()}
