"""A run's images, and which of them make each step. Nothing here has a state to save."""

import functools
import math
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...api import Spatial, perturb
from ...messages import UsageError
from ...zoo.datasets import Images, load_dataset
from ..ranks import Ranks
from .settings import Settings

FLIP_AND_CROP = Spatial(rotation=0, scale=0, shift=4 / 32)
ORDER, AUGMENTATION, ATTACK, NETWORK = range(4)  # what a seed is for


class Splits(NamedTuple):
    train: Images
    validation: Images
    test: Images


def load_shared(name: str, root: Path | None, train: bool, ranks: Ranks) -> Images:
    """`load_dataset` on every rank, of which only the first downloads."""
    if root is None and ranks.size > 1:
        ranks.on_first(lambda: load_dataset(name, None, train=False))
    return load_dataset(name, root, train)


def load_splits(settings: Settings, root: Path | None, ranks: Ranks) -> Splits:
    sets = (load_shared(settings.dataset, root, train, ranks) for train in (True, False))
    return split(settings, *sets)


def split(settings: Settings, train: Images, test: Images) -> Splits:
    """A run's three sets of images. Those for validation are the training set's last."""
    if (kept := len(train.labels) - settings.held_out(len(train.labels))) < 1:
        raise UsageError(
            f"validation={settings.validation} leaves none of the {len(train.labels)} training "
            "images to train on: lower it"
        )
    limit = slice(settings.limit)
    return Splits(
        train.take(slice(kept)).take(limit), train.take(slice(kept, None)), test.take(limit)
    )


def seed_for(settings: Settings, purpose: int, number: int) -> int:
    words = np.random.SeedSequence([settings.seed, purpose, number]).generate_state(1, np.uint64)
    return int(words[0]) >> 1


def seed_generators(seed: int) -> None:
    """All that a user's network may draw from, as it is built and in its dropout."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


class Batches:
    """The examples of each training step, which depend only on the seed and the step."""

    def __init__(self, settings: Settings, images: Images) -> None:
        self.settings, self.images = settings, images
        self.per_epoch = math.ceil(len(images.labels) / settings.batch_size)
        self._order = functools.lru_cache(maxsize=1)(self._shuffle)

    def index(self, step: int) -> Tensor:
        epoch, within = divmod(step, self.per_epoch)
        return self._order(epoch)[within]

    def examples(self, step: int, index: Tensor) -> tuple[Tensor, Tensor]:
        x, y = self.images.take(index).examples()
        return self._augmented(x, step, index) if self.settings.augment else x, y

    def source(self, step: int, index: Tensor) -> Tensor:
        """Where in its image each value of this step's flipped and cropped examples comes from."""
        image = self.images.pixels[0]
        places = torch.arange(image.numel(), device=image.device, dtype=torch.float32)
        places = places.view_as(image).repeat(len(index), 1, 1, 1)
        return self._augmented(places, step, index).round().long()

    def _augmented(self, x: Tensor, step: int, index: Tensor) -> Tensor:
        return perturb(x, FLIP_AND_CROP, seed_for(self.settings, AUGMENTATION, step), index)

    def _shuffle(self, epoch: int) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(seed_for(self.settings, ORDER, epoch))
        order = torch.randperm(len(self.images.labels), generator=generator, device="cpu")
        return order.to(self.images.labels.device).split(self.settings.batch_size)
