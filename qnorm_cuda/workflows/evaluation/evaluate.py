"""`evaluate`: from a user's arguments to a finished job."""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ... import api
from ...files import PathLike
from ...messages import UsageError, require_choice, require_extra, require_whole
from ...zoo.class_names import read_class_file
from ...zoo.data_names import NO_LABELS, open_data
from ...zoo.examples import Choices
from ...zoo.loaders import Stream
from ...zoo.model_names import open_loss, open_model
from ..feed import Feed
from ..ranks import choose_device, join_ranks
from .conditions import Conditions
from .job import Job
from .measurement import Measurement
from .measurements import choose
from .run import Run, Wishes
from .sweeps import Noise, read_sweep_values, run_sweep


def evaluate(
    model: Any,
    data: Any,
    q: api.Powers | None = None,
    *,
    measure: Sequence[str] | None = None,
    eps: api.PerChannel | None = None,
    perturbation: api.Perturbation | None = None,
    sweep: Iterable[Noise] | None = None,
    loss: api.LossFunction | str | None = None,
    weights: PathLike | None = None,
    out: PathLike | None = None,
    limit: int | None = None,
    labels: PathLike | None = None,
    label_column: str | int | None = None,
    skip_unlabelled: bool = False,
    first_label: int | None = None,
    layout: str | None = None,
    classes: Sequence[str] | PathLike | None = None,
    size: int | Sequence[int] | None = None,
    root: PathLike | None = None,
    split: str = "test",
    risks: bool = False,
    save_inputs: bool = False,
    bounds: api.Bounds = (0, 1),
    outputs: api.OutputKind = "logits",
    extra: Mapping[str, Tensor] | None = None,
    seed: int = 0,
    name: str | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    backend: api.BackendChoice = "auto",
    graphs: api.GraphChoice = "auto",
    compile: bool = False,
    precision: api.Precision = "full",
    progress: bool = True,
    **settings: Any,
) -> Any:
    """A model's loss and accuracy on a data set: clean, at each q, and in the worst case.

    Returns an `Evaluation`, or with `sweep` a `Comparison` that holds one for each value.
    Under torchrun, every rank makes the same call and gets the same result.

    Args:
        model: A module or function from pixels to logits; `(module, transform)`, where the
            transform resizes, crops and normalises a PIL image; a checkpoint's path; or a name
            such as "timm:resnet18.a1_in1k", "hf:...", "torchvision:..." or "module:factory".
        data: A loader or any iterable of batches, a data set, `(x, y)`, a folder of images, an
            .npz or .npy file, "mnist" or "cifar10".
        measure: Any of "qnorm", "attack", "risks" and "distance"; by default the first two. On a
            finished folder, they are added to what is there.
        eps: The radius of the ℓ∞ ball, 0.03 unless there is a `perturbation`.
        perturbation: In place of that ball: `Gaussian`, `L2Ball`, `Spatial` or another.
        sweep: Several radii or perturbations to measure at, in place of those two. (A list given
            as `eps` has a value for each channel.)
        loss: `(outputs, y) -> (B,)`, or its name as "module:function". The data's targets reach
            it as they are, and there are then no accuracies.
        weights: A checkpoint to load into a model that is given by its name. Where it has several
            sets of weights, choose one as in "file.pth:model_ema".
        out: A folder for results.json, examples.csv and report.html. Work is saved there as it
            is done, and the same call resumes it.
        limit: The size of a random sample to measure.
        labels: A CSV file that labels a folder's images, an .npy file that labels another's rows,
            or "none" to use the clean predictions.
        label_column: The CSV file's column of labels, by its heading or its number from 1.
        skip_unlabelled: Whether to leave out the images that the CSV file does not label.
        first_label: The index that the data gives to the model's first class, such as 1.
        layout: Whether the rows of an .npz or .npy file are "images", or stay as "stored".
        classes: The model's class names in order, or a file with one on each line.
        size: What to resize and crop to, if the model does not say: a side, (H, W) or (C, H, W).
        root: Where "mnist" or "cifar10" is kept. With None it is downloaded.
        split: "test" or "train", of those two or of an .npz file that has both.
        risks: Whether to add "risks" to `measure`.
        save_inputs: Whether to write the adversarial inputs to inputs.npz, which it can read.
        extra: The model's side inputs, with a row for each example of the data, in its order.
            `eps` and `bounds` may have such rows too.
        name: What the results call the model.
        device: Where a named model runs. A module runs where it is, and a plain function by
            default where its data is.
        progress: Whether to print the cost and a progress bar.
        settings: Those of the measurements, which docs/evaluate.md describes: `q`, `budget`,
            `tolerance`, `draws` and `steps` of "qnorm"; `attack_budget`; `rho`, `threshold`,
            `proof_draws`, `alpha` and `risk_budget` of "risks"; and `distance_budget`.

    The other arguments are those that `ps_hmc` describes.
    """
    if not isinstance(perturbation, api.Perturbation | None):
        raise UsageError(
            f"perturbation must be one such as Gaussian(0.25), got {perturbation!r}. "
            "Give several as sweep="
        )
    if eps is not None and perturbation is not None:
        raise UsageError("give eps or another perturbation (--spatial), not both")
    # The estimators check these too, but only once the model and the data have been fetched.
    require_whole("seed", seed, -(2**63))
    require_whole("batch_size", 1 if batch_size is None else batch_size, 1)
    require_choice("outputs", outputs, ("logits", "probabilities"))
    api.check_shortcuts(compile, precision)
    options: api.Options = {
        "loss": open_loss(loss),
        "outputs": outputs,
        "seed": seed,
        "backend": backend,
        "batch_size": batch_size,
        "graphs": api.read_graphs(graphs) or False,  # shared by all the batches
        "compile": compile,
        "precision": precision,
    }

    def under(noise: api.PerChannel | api.Perturbation) -> list[Measurement]:
        is_plain = not isinstance(noise, api.Perturbation)
        noise = noise if isinstance(noise, api.Perturbation) else api.LinfBall(noise)
        conditions = Conditions(noise, is_plain, bounds, api.read_extra(extra, None), options)
        chosen = choose(measure, risks, settings | {"q": q}, conditions)
        if save_inputs and not (out and any(each.attacks for each in chosen)):
            raise UsageError("--save-inputs needs --out, and an attack or pgd to find the inputs")
        return chosen

    if sweep is None:
        members = {"": under(perturbation or (api.DEFAULT_EPS if eps is None else eps))}
    elif eps is not None or perturbation is not None:
        raise UsageError("a sweep takes the place of eps and of a perturbation: give only one")
    elif isinstance(data, Iterator):
        raise UsageError("a sweep reads the data again for each value: give a list or a loader")
    else:
        members = {member: under(noise) for member, noise in read_sweep_values(sweep).items()}
    if out is not None:
        require_extra("evaluate", "jinja2", "matplotlib", "PIL")
    if isinstance(classes, str | os.PathLike):
        classes = read_class_file(Path(classes))
    names = None if classes is None else [str(name) for name in classes]
    choices = Choices(label_column, skip_unlabelled, first_label, layout)

    chosen = _device_for(model, device)
    with join_ranks(chosen or "cpu") as ranks, contextlib.ExitStack() as scratch:
        if out is None and ranks.size > 1:
            raise UsageError("several ranks need a folder that they all can reach: give --out")
        wishes = Wishes(name, out is not None, save_inputs, progress and ranks.is_first)
        classifier = functools.cache(lambda: open_model(model, size, ranks.device, weights))

        @functools.cache
        def open_feed() -> Feed:
            examples = open_data(data, labels, root, split, loss is not None, choices)
            return Feed(classifier(), examples, limit, seed)

        def begin(asked: list[Measurement], folder: Path) -> Run:
            if isinstance((feed := open_feed()).examples, Stream):
                open_feed.cache_clear()  # this run uses it up
            place = ranks.device if chosen else None
            job = Job(feed, asked[0].conditions, place, names, use_labels=labels != NO_LABELS)
            return Run(job, asked, folder, ranks, wishes)

        if isinstance(data, str):
            ranks.on_first(open_feed)  # so that one rank downloads, and the others find the files
        folder = scratch.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        if sweep is None:
            return begin(members[""], Path(folder).expanduser()).finish()
        return run_sweep(members, begin, Path(folder).expanduser(), ranks)


def _device_for(model: Any, device: str | torch.device | None) -> str | torch.device | None:
    """None for a model with no weights to show where it runs."""
    if isinstance(model, str | os.PathLike):
        return choose_device(device)
    owner = api.owner_of(model[0] if isinstance(model, tuple) and model else model)
    state = (owner.parameters(), owner.buffers()) if isinstance(owner, nn.Module) else ()
    if (weight := next(itertools.chain(*state), None)) is None:
        return device
    if device is not None and choose_device(device) != weight.device:
        raise UsageError(f"the model is on {weight.device}: move it with .to({str(device)!r})")
    return weight.device
