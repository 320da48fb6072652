"""The log-loss of one batch of examples as a function of their inputs: what samplers see."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ..messages import warn
from .batching import Batching
from .caller import Caller, Route
from .evaluator import Answer, Evaluator
from .graphs import Graphs
from .losses import LogLoss
from .model import ModelView
from .record import Hits, Worst
from .state import Meter, Outside

S = TypeVar("S")

CLEAN_PASSES = 1  # two forwards: one for the clean loss, and one to see that it repeats
SATURATES = (
    "The model's outputs may be probabilities, which bfloat16 would round to 1, so the search runs "
    "at full precision: return logits, or leave out precision='bf16'."
)


@dataclass
class Boundary:
    """What all the batches of one call share."""

    caller: Caller
    loss: LogLoss
    batching: Batching
    graphs: Graphs | None
    count_passes: Callable[[float], object] = lambda passes: None
    seen_random: bool = False

    def __post_init__(self) -> None:
        if self.graphs:
            self.graphs.serve(self.caller.identity(), self.model.device)

    @property
    def model(self) -> ModelView:
        return self.caller.model


class Target(Outside):
    """Evaluates (B, K, D) inputs, counts the passes and remembers each example's worst."""

    clean: Answer  # set by `probe`

    def __init__(self, boundary: Boundary, all_x: Tensor, examples: slice) -> None:
        x = all_x[examples].to(boundary.model.device, boundary.model.dtype, copy=True).contiguous()
        self.boundary, self.examples, self.backend = boundary, examples, boundary.loss.backend
        self.x, self.input_shape = x.flatten(1), tuple(x.shape[1:])
        self.worst = Worst(self.backend, self.x)
        self.meter = Meter(lambda passes: boundary.count_passes(passes * len(x)))
        self._route: Route = "exact"

    def stand_in(self) -> None:
        """A step reaches the model through its evaluator."""

    def evaluator(
        self,
        draws: int,
        differentiate: bool = False,
        rivals: Tensor | None = None,
        remember: bool = True,
        route: Route | None = None,
    ) -> Evaluator:
        boundary, examples = self.boundary, self.examples
        owners = torch.arange(examples.start, examples.stop, device=self.x.device)
        return Evaluator(
            *(boundary.caller, route or self._route, boundary.loss, boundary.batching, self.meter),
            owners=owners[:, None].repeat(1, draws).flatten(),
            input_shape=self.input_shape,
            differentiate=differentiate,
            worst=self.worst if remember else None,
            rivals=rivals,
        )

    def forward(self, inputs: Tensor) -> Answer:
        return self.evaluator(inputs.shape[1])(inputs)

    @contextlib.contextmanager
    def searching(self) -> Iterator[Worst | None]:
        """Evaluators made inside may run at a lower precision, so their losses are no results.

        If they do, it yields the record that they keep in place of `worst`.
        """
        if not self.boundary.caller.is_rough or self._route == "rough":
            yield None
            return
        exact, self.worst, self._route = self.worst, Worst(self.backend, self.x), "rough"
        try:
            yield self.worst
        finally:
            self.worst, self._route = exact, "exact"

    def repeat(self, step: Callable[[S], object], state: S, times: int) -> None:
        """`step(state)`, so many times. See `target.state` for what a step may do."""
        graphs = self.boundary.graphs
        if graphs and not self.boundary.loss.inspected:  # that reads values, so no step may do it
            self._at_clean("plain")
        if not (graphs and graphs.repeat(step, state, times, self.meter)):
            for _ in range(times):
                step(state)

    @property
    def classes(self) -> Tensor | None:
        """(B,) true classes, or None unless the model is a classifier."""
        classes = self.boundary.loss.classes
        return None if classes is None else classes[self.examples]

    def hits(self, draws: int) -> Hits | None:
        return None if self.classes is None else Hits(self.classes, draws)

    def probe(self) -> None:
        """Evaluates the clean inputs twice, to see that the model is a fixed function.

        The second time is in the faster layout, if there is one, which must also change nothing.
        """
        caller, self.clean = self.boundary.caller, self._at_clean("plain")
        self.boundary.loss.require_non_negative()
        if caller.is_rough and self.boundary.loss.may_read_probabilities:
            caller.is_rough = False
            warn(SATURATES)
        with contextlib.suppress(Exception):  # what ran a moment ago can only fail for its layout
            if caller.layout and self._repeats("exact"):
                return
        caller.layout = None
        if self._repeats("plain") or self.boundary.seen_random:
            return
        self.boundary.seen_random = True
        warn(
            "The model is random in eval mode: the same input gave two losses. The estimators "
            "assume a fixed function, so turn its noise off or fix its seed."
        )

    def _at_clean(self, route: Route) -> Answer:
        return self.evaluator(1, remember=False, route=route)(self.x[:, None])

    def _repeats(self, route: Route) -> bool:
        clean, again = self.clean, self._at_clean(route)
        pairs = [(clean.log_loss, again.log_loss)]
        if route != "plain":  # a loss that is flat here would hide a change
            pairs.append((clean.logits, again.logits))
        return all(torch.allclose(*pair, 1e-4, 1e-4, equal_nan=True) for pair in pairs)

    def remember_clean(self) -> None:
        """Lets the clean input count as the worst."""
        self.worst.add(self.x[:, None], self.clean.log_loss)
