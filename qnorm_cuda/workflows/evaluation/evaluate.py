"""`evaluate`: from a user's arguments to a finished job."""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...api import (
    DEFAULT_EPS,
    HMC_METHOD,
    MH_METHOD,
    BackendChoice,
    Bounds,
    OutputKind,
    PerChannel,
    Perturbation,
    Powers,
    Precision,
    read_extra,
    read_graphs,
)
from ...files import PathLike
from ...messages import UsageError, require_extra
from ...zoo.class_names import read_class_file
from ...zoo.data_names import NO_LABELS, open_data
from ...zoo.examples import printable
from ...zoo.model_names import open_model
from ..ranks import choose_device, join_ranks
from .evaluation import Evaluation
from .feed import Feed
from .job import Job
from .protocol import Protocol, finite_powers
from .run import run_job

POWERS = (1, 10, 100, 1000)
DRAWS = STEPS = 100


def evaluate(
    model: Any,
    data: Any,
    q: Powers = POWERS,
    *,
    eps: PerChannel | None = None,
    perturbation: Perturbation | None = None,
    out: PathLike | None = None,
    limit: int | None = None,
    labels: PathLike | None = None,
    classes: Sequence[str] | PathLike | None = None,
    size: int | Sequence[int] | None = None,
    root: PathLike | None = None,
    split: str = "test",
    budget: int | None = None,
    draws: int = DRAWS,
    steps: int = STEPS,
    bounds: Bounds = (0, 1),
    outputs: OutputKind = "logits",
    extra: Mapping[str, Tensor] | None = None,
    seed: int = 0,
    name: str | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    backend: BackendChoice = "auto",
    graphs: bool = False,
    compile: bool = False,
    precision: Precision = "full",
    progress: bool = True,
) -> Evaluation:
    """A classifier's loss and accuracy on a data set: clean, at each q, and in the worst case.

    Under torchrun, every rank makes the same call and gets the same result.

    Args:
        model: A module or function from pixels to logits; `(module, transform)`, where the
            transform resizes, crops and normalises a PIL image; a checkpoint's path; or a name
            such as "timm:resnet18.a1_in1k", "hf:...", "torchvision:..." or "module:factory".
        data: A loader or any iterable of batches, a data set, `(x, y)`, a folder of images, an
            .npz file, "mnist" or "cifar10".
        eps: The radius of the ℓ∞ ball, 0.03 unless there is a `perturbation`.
        perturbation: `Spatial(...)` or a `Transform`, in place of the ball.
        out: A folder for results.json, examples.csv and report.html. Work is saved there as it
            is done, and the same call resumes it.
        limit: The size of a random sample to measure. Of a stream, it takes the first so many.
        labels: A CSV file that labels a folder's images, or "none" to use the clean predictions.
        classes: The model's class names in order, or a file with one on each line.
        size: What to resize and crop to, if the model does not say: a side, (H, W) or (C, H, W).
        root: Where "mnist" or "cifar10" is kept. With None it is downloaded.
        split: "test" or "train", of those two or of an .npz file that has both.
        budget: Passes for each example and q: 200 in the ball, and otherwise 1,000.
        draws: Random perturbations of each example, for the accuracy under them.
        steps: Of the attack in the ball.
        extra: The model's side inputs, with a row for each example of the data, in its order.
            `eps` and `bounds` may have such rows too.
        name: What the results call the model.
        device: Where a named model runs. A module runs where it is, and a plain function by
            default where its data is.
        progress: Whether to print the cost and a progress bar.

    The other arguments are those that `ps_hmc` describes.
    """
    in_ball = perturbation is None
    protocol = Protocol(
        q=finite_powers(q),
        eps=DEFAULT_EPS if eps is None and in_ball else eps,
        perturbation=perturbation,
        budget=(HMC_METHOD if in_ball else MH_METHOD).budget if budget is None else budget,
        draws=draws,
        steps=steps,
        bounds=bounds,
        outputs=outputs,
        extra=read_extra(extra, None),
        seed=seed,
        backend=backend,
        batch_size=batch_size,
        graphs=read_graphs(graphs),
        compile=compile,
        precision=precision,
    )
    if out is not None:
        require_extra("evaluate", "jinja2", "matplotlib", "PIL")
    if isinstance(classes, str | os.PathLike):
        classes = read_class_file(Path(classes))

    chosen = _device_for(model, device)
    with join_ranks(chosen or "cpu") as ranks, contextlib.ExitStack() as scratch:
        if out is None and ranks.size > 1:
            raise UsageError("several ranks need a folder that they all can reach: give --out")

        @functools.cache
        def open_feed() -> Feed:
            examples = open_data(data, labels, root, split)
            return Feed(open_model(model, size, ranks.device), examples, limit, seed)

        if isinstance(data, str):
            ranks.on_first(open_feed)  # so that one rank downloads, and the others find the files
        names = None if classes is None else [str(name) for name in classes]
        place = ranks.device if chosen else None
        job = Job(open_feed(), protocol, place, names, use_labels=labels != NO_LABELS)
        folder = scratch.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        return run_job(
            job,
            Path(folder).expanduser(),
            ranks,
            name=printable(name or job.feed.classifier.name),
            keep=out is not None,
            progress=progress,
        )


def _device_for(model: Any, device: str | torch.device | None) -> str | torch.device | None:
    """None for a model with no weights to show where it runs."""
    if isinstance(model, str | os.PathLike):
        return choose_device(device)
    owner = model[0] if isinstance(model, tuple) and model else getattr(model, "__self__", model)
    state = (owner.parameters(), owner.buffers()) if isinstance(owner, nn.Module) else ()
    if (weight := next(itertools.chain(*state), None)) is None:
        return device
    if device is not None and choose_device(device) != weight.device:
        raise UsageError(f"the model is on {weight.device}: move it with .to({str(device)!r})")
    return weight.device
