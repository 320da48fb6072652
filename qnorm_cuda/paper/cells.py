"""Finished measures on disk: a folder for each trained model, and in it a file for each measure."""

import math
from pathlib import Path
from typing import Any

from ..files import read_json, write_json
from ..workflows.folders import ENVELOPE, SETTINGS
from ..workflows.journal import Journal
from .measures import Measure

RUN = "qnorm-cuda reproduction", 3
SUBJECT = "qnorm-cuda measured model", 1
CELL = "qnorm-cuda cell", 1

Cell = dict[str, Any]


def subject_folder(run: Path, recipe: str, seed: int) -> Path:
    return run / "cells" / f"{recipe}-seed{seed}"


def model_folder(subject: Path) -> Path:
    return subject.parents[1] / "models" / subject.name


def cell_path(subject: Path, measure: Measure) -> Path:
    return subject / f"{measure.name}.json"


def write_cell(path: Path, journal: Journal) -> None:
    """Each figure's mean over the images, and that mean's standard error."""
    columns = journal.columns()
    images = len(columns.pop("index"))
    cell = dict(zip(ENVELOPE, CELL, strict=True)) | {
        "images": images,
        "means": {name: values.double().mean().item() for name, values in columns.items()},
        "errors": {
            name: values.double().std().item() / math.sqrt(images) if images > 1 else None
            for name, values in columns.items()
        },
    }
    write_json(path, cell)


def read_cell(subject: Path, measure: Measure) -> Cell | None:
    path = cell_path(subject, measure)
    return read_json(path, *CELL) if path.exists() else None


def read_subject(subject: Path) -> dict[str, Any]:
    """What the model was trained with or loaded from, and which test set it was measured on."""
    stored = read_json(subject / SETTINGS, *SUBJECT)
    return {name: value for name, value in stored.items() if name not in ENVELOPE}
