"""The one way from a user's arguments to a `Problem`."""

from collections.abc import Callable, Container

import torch
from torch import Tensor, nn

from ..messages import Notice, UsageError, warn
from ..model.model import Forward, Model
from ..model.outputs import OutputKind, logits_of
from ..model.probe import probe
from ..model.problem import Problem
from ..model.state import Meter
from ..model.task import CrossEntropy, OwnLoss
from ..model.watch import WithLogits
from ..ops.backend import choose_backend
from ..ops.random import Streams
from ..perturbations.inputs import Bounds, Inputs
from ..perturbations.region import Batch, Perturbation
from ..perturbations.transform import Transform
from .arguments import Options, read_extra, read_graphs, read_index, read_seed

SATURATES = (
    "The model's outputs may be probabilities, which bfloat16 would round to 1, so the search runs "
    "at full precision: return logits, or leave out precision='bf16'."
)
OTHER_TASKS = ("multi_label_classification", "regression")  # as transformers names them


class Session:
    """One call's model, task and perturbation, which all its batches share.

    Attributes:
        report: Is told of every pass, summed over the examples.
        tolerated: Those of the probe's faults under which the caller's result is still right.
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
        self.seed = read_seed(options["seed"])
        self.backend = choose_backend(options["backend"], device)
        with torch.inference_mode(False):  # autograd must be able to save the labels
            self._index = read_index(options["index"], len(x)).to(device)
            rest = y.to(device), options["outputs"], self.backend
            loss = options["loss"]
            self.task = CrossEntropy(*rest) if loss is None else OwnLoss(loss, *rest)
        self.report: Callable[[float], object] = lambda passes: None
        self.extra = read_extra(options["extra"], len(x))
        self.tolerated: Container[Notice] = ()

    def open(self, examples: slice, uses_gradient: bool, check_model: bool = True) -> Problem:
        """Call it inside `model.sampling()`."""
        model = self.model
        x = self.x[examples].to(model.device, model.dtype, copy=True).contiguous()
        batch = Batch(x, examples, self.backend, uses_gradient)
        streams = Streams(self.seed, self._index[examples])
        meter = Meter(lambda passes: self.report(passes * len(x)))
        region = self._region_of(batch)
        extra = {name: rows[examples].to(x.device, copy=True) for name, rows in self.extra.items()}
        problem = Problem(model, self.task, batch, extra, region, streams, meter)
        if check_model or model.is_rough or model.graphs:  # a graph must suit the checked step too
            problem.keep_records()
        if check_model:
            self._check(problem)
        return problem

    def _check(self, problem: Problem) -> None:
        model, fault = self.model, probe(problem)
        if isinstance(self.task, CrossEntropy):
            require_one_class(model.parts())
        # The released attack trains in the model's own mode, and gives no figure.
        if fault and fault not in self.tolerated and not model.may_mix_rows:
            raise UsageError(fault.text)
        if model.graphs:
            model.graphs.require_steady(fault is None)
        if model.is_rough and self.task.may_read_probabilities:
            model.is_rough = False
            warn(SATURATES)


def require_one_class(module: nn.Module) -> None:
    for part in module.modules():
        if (task := getattr(vars(part).get("config"), "problem_type", None)) in OTHER_TASKS:
            raise UsageError(
                f"the model's config has problem_type={task!r}, so cross-entropy over its outputs "
                "would mean nothing: pass loss=(outputs, y) -> (B,), or --loss"
            )


def predict(
    model: Forward, x: Tensor, extra: dict[str, Tensor], outputs: OutputKind, batch_size: int | None
) -> Tensor:
    """A classifier's logits on the CPU, called as the estimators would call it."""

    def logits_at(rows: slice) -> Tensor:
        beside = {name: t[rows].to(wrapped.device, copy=True) for name, t in extra.items()}
        given = x[rows].to(wrapped.device)
        return logits_of(wrapped(given, beside), len(given), outputs).to("cpu", copy=True)

    with (wrapped := Model(model, x, batch_size)).sampling():
        return torch.cat(wrapped.batching.each(len(x), logits_at))


def with_logits(network: nn.Module, x: Tensor) -> nn.Module:
    """For a caller that runs it itself: `logits_of` then reads past a final softmax or sigmoid."""
    wrapped = Model(network, x)
    with wrapped.sampling():
        wrapped(x.to(wrapped.device), {})
    return WithLogits(network) if wrapped.traits.squashes else network


def perturb(x: Tensor, perturbation: Perturbation, seed: int, index: Tensor) -> Tensor:
    """One random perturbation of each of a batch of images, as for data augmentation."""
    batch = Batch(x, slice(0, len(x)), choose_backend("auto", x.device))
    region = perturbation.place(Inputs(x[:0], None, x.dtype))(batch)
    changed = x.new_empty(len(x), 1, x[0].numel())
    region.write(changed, region.draw(Streams(seed, index).take(1)))
    return changed.view_as(x)
