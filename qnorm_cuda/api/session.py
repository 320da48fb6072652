"""The one way from a user's arguments to a `Problem`."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..messages import Notice, warn
from ..model.model import Forward, Model
from ..model.outputs import OutputKind, find_scores, to_logits
from ..model.probe import probe
from ..model.problem import Problem
from ..model.state import Meter
from ..model.task import CrossEntropy, OwnLoss
from ..ops.backend import choose_backend
from ..ops.random import Streams
from ..perturbations.inputs import Bounds, Inputs
from ..perturbations.region import Batch, Perturbation
from ..perturbations.transform import Transform
from .arguments import Options, read_extra, read_graphs, read_index, read_seed


class Session:
    """One call's model, task and perturbation, which all its batches share.

    Attributes:
        report: Is told of every pass, summed over the examples.
    """

    def __init__(
        self,
        model: Forward,
        x: Tensor,
        y: Tensor,
        perturbation: Perturbation,
        bounds: Bounds,
        options: Options,
    ) -> None:
        has_functions = options["loss"] is not None or isinstance(perturbation, Transform)
        graphs = read_graphs(options["graphs"])
        shortcuts = graphs, options["compile"], options["precision"], has_functions
        self.model, self.x = Model(model, x, options["batch_size"], *shortcuts), x
        device = self.model.device
        self._region_of = perturbation.place(Inputs(x, bounds, self.model.input_dtype))
        self.seed, self.backend = (
            read_seed(options["seed"]),
            choose_backend(options["backend"], device),
        )
        with torch.inference_mode(False):  # autograd must be able to save the labels
            self._index = read_index(options["index"], len(x)).to(device)
            rest = y.to(device), options["outputs"], self.backend
            loss = options["loss"]
            self.task = CrossEntropy(*rest) if loss is None else OwnLoss(loss, *rest)
        self.report: Callable[[float], object] = lambda passes: None
        self.extra = read_extra(options["extra"], len(x))
        self._given: set[Notice] = set()

    def open(self, examples: slice, uses_gradient: bool, check_model: bool = True) -> Problem:
        """Call it inside `model.sampling()`."""
        model = self.model
        x = self.x[examples].to(model.device, model.dtype, copy=True).contiguous()
        batch = Batch(x, examples, self.backend, uses_gradient)
        streams = Streams(self.seed, self._index[examples])
        meter = Meter(lambda passes: self.report(passes * len(x)))
        region = self._region_of(batch)
        extra = {name: rows[examples].to(x.device, copy=True) for name, rows in self.extra.items()}
        problem = Problem(model, self.task, batch, extra, region, streams, meter, uses_gradient)
        notices = probe(problem) if check_model else []
        if check_model and model.graphs:
            model.graphs.require_steady(not notices)
        for notice in notices:
            if notice not in self._given:
                self._given.add(notice)
                warn(notice.text, notice.kind)
        return problem


def predict(
    model: Forward, x: Tensor, extra: dict[str, Tensor], outputs: OutputKind, batch_size: int | None
) -> Tensor:
    """A classifier's logits on the CPU, called as the estimators would call it."""
    wrapped, parts = Model(model, x, batch_size), []
    with wrapped.sampling():
        for attempt in wrapped.batching.attempts(len(x)):
            with attempt as rows:
                given = x[rows].to(wrapped.device, wrapped.input_dtype, copy=True)
                beside = {name: t[rows].to(wrapped.device, copy=True) for name, t in extra.items()}
                logits = to_logits(find_scores(wrapped(given, beside), len(given)), outputs)
                parts.append(logits.to("cpu", copy=True))
    return torch.cat(parts)


def perturb(x: Tensor, perturbation: Perturbation, seed: int, index: Tensor) -> Tensor:
    """One random perturbation of each of a batch of images, as for data augmentation."""
    batch = Batch(x, slice(0, len(x)), choose_backend("auto", x.device))
    region = perturbation.place(Inputs(x[:0], None, x.dtype))(batch)
    changed = x.new_empty(len(x), 1, x[0].numel())
    region.write(changed, region.draw(Streams(seed, index).take(1)))
    return changed.view_as(x)
