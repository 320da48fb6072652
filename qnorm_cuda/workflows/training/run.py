"""The loop around the trainer: progress, saving, resuming and stopping."""

import io
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ...api import GraphChoice, is_out_of_memory, progress_bar
from ...files import write_atomically, writing
from ...messages import UsageError
from ...zoo.checkpoints import CLASS_NAMES, Checkpoint, DamagedCheckpoint, read_checkpoint
from ...zoo.examples import some
from ..folders import SETTINGS, require_same, settings_of_work
from ..interrupts import Stopped, deferred_signals
from ..ranks import Ranks
from ..wording import csv_text
from .data import Splits
from .own import OwnNetwork
from .settings import OF_THE_PAPERS_NETWORKS, Settings
from .trainer import EpochMetrics, Trainer

FORMAT, VERSION = "qnorm-cuda training run", 2
CHECKPOINT, MODEL, METRICS = "checkpoint.pth", "model.pth", "metrics.csv"
SOURCES = ("training_images", "initial_weights", "own_network")  # stored beside the settings
SAVE_EVERY = 60.0  # seconds
START_AGAIN = "or remove it to train from the start"
LEAST_SEARCHING_BUDGET = 30  # from here, checkpoints of version 1 were trained by another search
LEAST_STEPS_TO_LEARN = 10  # a shorter run is a trial: its weights are still much as they began


def train(
    settings: Settings,
    splits: Splits,
    folder: Path,
    ranks: Ranks,
    *,
    init: Path | None = None,
    save_every: float = SAVE_EVERY,
    graphs: GraphChoice = "auto",
    own: OwnNetwork | None = None,
    may_collapse: bool = False,
) -> Path:
    """Trains, or goes on from what `folder` holds. Returns the trained model's file.

    With `may_collapse`, a network that gives one answer is still a result, as in a paper's table.
    """
    initial = init and Checkpoint(init)
    if initial and own:
        require_same_order(initial, own.classes)
    sources = (splits.train.fingerprint(), initial and initial.checksum(), own and own.identity)
    identity = asdict(settings) | dict(zip(SOURCES, sources, strict=True))
    identity = {k: v for k, v in identity.items() if not (own and k in OF_THE_PAPERS_NETWORKS)}
    with ranks.claim(folder, FORMAT, VERSION, identity):
        if any(ranks.gather(is_finished(folder, ranks))):
            return folder / MODEL
        trainer = Trainer(settings, splits, ranks, graphs, own)
        ranks.on_first(lambda: keep_apart_another_search(folder, trainer))
        if any(ranks.gather((folder / CHECKPOINT).exists())):
            trainer.resume(saved_state(folder / CHECKPOINT, settings))
        elif initial:
            initial.load_into(trainer.bare)
        try:
            run_steps(trainer, folder, save_every)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UsageError(
                f"out of memory at step {trainer.progress.step + 1}: free some and run the same "
                "command, or start again with --chunk or a smaller --batch-size"
            ) from error
        ranks.on_first(lambda: write_metrics(folder / METRICS, trainer.progress.metrics))
        result = trainer.finish()
        if any(ranks.gather(trainer.has_collapsed())):
            report_collapse(trainer, folder, may_collapse)
        ranks.on_first(lambda: write_tensors(folder / MODEL, result))
    return folder / MODEL


def settings_it_began_with(folder: Path, revised: Iterable[str]) -> dict[str, Any]:
    """If a run is of version 1, its values of the settings whose defaults have been revised."""
    stored = settings_of_work(folder, FORMAT, VERSION)
    return {name: stored.get(name) for name in revised} if stored and stored["version"] == 1 else {}


def require_same_order(initial: Checkpoint, classes: list[str]) -> None:
    learnt = initial.ours.get(CLASS_NAMES, classes)
    if learnt != classes and sorted(learnt) == sorted(classes):
        raise UsageError(
            f"{initial.path} has the same classes as the data, but in another order "
            f"({some(learnt)}): list them in that order, a line each, and give that as --classes"
        )


def report_collapse(trainer: Trainer, folder: Path, may_collapse: bool) -> None:
    fault = "The network has collapsed: it gives the same answer for every input"
    if trainer.total_steps < LEAST_STEPS_TO_LEARN:
        trainer.ranks.say(f"{fault}. {trainer.total_steps} steps are too few to learn.")
    elif may_collapse:
        trainer.ranks.warn(f"{fault}. Its figures, from {folder}, say nothing of the method.")
    else:
        raise UsageError(
            f"{fault}, so there is no {MODEL}. Start a new run with a lower --lr or --eps, a "
            f"longer --ramp, or more --epochs. Its last weights are in {folder / CHECKPOINT}"
        )


