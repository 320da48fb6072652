"""The work on one model: training or loading it, and measuring its missing cells."""

import functools
import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..api import GraphChoice, read_graphs
from ..messages import UsageError, without_warnings
from ..workflows.folders import require_same
from ..workflows.journal import Row
from ..workflows.ranks import Ranks
from ..workflows.sweep import fill, sweep_indices
from ..workflows.training.data import Splits
from ..workflows.training.run import MODEL
from ..workflows.training.settings import Settings
from ..workflows.training.trainer import make_network
from ..zoo.checkpoints import Checkpoint, load_network
from ..zoo.datasets import SHAPES, Images
from ..zoo.networks import place
from .cells import SUBJECT, Subject
from .measures import WEAK_ATTACK, Measure
from .scale import TEST_IMAGES

BATCH_SIZE = 128
FIRST_TEST_LABELS = {"mnist": [7, 2, 1, 0, 4, 1, 4, 9], "cifar10": [3, 8, 8, 0, 6, 6, 1, 6]}


class Job(Subject):
    """Its model is loaded from `checkpoint`, or with None is trained."""

    def __init__(self, run: Path, recipe: str, settings: Settings, checkpoint: Path | None) -> None:
        super().__init__(run, f"{recipe}-seed{settings.seed}")
        self.settings, self.checkpoint = settings, checkpoint
        self.identity: dict[str, Any] = {"checkpoint": None} | asdict(settings)
        if checkpoint:
            name = f"{checkpoint.parents[1].name}/{checkpoint.name}"
            weights = Checkpoint(checkpoint).checksum()
            self.identity = {"checkpoint": name, "weights": weights, "eps": settings.eps}

    @property
    def has_model(self) -> bool:
        return bool(self.checkpoint) or (self.training_folder / MODEL).exists()

    def check(self, measures: list[Measure], **more: str) -> None:
        """Refuses, before any work, if it could not add to the cells that are there."""
        if not (stored := self.description()):
            return
        require_same(stored, self.identity | more, self.folder)
        if self.missing(measures) and not self.has_model:
            raise UsageError(
                f"the cells in {self.folder} were measured on {self.training_folder / MODEL}, "
                "which is gone. Put it back, or remove those cells to train and measure a new model"
            )

    def passes(self, measures: list[Measure], splits: Splits | None, test_set: Images) -> float:
        settings, images = self.settings, test_set.labels
        total = sum(m.passes(settings) * len(images[: m.images]) for m in self.missing(measures))
        if splits and not self.has_model:
            total += settings.epochs * settings.passes * sum(len(s.labels) for s in splits[:2])
        return total

    def seconds_per_pass(self, device: torch.device) -> float:
        """A rough figure, from the last of a few passes."""
        model = load_network(self.checkpoint) if self.checkpoint else make_network(self.settings)
        place(model, device).eval()
        dataset = self.settings.dataset
        rows = BATCH_SIZE if device.type == "cuda" or dataset == "mnist" else 32
        x = torch.full((rows, *SHAPES[dataset]), 0.5, device=device, requires_grad=True)
        for _ in range(3):
            began = time.perf_counter()
            torch.autograd.grad(model(x).sum(), x)[0].sum().item()
        return (time.perf_counter() - began) / rows

    def measure(
        self, measures: list[Measure], file: Path, images: Images, ranks: Ranks, graphs: GraphChoice
    ) -> None:
        """Adds the missing cells, for the weights in `file` on the test set `images`."""
        model, shared = place(load_network(file), ranks.device), read_graphs(graphs) or False
        # A copy that was made from pictures has another order.
        count, opening = len(images.labels), FIRST_TEST_LABELS[self.settings.dataset]
        is_original = count == TEST_IMAGES and images.labels[: len(opening)].tolist() == opening
        measured = {"weights": Checkpoint(file).checksum(), "test_images": images.fingerprint()}
        description = self.identity | measured | {"original_images": is_original}

        def work(measure: Measure, rows: list[Row]) -> list[Row]:
            index = torch.tensor([row["index"] for row in rows], device="cpu")
            x, y = images.take(index).to(ranks.device).examples()
            options = {"index": index, "graphs": shared}
            with without_warnings("flags"):  # the table counts them
                return fill(rows, measure.run(model, self.settings, x, y, options))

        missing = self.missing(measures)
        with ranks.claim(self.folder, *SUBJECT, description):
            for measure in missing:
                indices = range(count)[: measure.images]
                journal = sweep_indices(
                    functools.partial(work, measure),
                    indices,
                    self.folder / measure.name,
                    ranks,
                    batch_size=min(BATCH_SIZE, math.ceil(len(indices) / ranks.size)),
                    progress=measure.name.replace("released", WEAK_ATTACK),
                )
                ranks.on_first(functools.partial(self.write, measure, journal.columns()))
