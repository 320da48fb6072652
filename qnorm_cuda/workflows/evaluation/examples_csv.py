"""examples.csv: a row for each example and q. Later releases only ever add columns at the end."""

import codecs
import csv
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ...files import replacing
from ...zoo.class_names import Classes
from ..journal import Row

FILE = "examples.csv"
HEADINGS = (
    *("index", "name", "q", "log_value", "value", "stderr", "flags"),
    *("label", "label_name", "predicted", "predicted_name", "clean_loss", "random_accuracy"),
    *("worst_loss", "worst_predicted", "worst_predicted_name", "robust"),
)
# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def as_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from reading a name as a formula."""
    return FORMULA.sub(r"\1'", text)


def write_examples(
    rows: Iterable[Row], powers: tuple[float, ...], classes: Classes, folder: Path
) -> None:
    with replacing(folder / FILE) as file:
        text = codecs.getwriter("utf-8")(file)
        writer = csv.DictWriter(text, HEADINGS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for row in rows:
            if "skipped" not in row:
                writer.writerows(_lines(row, powers, classes))


def _lines(row: Row, powers: tuple[float, ...], classes: Classes) -> Iterable[Row]:
    shared = row | {"name": as_cell(row["name"]), "robust": int(row["robust"])}
    for column in ("label", "predicted", "worst_predicted"):
        shared[f"{column}_name"] = as_cell(classes.name(row[column]))
    for q, log_value, stderr, flags in zip(
        powers, row["log_value"], row["stderr"], row["flags"], strict=True
    ):
        own = {"q": q, "log_value": log_value, "value": np.exp(log_value), "stderr": stderr}
        line = shared | own | {"flags": " ".join(flags)}
        yield {name: f"{v:.9g}" if isinstance(v, float) else v for name, v in line.items()}
