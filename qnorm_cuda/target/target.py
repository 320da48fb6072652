"""The log-loss of one batch of examples as a function of their inputs: what samplers see."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..messages import warn
from ..ops.signature import tiles_of
from ..ops.worst import SAW_NAN, SAW_ZERO, keep_worst
from .batching import Batching
from .losses import LogLoss
from .model import ModelView

CLEAN_PASSES = 1  # two forwards: one for the clean loss, and one to see that it repeats
NO_GRADIENT = (
    "the loss has no gradient with respect to the input: the model or the loss detaches it, or "
    "runs under no_grad. mc and ps_mh need no gradient, nor does QNormLoss with MonteCarlo"
)


@dataclass
class Boundary:
    """What all the batches of one call share."""

    model: ModelView
    loss: LogLoss
    batching: Batching
    count_passes: Callable[[float], object]
    seen_random: bool = False


class Evaluation(NamedTuple):
    log_loss: Tensor  # (B, K)
    logits: Tensor  # (B, K, C), where C is 0 unless the model is a classifier
    objective: Tensor  # (B, K): the log-loss, or that against one rival class alone
    gradient: Tensor  # (B, K, D), of the objective, where D is 0 unless it was asked for


class Target:
    """Evaluates (B, K, D) inputs, counts the passes and remembers each example's worst."""

    clean: Evaluation  # set by `probe`

    def __init__(self, boundary: Boundary, all_x: Tensor, examples: slice) -> None:
        x = all_x[examples].to(boundary.model.device, boundary.model.dtype, copy=True).contiguous()
        self.boundary, self.examples, self.backend = boundary, examples, boundary.loss.backend
        self.input_shape, self.passes = x.shape[1:], 0.0
        self.x = x.reshape(len(x), -1)
        self.worst_input = self.x.clone()
        self._worst = x.new_full((len(x), tiles_of(self.x.shape[1])), -math.inf)
        self._faults = x.new_zeros(len(x), dtype=torch.int64)
        self._owners = torch.arange(examples.start, examples.stop, device=x.device)

    def forward(self, inputs: Tensor) -> Evaluation:
        return self.record(inputs, self.evaluate(inputs, differentiate=False))

    def with_gradient(self, inputs: Tensor, rivals: Tensor | None = None) -> Evaluation:
        """`rivals` gives each row a class to aim at, or -1 for the loss itself."""
        return self.record(inputs, self.evaluate(inputs, differentiate=True, rivals=rivals))

    def record(self, inputs: Tensor, found: Evaluation) -> Evaluation:
        keep_worst(
            self.backend, inputs, found.log_loss, self.worst_input, self._worst, self._faults
        )
        return found

    @property
    def worst_log_loss(self) -> Tensor:
        return self._worst[:, 0]

    @property
    def saw_nan(self) -> Tensor:
        return self._faults & SAW_NAN > 0

    @property
    def saw_zero(self) -> Tensor:
        return self._faults & SAW_ZERO > 0

    @property
    def classes(self) -> Tensor | None:
        """(B,) true classes, or None unless the model is a classifier."""
        classes = self.boundary.loss.classes
        return None if classes is None else classes[self.examples]

    def correct(self, found: Evaluation) -> Tensor:
        """(B, K): whether a classifier's prediction is right. NaN is wrong."""
        assert self.classes is not None
        largest, predicted = found.logits.max(-1)
        return (predicted == self.classes[:, None]) & ~largest.isnan()

    def probe(self) -> None:
        """Evaluates the clean inputs, twice, to see that the model is a fixed function."""
        self.clean = self.evaluate(self.x[:, None], differentiate=False)
        first = self.clean.log_loss
        again = self.evaluate(self.x[:, None], differentiate=False).log_loss
        self.boundary.loss.require_non_negative()
        if self.boundary.seen_random or torch.allclose(first, again, 1e-4, 1e-4, equal_nan=True):
            return
        self.boundary.seen_random = True
        warn(
            "The model is random in eval mode: the same input gave two losses. The estimators "
            "assume a fixed function, so turn its noise off or fix its seed."
        )

    def evaluate(
        self, inputs: Tensor, differentiate: bool, rivals: Tensor | None = None
    ) -> Evaluation:
        """Leaves the record of the worst as it is."""
        examples, draws, size = inputs.shape
        rows, owners = inputs.view(-1, size), self._owners.repeat_interleave(draws)

        def call(part: slice) -> Evaluation:
            aims = None if rivals is None else rivals.flatten()[part]
            found = self._call_model(rows[part], owners[part], differentiate, aims)
            is_whole = len(found.log_loss) == len(rows)
            return found if is_whole else found._replace(gradient=found.gradient.clone())

        parts = self.boundary.batching.map(call, len(rows))
        passes = draws * (1 if differentiate else 0.5)
        self.passes += passes
        self.boundary.count_passes(passes * examples)
        joined = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        return Evaluation(*(tensor.unflatten(0, (examples, draws)) for tensor in joined))

    def _call_model(
        self, rows: Tensor, owners: Tensor, differentiate: bool, rivals: Tensor | None
    ) -> Evaluation:
        loss, nothing = self.boundary.loss, rows.new_empty(len(rows), 0)
        leaf = rows.detach().requires_grad_(differentiate)
        with torch.set_grad_enabled(differentiate):
            outputs = self.boundary.model(leaf.view(-1, *self.input_shape))
            loss.inspect(outputs, len(rows))
            logits = loss.logits(outputs, len(rows))
            objective = log_loss = loss(outputs, logits, loss.y[owners])
            if rivals is not None:
                objective = loss.against(logits, owners, rivals).where(rivals >= 0, log_loss)
            gradient = input_gradient(objective, leaf) if differentiate else nothing
        # What outlives the next call is copied, since a CUDA graph reuses its output buffers.
        logits = nothing if logits is None else logits.detach().clone()
        return Evaluation(log_loss.detach().to(rows), logits, objective.detach().to(rows), gradient)


def input_gradient(objective: Tensor, leaf: Tensor) -> Tensor:
    """Each row's gradient. Autograd skips the weights', and touches no `.grad`."""
    if not objective.requires_grad:
        raise RuntimeError(NO_GRADIENT)
    try:
        (gradient,) = torch.autograd.grad(objective.sum(), leaf, allow_unused=True)
    except RuntimeError as error:
        if "checkpoint" not in str(error).lower():
            raise
        raise RuntimeError(
            "reentrant activation checkpointing cannot give an input gradient alone: "
            "pass use_reentrant=False to torch.utils.checkpoint"
        ) from error
    if gradient is None:
        raise RuntimeError(NO_GRADIENT)
    return gradient.contiguous()
