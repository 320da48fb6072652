"""The work that an experiment still needs: a model to train or load, and its missing cells."""

import functools
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..api import GraphChoice, Options, read_graphs
from ..messages import UsageError
from ..workflows.folders import SETTINGS, require_same
from ..workflows.journal import Row
from ..workflows.ranks import Ranks
from ..workflows.sweep import fill, sweep_indices
from ..workflows.training.data import split
from ..workflows.training.run import MODEL, train
from ..workflows.training.settings import Settings
from ..workflows.training.trainer import make_network
from ..zoo.checkpoints import load_network, weights_checksum
from ..zoo.datasets import SHAPES, Images
from ..zoo.networks import place
from .cells import SUBJECT, cell_path, model_folder, read_subject, subject_folder, write_cell
from .measures import Measure
from .scale import TEST_IMAGES

BATCH_SIZE = 128
FIRST_TEST_LABELS = {"mnist": [7, 2, 1, 0, 4, 1, 4, 9], "cifar10": [3, 8, 8, 0, 6, 6, 1, 6]}


@dataclass(frozen=True)
class RowJob:
    run: Path
    recipe: str
    settings: Settings
    checkpoint: Path | None  # to load, in place of training
    measures: list[Measure]

    @property
    def folder(self) -> Path:
        return subject_folder(self.run, self.recipe, self.settings.seed)

    @property
    def training_folder(self) -> Path:
        return model_folder(self.folder)

    @property
    def missing(self) -> list[Measure]:
        return [m for m in self.measures if not cell_path(self.folder, m).exists()]

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        if self.checkpoint is None:
            return {"checkpoint": None} | asdict(self.settings)
        name = f"{self.checkpoint.parents[1].name}/{self.checkpoint.name}"
        return {
            "checkpoint": name,
            "weights": weights_checksum(self.checkpoint),
            "eps": self.settings.eps,
        }

    def require_same_model(self, test_set: Images | None = None) -> None:
        """Refuses cells that are of another model or test set."""
        if (self.folder / SETTINGS).exists():
            images = {} if test_set is None else {"test_images": test_set.fingerprint()}
            require_same(read_subject(self.folder), self.identity | images, self.folder)

    def check(self, test_set: Images | None = None) -> None:
        """Refuses, before any work, if it could not add to the cells that are there."""
        if not (self.folder / SETTINGS).exists():
            return
        self.require_same_model(test_set)
        if self.missing and not self.checkpoint and not (self.training_folder / MODEL).exists():
            raise UsageError(
                f"the cells in {self.folder} were measured on {self.training_folder / MODEL}, "
                "which is gone. Put it back, or remove those cells to train and measure a new model"
            )

    def passes(self, training_set: Images | None, test_set: Images) -> float:
        settings, available = self.settings, len(test_set.labels)
        total = sum(
            m.passes(settings) * min(m.images or available, available) for m in self.missing
        )
        if training_set is not None and not (self.training_folder / MODEL).exists():
            images = sum(len(part.labels) for part in split(settings, training_set, test_set)[:2])
            total += settings.epochs * images * settings.passes
        return total

    def do(
        self, training_set: Images | None, test_set: Images, ranks: Ranks, graphs: GraphChoice
    ) -> None:
        missing, weights = self.missing, self.checkpoint
        if weights is None:
            assert training_set is not None
            splits = split(self.settings, training_set, test_set)
            weights = train(self.settings, splits, self.training_folder, ranks, graphs=graphs)
        model, shared = place(load_network(weights), ranks.device), read_graphs(graphs) or False
        measured = {
            "weights": weights_checksum(weights),
            "test_images": test_set.fingerprint(),
            "original_images": is_original_test_set(self.settings.dataset, test_set),
        }

        def work(measure: Measure, rows: list[Row]) -> list[Row]:
            index = torch.tensor([row["index"] for row in rows], device="cpu")
            examples = test_set.take(index).to(ranks.device).examples()
            options: Options = {"index": index, "graphs": shared}
            return fill(rows, measure.run(model, self.settings, *examples, options))

        with ranks.claim(self.folder, *SUBJECT, self.identity | measured):
            for measure in missing:
                images = range(len(test_set.labels))[: measure.images]
                journal = sweep_indices(
                    functools.partial(work, measure),
                    images,
                    self.folder / measure.name,
                    ranks,
                    batch_size=min(BATCH_SIZE, math.ceil(len(images) / ranks.size)),
                    progress=measure.name,
                )
                ranks.on_first(
                    functools.partial(write_cell, cell_path(self.folder, measure), journal)
                )


def is_original_test_set(name: str, images: Images) -> bool:
    """Whether these are the makers' test images. Copies made from pictures have another order."""
    opening = FIRST_TEST_LABELS[name]
    return len(images.labels) == TEST_IMAGES and images.labels[: len(opening)].tolist() == opening


def seconds_per_pass(job: RowJob, device: torch.device) -> float:
    """A rough figure, from the last of a few passes."""
    model = load_network(job.checkpoint) if job.checkpoint else make_network(job.settings)
    place(model, device).eval()
    rows = BATCH_SIZE if device.type == "cuda" or job.settings.dataset == "mnist" else 32
    x = torch.full((rows, *SHAPES[job.settings.dataset]), 0.5, device=device, requires_grad=True)
    for _ in range(3):
        began = time.perf_counter()
        torch.autograd.grad(model(x).sum(), x)[0].sum().item()
    return (time.perf_counter() - began) / rows
