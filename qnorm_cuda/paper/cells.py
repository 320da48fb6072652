"""Finished measures on disk: a folder for each trained model, and in it a file for each measure."""

import math
from pathlib import Path
from typing import Any

from torch import Tensor

from ..files import read_json, write_atomically, write_json, writing
from ..messages import UsageError, warn
from ..workflows.folders import ENVELOPE, SETTINGS, claim_folder, require_same
from ..workflows.training.run import METRICS, MODEL
from .measures import Measure

RUN = "qnorm-cuda reproduction", 3
SUBJECT = "qnorm-cuda measured model", 1
CELL = "qnorm-cuda cell", 1


class Subject:
    """One model in a run's folder, with a name like mnist-pgd-seed0."""

    def __init__(self, run: Path, name: str) -> None:
        self.folder, self.training_folder = run / "cells" / name, run / "models" / name

    def description(self) -> dict[str, Any]:
        """What it was trained with or loaded from, and its test set. Empty until it is measured."""
        path = self.folder / SETTINGS
        stored = read_json(path, *SUBJECT) if path.exists() else {}
        return {name: value for name, value in stored.items() if name not in ENVELOPE}

    def missing(self, measures: list[Measure]) -> list[Measure]:
        return [m for m in measures if not (self.folder / f"{m.name}.json").exists()]

    def read(self, measure: Measure) -> dict[str, Any]:
        return read_json(self.folder / f"{measure.name}.json", *CELL)

    def write(self, measure: Measure, figures: dict[str, Tensor]) -> None:
        """Each figure's mean over the images, and that mean's standard error."""
        images = len(figures.pop("index"))
        cell = dict(zip(ENVELOPE, CELL, strict=True)) | {"images": images}
        cell["means"] = {name: each.double().mean().item() for name, each in figures.items()}
        cell["errors"] = {
            name: each.double().std().item() / math.sqrt(images) if images > 1 else None
            for name, each in figures.items()
        }
        write_json(self.folder / f"{measure.name}.json", cell)

    def take_in(self, other: "Subject") -> int:
        """Copies the cells that this lacks, and counts them."""
        theirs = other.description()
        if ours := self.description():
            require_same(ours, theirs | {"weights": ours["weights"]}, self.folder)
            if ours["weights"] != theirs["weights"]:
                warn(f"{other.folder} is left out: it has the same settings, but other weights.")
                return 0
        with claim_folder(self.folder, *SUBJECT, theirs):
            # The model comes too, so that later cells are measured on the same weights.
            source, target = other.training_folder, self.training_folder
            if (source / MODEL).exists() and not (target / SETTINGS).exists():
                with writing(target):
                    target.mkdir(parents=True, exist_ok=True)
                    for name in (MODEL, METRICS, SETTINGS):
                        write_atomically(target / name, (source / name).read_bytes())
            new = [p for p in other.folder.glob("*.json") if not (self.folder / p.name).exists()]
            for path in new:
                write_json(self.folder / path.name, read_json(path, *CELL))
        return len(new)


def merge(source: Path, run: Path) -> int:
    """Takes in another machine's run, and counts the new cells."""
    if not (source / SETTINGS).exists():
        raise UsageError(f"{source} is not the --out folder of a run of reproduce")
    read_json(source / SETTINGS, *RUN)
    names = sorted(path.parent.name for path in source.glob(f"cells/*/{SETTINGS}"))
    return sum(Subject(run, name).take_in(Subject(source, name)) for name in names)
