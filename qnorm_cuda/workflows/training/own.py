"""A user's own network and data, opened as `evaluate` opens them and checked before any work."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...api import OutputKind, describe, mc, predict, with_logits
from ...messages import UsageError, without_warnings
from ...zoo.class_names import read_class_file
from ...zoo.classifier import require_unit_scale
from ...zoo.data_names import NO_LABELS, open_data
from ...zoo.datasets import CLASSES, Images, fixed_shuffle
from ...zoo.examples import Choices, checksum, some
from ...zoo.model_names import open_loss, open_model
from ..feed import Feed
from ..ranks import Ranks
from ..targets import Targets
from ..wording import counted
from .data import NETWORK, Splits, seed_for, seed_generators, split
from .objectives import Scoring
from .settings import Settings

CHUNK = 256  # examples that are held as floats while they are read
TEST_FOLDERS = ("test", "val", "valid", "validation")
BYTE_TOLERANCE = 1e-3  # of a level; undoing a transform's normalising leaves some rounding


@dataclass(frozen=True)
class OwnNetwork:
    """`bare` lacks the normalising of a transform. `identity` is what a resumed run must share."""

    name: str
    network: nn.Module
    bare: nn.Module
    scoring: Scoring
    identity: dict[str, Any]
    classes: list[str]  # their names, if they have any


def open_own(
    model: str,
    data: str,
    root: Path | None,
    settings: Settings,
    ranks: Ranks,
    *,
    labels: str | None,
    classes: Path | None,
    size: Sequence[int] | None,
    loss: str | None,
    bounds: Sequence[float] | None,
    outputs: OutputKind,
    choices: Choices,
) -> tuple[OwnNetwork, Splits]:
    if settings.has_weak_attack:
        raise UsageError(
            "the authors' released attack is weak, and is here only to reproduce their tables: "
            "leave out --attack"
        )
    seed_generators(seed_for(settings, NETWORK, 0))
    classifier = open_model(model, size, ranks.device)
    network, bare = classifier.network, classifier.bare
    if not isinstance(network, nn.Module) or not any(w.requires_grad for w in network.parameters()):
        raise UsageError(f"{model} must give a module that has weights to train")
    assert isinstance(bare, nn.Module)
    scoring = Scoring(
        open_loss(loss), outputs, (float(bounds[0]), float(bounds[1])) if bounds else None
    )
    if data in CLASSES and root is None:
        ranks.on_first(lambda: open_data(data, None, None, "test"))  # so that one rank downloads

    def open_feed(source: str | Path, part: str, more: int = 0) -> Feed:
        examples = open_data(source, labels, root, part, scoring.loss is not None, choices)
        return Feed(classifier, examples, settings.limit and settings.limit + more, settings.seed)

    sources: Sequence[str | Path] = split_folders(data, labels) or [data]
    feeds = [open_feed(sources[0], "train", settings.held_out(settings.limit or 0))]
    if sources[1:] or feeds[0].examples.has_test_set:
        feeds.append(open_feed(sources[-1], "test"))
    sample = feeds[0].sample()
    x = torch.stack(sample.inputs[:2])
    if labels == NO_LABELS or sample.labels[0] is None:
        raise UsageError(f"{data} gives no labels to train on: add them, or give --labels FILE")
    if feeds[0].is_rescaled:
        require_unit_scale(settings.eps, bounds)

    def count_classes() -> int:
        with feeds[0].blaming_the_model(x):
            return predict(network, x, {}, outputs, None).shape[1]

    names = None if classes is None else read_class_file(classes)
    targets = Targets(feeds[0], names, count_classes, is_labelled=True, has_own_loss=bool(loss))
    train, *test = (_read_all(feed, targets, ranks) for feed in feeds)
    splits = split(settings, train, test[0] if test else train.take(slice(0)))
    for feed, images in zip(feeds, (train, *test), strict=True):
        _try_out(network, images, scoring, settings, feed)
    _require_two_rows(network, len(splits.train.labels), settings.batch_size, ranks.size)
    if scoring.loss is None and outputs == "logits":
        network = with_logits(network, x)
    identity = {
        "layers": checksum([re.sub(r"0x[0-9a-f]+", "", repr(network))]),
        "weights": classifier.fingerprint(),
        "loss": scoring.loss and describe(scoring.loss),
        "outputs": outputs,
        "bounds": str(scoring.bounds),  # JSON has no inf
    }
    learnt = list(map(str, targets.classes.names)) if targets.classes else []
    return OwnNetwork(classifier.name, network, bare, scoring, identity, learnt), splits


def split_folders(data: str, labels: str | None) -> list[Path]:
    """The folder for training and any for testing, if the data is split in that way."""
    path = Path(data).expanduser()
    if data in CLASSES or labels is not None or not (path / "train").is_dir():
        return []
    tests = [path / name for name in TEST_FOLDERS if (path / name).is_dir()]
    is_a_class = not tests and len(list(path.glob("[!.]*/"))) != 1  # pictures of trains
    return [] if is_a_class else [path / "train", *tests[:1]]


def _read_all(feed: Feed, targets: Targets, ranks: Ranks) -> Images:
    """In a fixed shuffle, since files are often sorted by class and the last are held out."""
    assert feed.indices is not None
    parts, skipped = [], list[str]()
    for start in range(0, len(feed.indices), CHUNK):
        batch = feed.read(feed.indices[start : start + CHUNK])
        skipped += (f"{feed.examples.name(i)}: {cause}" for i, cause in batch.skipped.items())
        if batch.indices:
            x = torch.stack(batch.inputs)
            parts.append(Images(_as_bytes(x) if feed.is_rescaled else x, targets.of(batch.labels)))
    unread = f"{counted(len(skipped))} of {feed.examples.description} could not be read"
    if not parts:
        raise UsageError(f"{unread}, which leaves none: {some(skipped)}")
    ranks.warn(*feed.examples.warnings)
    if skipped:
        ranks.warn(f"{unread}: {some(skipped)}.")
    if any(part.pixels.is_floating_point() for part in parts):
        parts = [Images(*part.examples()) for part in parts]
    images = Images(*map(torch.cat, zip(*parts, strict=True)))
    return images.take(fixed_shuffle(len(images.labels)))


def _as_bytes(x: Tensor) -> Tensor:
    """A quarter of the memory, where that loses nothing."""
    levels = (x * 255).round()
    return levels.byte() if (x * 255 - levels).abs().max() < BYTE_TOLERANCE else x


def _try_out(
    network: nn.Module, images: Images, scoring: Scoring, settings: Settings, feed: Feed
) -> None:
    """On the examples with the least and the greatest value, which tell if the bounds hold."""
    least, most = images.pixels.flatten(1).aminmax(dim=1)
    x, y = images.take(torch.stack([least.argmin(), most.argmax()])).examples()
    with without_warnings("flags"), feed.blaming_the_model(x, scoring.loss is not None):
        try:
            mc(network, x, y, 1, eps=settings.eps, m=1, seed=0, **scoring._asdict())
        except ValueError as error:
            raise UsageError(f"in {feed.examples.description}: {error}") from error


def _require_two_rows(network: nn.Module, examples: int, batch_size: int, ranks: int) -> None:
    layers = set(network.modules()) - set(frozen_parts(network))
    has_flat_norm = any(isinstance(layer, nn.BatchNorm1d) for layer in layers)
    if has_flat_norm and (examples % batch_size or batch_size) < 2 * ranks:
        raise UsageError(
            f"the last batch would hold one example{' on a rank' * (ranks > 1)}, on which "
            "BatchNorm1d cannot train: change --batch-size"
        )


def frozen_parts(network: nn.Module) -> list[nn.Module]:
    """Those that their maker left in eval mode on purpose, as in fine-tuning.

    Loaders put a whole network in eval mode, and there only parts with fixed weights count.
    """

    def is_fixed(part: nn.Module) -> bool:
        return {weight.requires_grad for weight in part.parameters()} == {False}

    layers = [part for part in network.modules() if list(part.parameters(recurse=False))]
    is_chosen = any(layer.training for layer in layers)
    resting = (part for part in network.modules() if not any(p.training for p in part.modules()))
    return [part for part in resting if is_chosen or is_fixed(part)]
