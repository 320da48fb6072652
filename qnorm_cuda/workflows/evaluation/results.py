"""results.json, which stores an evaluation, and sweep.json, which lists a sweep's folders."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...files import read_json, write_json
from ...messages import UsageError, warn
from . import examples_csv
from .evaluation import Evaluation
from .summary import Mean, Risk, tabulate
from .table import MEANS

FORMAT, VERSION, RESULTS = "qnorm-cuda results", 3, "results.json"
SWEEP_FORMAT, SWEEP_VERSION, SWEEP = "qnorm-cuda sweep", 1, "sweep.json"
PLAIN = (
    *("name", "data", "labels", "count", "flagged", "skipped", "notes", "warnings"),
    *("settings", "versions"),
)
KEYED = ("risks", "others")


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
        raise UsageError(
            f"{path} is damaged ({error!r}): run its evaluation again, which will rewrite it"
        ) from error
    table = path.with_name(examples_csv.FILE)
    return _with_examples(found, table) if path.name == RESULTS and table.exists() else found


def _with_examples(evaluation: Evaluation, table: Path) -> Evaluation:
    columns = {k: v for k, v in examples_csv.COLUMNS.items() if evaluation.z or k != "flagged"}
    try:
        found = tabulate(examples_csv.read_examples(table, list(evaluation.z)), columns)
        if found["count"] != evaluation.count:
            raise ValueError(f"it has {found['count']} examples of {evaluation.count}")
    except examples_csv.DAMAGE as error:
        warn(
            f"{table} is damaged or was edited ({error!r}), so only the means were read: run its "
            "evaluation again, which will rewrite it."
        )
        return evaluation
    return replace(evaluation, examples=found["examples"], example_names=found["example_names"])


def write_sweep(members: list[str], folder: Path) -> None:
    write_json(folder / SWEEP, {"format": SWEEP_FORMAT, "version": SWEEP_VERSION, "runs": members})


def read_sweep(folder: Path) -> list[Evaluation]:
    members = read_json(folder / SWEEP, SWEEP_FORMAT, SWEEP_VERSION).get("runs")
    if not members or not isinstance(members, list):
        raise UsageError(f"{folder / SWEEP} is damaged: run its sweep again, which will rewrite it")
    return [read_results(folder / Path(str(member)).name / RESULTS) for member in members]
