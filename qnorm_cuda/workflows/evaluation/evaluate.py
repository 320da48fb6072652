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

from ...api import (
    ATTACK_BUDGET,
    DEFAULT_EPS,
    HMC_METHOD,
    MH_METHOD,
    TAIL_METHOD,
    BackendChoice,
    Bounds,
    GraphChoice,
    LossFunction,
    OutputKind,
    PerChannel,
    Perturbation,
    Powers,
    Precision,
    owner_of,
    read_extra,
    read_graphs,
)
from ...files import PathLike
from ...messages import UsageError, require_extra
from ...zoo.class_names import read_class_file
from ...zoo.data_names import NO_LABELS, open_data
from ...zoo.examples import Choices
from ...zoo.loaders import Stream
from ...zoo.model_names import open_loss, open_model
from ..feed import Feed
from ..ranks import choose_device, join_ranks
from .job import Job
from .protocol import Protocol, finite_powers, uses_gradient
from .risks import read_risks
from .run import run_job
from .sweeps import Noise, read_sweep_values, run_sweep

POWERS = (1, 10, 100, 1000)
DRAWS = STEPS = 100
BUDGET_WITH_TOLERANCE = 5000


def evaluate(
    model: Any,
    data: Any,
    q: Powers = POWERS,
    *,
    eps: PerChannel | None = None,
    perturbation: Perturbation | None = None,
    sweep: Iterable[Noise] | None = None,
    loss: LossFunction | str | None = None,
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
    budget: int | None = None,
    tolerance: float | None = None,
    draws: int = DRAWS,
    steps: int = STEPS,
    attack_budget: int | None = None,
    risks: bool = False,
    rho: float | Sequence[float] | None = None,
    alpha: float | None = None,
    risk_budget: int | None = None,
    bounds: Bounds = (0, 1),
    outputs: OutputKind = "logits",
    extra: Mapping[str, Tensor] | None = None,
    seed: int = 0,
    name: str | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    backend: BackendChoice = "auto",
    graphs: GraphChoice = "auto",
    compile: bool = False,
    precision: Precision = "full",
    progress: bool = True,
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
        budget: Passes for each example and q: 200, or 1,000 where no gradient is followed.
        tolerance: As in `Adaptive`: each example stops once more work adds no more than this to
            its log Z_q. The budget is then only a limit, and is 5,000.
        draws: Random perturbations of each example, for the accuracy under them.
        steps: Of `pgd`, which looks for the largest loss in a ball.
        attack_budget: The most passes that `attack` spends on an example in a ball: 1,000.
        risks: Whether to add the chance of a wrong class, ProbAcc at ρ = 0.1, 0.01 and 1e-6, and
            CVaR at alpha = 0.05. They are the result's `risks`.
        rho: Adds the first two of those, with ProbAcc at these values.
        alpha: Adds CVaR, over this worst share of the perturbations.
        risk_budget: Passes for each example's chance of a wrong class, and for its CVaR: 2,000.
        extra: The model's side inputs, with a row for each example of the data, in its order.
            `eps` and `bounds` may have such rows too.
        name: What the results call the model.
        device: Where a named model runs. A module runs where it is, and a plain function by
            default where its data is.
        progress: Whether to print the cost and a progress bar.

    The other arguments are those that `ps_hmc` describes.
    """
    choices = Choices(label_column, skip_unlabelled, first_label, layout)
    rho, alpha = read_risks(risks, rho, alpha, risk_budget, has_classes=loss is None)
    make_protocol = functools.partial(
        Protocol,
        q=finite_powers(q),
        loss=open_loss(loss),
        tolerance=tolerance,
        draws=draws,
        steps=steps,
        attack_budget=ATTACK_BUDGET if attack_budget is None else attack_budget,
        rho=rho,
        alpha=alpha,
        risk_budget=TAIL_METHOD.budget if risk_budget is None else risk_budget,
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

    def protocol_for(eps: PerChannel | None, perturbation: Perturbation | None) -> Protocol:
        if not isinstance(perturbation, Perturbation | None):
            raise UsageError(
                f"perturbation must be one such as Gaussian(0.25), got {perturbation!r}. "
                "Give several as sweep="
            )
        method = HMC_METHOD if uses_gradient(perturbation) else MH_METHOD
        usual = method.budget if tolerance is None else BUDGET_WITH_TOLERANCE
        return make_protocol(
            eps=DEFAULT_EPS if eps is None and perturbation is None else eps,
            perturbation=perturbation,
            budget=usual if budget is None else budget,
        )

    protocol, members = protocol_for(eps, perturbation), {}
    if sweep is not None:
        if eps is not None or perturbation is not None:
            raise UsageError("a sweep takes the place of eps and of a perturbation: give only one")
        if isinstance(data, Iterator):
            raise UsageError("a sweep reads the data again for each value: give a list or a loader")
        members = {
            member: protocol_for(v, None) if isinstance(v, float) else protocol_for(None, v)
            for member, v in read_sweep_values(sweep).items()
        }
    if out is not None:
        require_extra("evaluate", "jinja2", "matplotlib", "PIL")
    if isinstance(classes, str | os.PathLike):
        classes = read_class_file(Path(classes))

    chosen = _device_for(model, device)
    with join_ranks(chosen or "cpu") as ranks, contextlib.ExitStack() as scratch:
        if out is None and ranks.size > 1:
            raise UsageError("several ranks need a folder that they all can reach: give --out")

        classifier = functools.cache(lambda: open_model(model, size, ranks.device, weights))

        @functools.cache
        def open_feed() -> Feed:
            examples = open_data(data, labels, root, split, loss is not None, choices)
            return Feed(classifier(), examples, limit, seed)

        def make_job(protocol: Protocol) -> Job:
            if isinstance((feed := open_feed()).examples, Stream):
                open_feed.cache_clear()  # this job uses it up
            place = ranks.device if chosen else None
            return Job(feed, protocol, place, names, use_labels=labels != NO_LABELS)

        if isinstance(data, str):
            ranks.on_first(open_feed)  # so that one rank downloads, and the others find the files
        names = None if classes is None else [str(name) for name in classes]
        folder = scratch.enter_context(tempfile.TemporaryDirectory()) if out is None else out
        folder, keep = Path(folder).expanduser(), out is not None
        if members:
            return run_sweep(
                members, make_job, folder, ranks, name=name, keep=keep, progress=progress
            )
        return run_job(make_job(protocol), folder, ranks, name=name, keep=keep, progress=progress)


def _device_for(model: Any, device: str | torch.device | None) -> str | torch.device | None:
    """None for a model with no weights to show where it runs."""
    if isinstance(model, str | os.PathLike):
        return choose_device(device)
    owner = owner_of(model[0] if isinstance(model, tuple) and model else model)
    state = (owner.parameters(), owner.buffers()) if isinstance(owner, nn.Module) else ()
    if (weight := next(itertools.chain(*state), None)) is None:
        return device
    if device is not None and choose_device(device) != weight.device:
        raise UsageError(f"the model is on {weight.device}: move it with .to({str(device)!r})")
    return weight.device
