"""An evaluation in its folder: the figures in results.json, and the examples in examples.csv."""

import codecs
import csv
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...files import read_json, replacing, write_json
from ...messages import UsageError, warn
from ..journal import Row
from .evaluation import Evaluation
from .measurements import COLUMNS
from .summary import Mean, Risk, flags_of, tabulate
from .table import MEANS

FORMAT, VERSION = "qnorm-cuda results", 3
RESULTS, EXAMPLES = "results.json", "examples.csv"
REWRITE = "run its evaluation again, which will rewrite it"
PLAIN = (
    *("name", "data", "labels", "count", "flagged", "skipped", "notes", "warnings"),
    *("settings", "versions"),
)
KEYED = ("risks", "others")
# The columns of examples.csv. Later releases only ever add to them, at the end.
RELEASED = (
    *("index", "name", "q", "log_value", "value", "stderr", "flags"),
    *("label", "label_name", "predicted", "predicted_name", "clean_loss", "random_accuracy"),
    *("worst_loss", "worst_predicted", "worst_predicted_name", "robust"),
    *("failure_probability", "failure_log_value", "failure_stderr", "failure_upper_bound"),
    *("failure_flagged", "no_failure", "cvar", "cvar_stderr", "cvar_flagged"),
)
HEADINGS = list(dict.fromkeys([*RELEASED, *COLUMNS]))
# Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
FORMULA = re.compile(r"""(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")
ESCAPED = re.compile(FORMULA.pattern.replace("(?=", "'(?="))
DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, csv.Error)


def as_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from reading a name as a formula."""
    return FORMULA.sub(r"\1'", text)


def write_results(run: Evaluation, folder: Path) -> None:
    def stored(mean: Mean | Risk) -> dict[str, Any]:  # JSON has no inf or NaN
        parts = mean._asdict().items()
        return {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in parts}

    document = {name: getattr(run, name) for name in (*PLAIN, "faults")}
    document |= {name: (mean := getattr(run, name)) and stored(mean) for name in MEANS}
    document |= {n: {k: stored(v) for k, v in (getattr(run, n) or {}).items()} for n in KEYED}
    document["z"] = [{"q": q, **stored(mean), "flags": run.flags[q]} for q, mean in run.z.items()]
    write_json(folder / RESULTS, {"format": FORMAT, "version": VERSION, **document})


def read_results(path: Path) -> Evaluation:
    """From results.json or its folder, with the figures in any examples.csv beside it."""

    def mean(stored: dict[str, Any]) -> Mean:
        value, *errors = (stored[name] for name in Mean._fields)
        return Mean(float(value), *(error and float(error) for error in errors))

    def risks(stored: dict[str, Any]) -> dict[str, Risk] | None:
        return {key: Risk(**risk | mean(risk)._asdict()) for key, risk in stored.items()} or None

    path = path / RESULTS if path.is_dir() else path
    if not path.exists():
        raise UsageError(f"there is no {path}: name the --out folder of a finished evaluation")
    document = read_json(path, FORMAT, VERSION)
    try:
        fields = {name: document[name] for name in PLAIN}
        fields["faults"] = document.get("faults")
        fields |= {name: mean(document[name]) for name in MEANS if document.get(name)}
        fields |= {name: risks(document.get(name, {})) for name in KEYED}
        z = {entry["q"]: mean(entry) for entry in document["z"]}
        found = Evaluation(**fields, z=z, flags={e["q"]: e["flags"] for e in document["z"]})
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}): {REWRITE}") from error
    table = path.with_name(EXAMPLES)
    if path.name != RESULTS or not table.exists():
        return found
    try:
        read = tabulate(_read_examples(table, list(z)), COLUMNS, list(z))
        if read["count"] != found.count:
            raise ValueError(f"it has {read['count']} examples of {found.count}")
    except DAMAGE as error:
        cause = f"{table} is damaged or was edited ({error!r})"
        warn(f"{cause}, so only the means were read: {REWRITE}.")
        return found
    return replace(found, examples=read["examples"], example_names=read["example_names"])


def write_examples(
    run: Evaluation, rows: Iterable[Row], class_name: Callable[[int], str], folder: Path
) -> None:
    """A line for each example and q."""
    with replacing(folder / EXAMPLES) as file:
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


def _read_examples(path: Path, powers: list[float]) -> Iterator[Row]:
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
