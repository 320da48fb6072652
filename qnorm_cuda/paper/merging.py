"""Taking in the work of another machine."""

from pathlib import Path

from ..files import read_json, write_atomically, write_json, writing
from ..messages import UsageError, warn
from ..workflows.folders import SETTINGS, claim_folder, require_same
from ..workflows.training.run import METRICS, MODEL
from .cells import CELL, RUN, SUBJECT, model_folder, read_subject


def merge(source: Path, run: Path) -> int:
    """Copies in the cells that `run` lacks, with their models, and counts the cells."""
    if not (source / SETTINGS).exists():
        raise UsageError(f"{source} is not the --out folder of a run of reproduce")
    read_json(source / SETTINGS, *RUN)
    subjects = sorted(path.parent for path in source.glob(f"cells/*/{SETTINGS}"))
    return sum(merge_subject(theirs, run / "cells" / theirs.name) for theirs in subjects)


def merge_subject(theirs: Path, ours: Path) -> int:
    described = read_subject(theirs)
    if (ours / SETTINGS).exists():
        own = read_subject(ours)
        require_same(own, described | {"weights": own["weights"]}, ours)
        if own["weights"] != described["weights"]:
            warn(f"{theirs} is left out: {ours} has the same settings, but other weights.")
            return 0
    cells = [path for path in sorted(theirs.glob("*.json")) if path.name != SETTINGS]
    missing = [path for path in cells if not (ours / path.name).exists()]
    with claim_folder(ours, *SUBJECT, described):
        copy_model(model_folder(theirs), model_folder(ours))
        for path in missing:
            write_json(ours / path.name, read_json(path, *CELL))
    return len(missing)


def copy_model(theirs: Path, ours: Path) -> None:
    """So that later cells are measured on the same weights."""
    if (theirs / MODEL).exists() and not (ours / SETTINGS).exists():
        with writing(ours):
            ours.mkdir(parents=True, exist_ok=True)
            for name in (MODEL, METRICS, SETTINGS):
                write_atomically(ours / name, (theirs / name).read_bytes())
