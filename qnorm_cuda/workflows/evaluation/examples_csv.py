"""examples.csv: a row for each example and q. Later releases only ever add columns at the end."""

import codecs
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...files import replacing
from ..journal import Row
from .measurements import KINDS
from .summary import Summary, flags_of

FILE = "examples.csv"
COLUMNS = {name: dtype for kind in KINDS for name, dtype in kind.columns.items()}
RELEASED = (
    *("index", "name", "q", "log_value", "value", "stderr", "flags"),
    *("label", "label_name", "predicted", "predicted_name", "clean_loss", "random_accuracy"),
    *("worst_loss", "worst_predicted", "worst_predicted_name", "robust"),
    *("failure_probability", "failure_log_value", "failure_stderr", "failure_upper_bound"),
    *("failure_flagged", "no_failure", "cvar", "cvar_stderr", "cvar_flagged"),
)
HEADINGS = [name for name in dict.fromkeys([*RELEASED, *COLUMNS]) if name != "flagged"]
# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
ESCAPED = re.compile(FORMULA.pattern.replace("(?=", "'(?="))
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, csv.Error)


def as_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from reading a name as a formula."""
    return FORMULA.sub(r"\1'", text)


def write_examples(
    run: Summary, rows: Iterable[Row], class_name: Callable[[int], str], folder: Path
) -> None:
    with replacing(folder / FILE) as file:
        text = codecs.getwriter("utf-8")(file)
        writer = csv.DictWriter(text, HEADINGS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for row in (row for row in rows if "skipped" not in row):
            # A row may also hold a part of a measurement that was not finished.
            cells = {name: row[name] for name in run.examples.keys() & row.keys()}
            cells |= {"name": as_cell(row["name"]), "worst_predicted": row.get("worst_predicted")}
            for column in ("label", "predicted", "worst_predicted"):
                if cells.get(column) is not None:
                    cells[f"{column}_name"] = as_cell(class_name(cells[column]))
            for number, q in enumerate(run.z or [None]):
                line = {k: v[number] if isinstance(v, list) else v for k, v in cells.items()}
                line |= {"q": q, "value": np.exp(line["log_value"])} if q else {}
                line["flags"] = " ".join(flags_of(row, bool(q))[number])
                writer.writerow({name: _text(value) for name, value in line.items()})


def read_examples(path: Path, powers: list[float]) -> Iterator[Row]:
    """The rows that were written, with the columns that an evaluation keeps."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for _, group in itertools.groupby(csv.DictReader(file), lambda line: line["index"]):
            first, *_ = lines = list(group)
            if [float(line["q"]) for line in lines if powers] != [float(_text(q)) for q in powers]:
                raise ValueError("its rows are not in their first order")
            row: Row = {key: _number(first[key]) for key in ("index", *COLUMNS) if first.get(key)}
            for key in {"log_value", "stderr"} & row.keys():
                row[key] = [_number(line[key]) for line in lines]
            flags = [line["flags"].split() for line in lines]
            yield row | {"name": ESCAPED.sub(r"\1", first["name"]), "flags": flags}


def _text(value: Any) -> Any:
    return f"{value:.9g}" if isinstance(value, float | bool) else value


def _number(text: str) -> float:
    """Nine digits give a float32 back exactly."""
    with np.errstate(over="ignore"):
        single = float(np.float32(text))
    return single if f"{single:.9g}" == text else float(text)
