"""An experiment's finished cells, averaged over seeds and set beside the paper's."""

import csv
import functools
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..messages import UsageError
from .cells import Subject
from .departures import departures
from .experiments import AS_PUBLISHED, Column, Experiment


class Entry(NamedTuple):
    """A cell of a table or a point of a figure, as a row of the CSV file."""

    part: str
    row: str
    column: str
    iterations: int | None
    mean: float
    sd: float | None  # over the seeds
    published: float | None
    published_sd: float | None
    difference: float | None
    seeds: int
    images: int
    sampling_error: float | None  # of a mean over so many images; the seeds share them
    flagged: float | None  # the share of images
    attack: str | None  # which gave `mean`
    published_attack: str | None


@functools.cache
def published_cells() -> dict[tuple[int, str, str], tuple[float, float | None]]:
    """The paper's mean and any sd, by table, row and column."""
    lines = resources.files(__package__).joinpath("published.csv").read_text("utf-8").splitlines()
    cells = {}
    for record in csv.DictReader(line for line in lines if not line.startswith("#")):
        table, row = int(record.pop("table")), record.pop("row")
        for column, text in record.items():
            if text:
                mean, _, sd = text.partition("±")
                cells[table, row, column] = float(mean), float(sd) if sd else None
    return cells


def gather(full: Experiment, small: Experiment, run: Path) -> tuple[list[Entry], list[str]]:
    """The entries, and their departures from the paper.

    A row has the seeds that have every cell, whichever command or machine made them.
    """
    entries, models = [], {}
    for row, recipe in small.rows.items():
        subjects = (Subject(run, f"{recipe}-seed{seed}") for seed in range(small.seeds))
        if done := [subject for subject in subjects if not subject.missing(small.measures)]:
            models[row] = [subject.description() for subject in done]
            entries += [_entry(small, row, column, done) for column in small.columns]
    if not entries:
        raise UsageError(
            f"{run} has no finished row of {full.name} at this size: give the same --quick, "
            "--effort and limits as the runs had"
        )
    return entries, departures(full, small, models)


def _entry(experiment: Experiment, row: str, column: Column, subjects: list[Subject]) -> Entry:
    figure, number = column.figure, int(experiment.name.split()[1])
    cells = [max(map(s.read, column.measures), key=lambda c: c["means"][figure]) for s in subjects]
    means = np.array([cell["means"][figure] for cell in cells])
    published, published_sd = published_cells().get((number, row, column.published), (None, None))
    as_published = {c.published: c for c in experiment.columns if c.part == AS_PUBLISHED}

    def mean_of(values: list[Any]) -> float | None:
        return None if None in values else float(np.mean(values))

    return Entry(
        part=column.part,
        row=row,
        column=column.title,
        iterations=column.iterations or None,
        mean=float(means.mean()),
        sd=float(means.std(ddof=1)) if len(means) > 1 else None,
        published=published,
        published_sd=published_sd,
        difference=published and float(means.mean()) - published,
        seeds=len(cells),
        images=cells[0]["images"],
        sampling_error=mean_of([cell["errors"][figure] for cell in cells]),
        flagged=mean_of([cell["means"].get(f"{figure} flagged") for cell in cells]),
        attack=column.measures[0].attacker,
        published_attack=as_published.get(column.published, column).measures[0].attacker,
    )
