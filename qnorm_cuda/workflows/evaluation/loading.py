"""`load` and `compare`: results by their paths."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...api import read_archive
from ...files import PathLike, read_json
from ...messages import UsageError, warn
from ...zoo.examples import printable
from .comparison import Comparison
from .differences import titles, unlike
from .evaluation import Evaluation
from .results import RESULTS, read_results
from .table import figures_of

# The file that lists a sweep's subfolders.
SWEEP_FORMAT, SWEEP_VERSION, SWEEP = "qnorm-cuda sweep", 1, "sweep.json"


def load(path: PathLike) -> Any:
    """What a result's `save` wrote, or the result in a folder of `evaluate`.

    No code in the file is run. Tensors are on the CPU, and a function among the settings, such as
    a loss, is only its name.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UsageError(f"there is no {path}: name a saved result, or a finished evaluation")
    if (listing := path / SWEEP).is_file():
        members = read_json(listing, SWEEP_FORMAT, SWEEP_VERSION).get("runs")
        if not members or not isinstance(members, list):
            raise UsageError(f"{listing} is damaged: run its sweep again, which will rewrite it")
        return Comparison([read_results(path / Path(str(m)).name / RESULTS) for m in members])
    if path.is_file():
        with path.open("rb") as file:
            if file.read(1) != b"{":
                return read_archive(path)
    return read_results(path)


def compare(
    *runs: Any, columns: Sequence[str] | None = None, intervals: bool | None = None
) -> Comparison:
    """Puts evaluations side by side, and warns if they did not measure the same thing.

    Each of `runs` is an `Evaluation`, a sweep's `Comparison`, the path of either, a list of
    those, or a dict that gives them new names.

    Args:
        columns: The figures for the table, such as "robust_accuracy" or "Z_100". It then has one
            row for each model, with a column for each figure and size of the noise.
        intervals: Whether each figure shows its 95% interval, as it does by default with `columns`.
    """
    found = [pair for number, run in enumerate(runs, 1) for pair in _flatten(run, str(number))]
    if not found:
        raise UsageError("there is nothing to compare: give evaluations, or their folders")
    evaluations = _with_distinct_names(found)
    for text in unlike(evaluations):
        warn(text)
    columns = [columns] if isinstance(columns, str) else list(columns or ())
    known = dict.fromkeys(key for run in evaluations for key in figures_of(run))
    for key in (key for key in columns if key not in known):
        raise UsageError(f"no run has the figure {key!r}: they have {', '.join(known)}")
    return Comparison(evaluations, columns, bool(columns) if intervals is None else intervals)


def _flatten(given: Any, source: str) -> Iterator[tuple[Evaluation, str]]:
    """Each evaluation, with its path or its place among the arguments."""
    if isinstance(given, str | os.PathLike):
        yield from _flatten(load(given), printable(str(given)))
    elif isinstance(given, Evaluation | Comparison):
        yield from ((run, source) for run in (given if isinstance(given, Comparison) else [given]))
    elif isinstance(given, Mapping):
        for name, part in given.items():
            for run, place in _flatten(part, source):
                yield replace(run, name=printable(str(name))), place
    elif isinstance(given, Iterable) and not hasattr(given, "shape"):
        for number, part in enumerate(given, 1):
            yield from _flatten(part, f"{source}.{number}".removeprefix("1."))
    else:
        raise UsageError(
            f"compare takes what `evaluate` returns, or its folder, got {type(given).__name__}"
        )


def _with_distinct_names(found: list[tuple[Evaluation, str]]) -> list[Evaluation]:
    """Models that share a name get the source of their first run, and so do repeated runs."""
    models: dict[str, dict[Any, str]] = {}
    for run, source in found:
        models.setdefault(run.name, {}).setdefault(run.settings.get("model_checksum"), source)
    runs = []
    for run, _ in found:
        first = models[run.name][run.settings.get("model_checksum")]
        runs.append(
            replace(run, name=f"{run.name} ({first})") if len(models[run.name]) > 1 else run
        )
    uses = Counter(names := titles(runs))
    return [
        replace(given, name=f"{given.name} ({source})") if uses[name] > 1 else run
        for run, name, (given, source) in zip(runs, names, found, strict=True)
    ]
