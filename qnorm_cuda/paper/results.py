"""An experiment's finished cells, averaged over seeds and set beside the paper's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..messages import UsageError
from .cells import read_cell, read_subject, subject_folder
from .departures import departures
from .experiments import Column, Experiment
from .published import Published, published_cells
from .scale import Scale


class Entry(NamedTuple):
    row: str
    column: Column
    mean: float
    sd: float | None  # over the seeds
    seeds: int
    images: int
    sampling_error: float | None  # of a mean over so many images; the seeds share them
    flagged: float | None  # the share of images
    published: Published | None

    @property
    def difference(self) -> float | None:
        return self.published and self.mean - self.published.mean


@dataclass(frozen=True)
class Results:
    experiment: Experiment  # as it was scaled
    entries: list[Entry]
    departures: list[str]

    @property
    def stem(self) -> str:
        return self.experiment.name.replace(" ", "")

    @property
    def title(self) -> str:
        return f"{self.experiment.name.capitalize()}. {self.experiment.caption}"

    def parts(self) -> dict[str, list[Entry]]:
        parts: dict[str, list[Entry]] = {}
        for entry in self.entries:
            parts.setdefault(entry.column.part, []).append(entry)
        return parts


def gather(full: Experiment, scale: Scale, run: Path) -> Results:
    """Of each row, the seeds that have every cell, whichever command or machine made them."""
    experiment, entries, subjects = scale.shrink(full), [], {}
    for row, recipe in experiment.rows.items():
        folders = (subject_folder(run, recipe, seed) for seed in range(experiment.seeds))
        if done := [f for f in folders if all(read_cell(f, m) for m in experiment.measures)]:
            subjects[row] = [read_subject(folder) for folder in done]
            entries += [entry(experiment, row, column, done) for column in experiment.columns]
    if not entries:
        raise UsageError(
            f"{run} has no finished row of {full.name} at this size: give the same --quick, "
            "--effort and limits as the runs had"
        )
    return Results(experiment, entries, departures(full, experiment, subjects))


def entry(experiment: Experiment, row: str, column: Column, subjects: list[Path]) -> Entry:
    figure = column.figure
    cells = [
        max(
            filter(None, (read_cell(subject, measure) for measure in column.measures)),
            key=lambda cell: cell["means"][figure],
        )
        for subject in subjects
    ]
    means = np.array([cell["means"][figure] for cell in cells])

    def mean_of(values: list[Any]) -> float | None:
        return None if None in values else float(np.mean(values))

    return Entry(
        row,
        column,
        mean=float(means.mean()),
        sd=float(means.std(ddof=1)) if len(means) > 1 else None,
        seeds=len(cells),
        images=cells[0]["images"],
        sampling_error=mean_of([cell["errors"][figure] for cell in cells]),
        flagged=mean_of([cell["means"].get(f"{figure} flagged") for cell in cells]),
        published=published_cells().get((experiment.number, row, column.published)),
    )
