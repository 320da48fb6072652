"""results.json, which stores an evaluation."""

import math
from pathlib import Path
from typing import Any

from ...files import read_json, write_json
from ...messages import UsageError
from .evaluation import Evaluation
from .summary import Mean

FORMAT, VERSION, RESULTS = "qnorm-cuda results", 1, "results.json"
MEANS = ("clean_loss", "clean_accuracy", "random_accuracy", "adversarial_loss", "robust_accuracy")
PLAIN = (
    *("name", "data", "labels", "count", "flagged", "skipped", "notes", "warnings"),
    *("settings", "versions"),
)


def write_results(evaluation: Evaluation, folder: Path) -> None:
    def stored(mean: Mean) -> dict[str, Any]:  # JSON has no inf or NaN
        return {
            k: v if v is None or math.isfinite(v) else str(v) for k, v in mean._asdict().items()
        }

    plain = {name: getattr(evaluation, name) for name in PLAIN}
    means = {name: stored(getattr(evaluation, name)) for name in MEANS}
    z = [{"q": q, **stored(mean), "flags": evaluation.flags[q]} for q, mean in evaluation.z.items()]
    write_json(folder / RESULTS, {"format": FORMAT, "version": VERSION, **plain, **means, "z": z})


def read_results(path: Path) -> Evaluation:
    """From results.json or its folder, without the figures for each example."""

    def mean(stored: dict[str, Any]) -> Mean:
        value, *errors = (stored[name] for name in Mean._fields)
        return Mean(float(value), *(error and float(error) for error in errors))

    path = path / RESULTS if path.is_dir() else path
    if not path.exists():
        raise UsageError(f"there is no {path}: name the --out folder of a finished evaluation")
    document = read_json(path, FORMAT, VERSION)
    try:
        fields = {name: document[name] for name in PLAIN}
        fields |= {name: mean(document[name]) for name in MEANS}
        z = {entry["q"]: mean(entry) for entry in document["z"]}
        return Evaluation(**fields, z=z, flags={e["q"]: e["flags"] for e in document["z"]})
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged ({error!r}): run its evaluation again, which will rewrite it"
        ) from error