def is_finished(folder: Path, ranks: Ranks) -> bool:
    """Whether the folder holds a sound model. A damaged one is rebuilt if there is a checkpoint."""
    if not (folder / MODEL).exists():
        return False
    try:
        read_checkpoint(folder / MODEL)
    except DamagedCheckpoint as damage:
        if not (folder / CHECKPOINT).exists():
            raise UsageError(f"{damage}, {START_AGAIN}") from damage
        ranks.warn(f"{folder / MODEL} is damaged: rebuilding it from {CHECKPOINT}.")
        return False
    return True


def saved_state(path: Path, settings: Settings) -> dict[str, Any]:
    try:
        if "progress" not in (checkpoint := read_checkpoint(path)):
            raise DamagedCheckpoint(path, "it holds only weights")
    except DamagedCheckpoint as damage:
        raise UsageError(f"{damage}, {START_AGAIN}") from damage
    require_same(checkpoint.get("settings", {}), asdict(settings), path)
    return checkpoint


def keep_apart_another_search(folder: Path, trainer: Trainer) -> None:
    """Moves an unfinished run into a subfolder, if today's search would not be the one it had."""
    settings, path = trainer.settings, folder / CHECKPOINT
    has_tilts = settings.objective == "adaptive" and settings.perturbation == "linf"
    if not (has_tilts and settings.budget >= LEAST_SEARCHING_BUDGET and path.exists()):
        return
    checkpoint = saved_state(path, settings)
    if checkpoint["version"] > 1 or (step := checkpoint["progress"]["step"]) == trainer.total_steps:
        return
    with writing(kept := folder / f"earlier-search-step-{step}"):
        kept.mkdir(exist_ok=True)
        write_atomically(kept / SETTINGS, (folder / SETTINGS).read_bytes())
        write_metrics(kept / METRICS, checkpoint["progress"]["metrics"])
        (folder / METRICS).unlink(missing_ok=True)
        path.replace(kept / CHECKPOINT)  # last, so that a stop halfway is harmless
    trainer.ranks.warn(
        f"An earlier release began {folder} with another search, so it is trained from the start. "
        f"The earlier files are in {kept}. To build on those weights instead, start a run in a "
        f"new folder with --init {kept / CHECKPOINT}."
    )


def run_steps(trainer: Trainer, folder: Path, save_every: float) -> None:
    progress, ranks = trainer.progress, trainer.ranks
    bar = progress_bar(
        desc="training",
        initial=progress.step,
        total=trainer.total_steps,
        unit=" steps",
        disable=not ranks.is_first,
        mininterval=1,
    )
    saved = time.monotonic()
    began = saved - progress.seconds
    with bar, deferred_signals() as signals:
        while progress.step < trainer.total_steps:
            bar.set_postfix(loss=trainer.step(), refresh=False)
            bar.update()
            progress.seconds = time.monotonic() - began
            if ends_epoch := progress.step % trainer.batches.per_epoch == 0:
                row = trainer.end_epoch()
                with bar.external_write_mode():
                    ranks.say(", ".join(f"{name} {shown(value)}" for name, value in row.items()))
            # A signal or a clock on one rank must reach them all at the same step.
            stop, is_due = ranks.most([signals.number, time.monotonic() - saved >= save_every])
            if stop or is_due or ends_epoch:
                ranks.on_first(lambda: save(trainer, folder))
                saved = time.monotonic()
            if stop:
                raise Stopped(stop, f"step {progress.step} is saved in {folder}")


def shown(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.4g}"


def save(trainer: Trainer, folder: Path) -> None:
    write_tensors(folder / CHECKPOINT, trainer.checkpoint())
    write_metrics(folder / METRICS, trainer.progress.metrics)


def write_tensors(path: Path, document: dict[str, Any]) -> None:
    """Saves a checkpoint by way of memory, since torch reports a full disk obscurely."""
    buffer = io.BytesIO()
    torch.save(document, buffer)
    write_atomically(path, buffer.getbuffer())


def write_metrics(path: Path, rows: list[EpochMetrics]) -> None:
    if rows:
        write_atomically(path, csv_text(rows).encode())
