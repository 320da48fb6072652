"""One batch of examples as a function from points to losses. It is all that a method sees."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..ops.cross_entropy import log_ce, log_cross_entropy
from ..ops.margin import class_margins
from ..ops.random import Streams
from ..perturbations.region import Batch, Region
from .backward import input_gradient
from .margins import Margins
from .model import Model, Route
from .record import GradientWatch, Worst
from .rivals import Duels, Hits
from .state import Fresh, Meter, Scratch, some_examples
from .task import Task

S = TypeVar("S")

UNDERFLOW = -80  # of the log-loss: float32 ends near exp(-87)


class Scores(NamedTuple):
    """What the model gave at K points an example."""

    log_loss: Tensor  # (B, K)
    logits: Tensor  # (B, K, C), where C is 0 unless the model is a classifier
    objective: Tensor  # (B, K): the log-loss, or that against one rival class alone
    gradient: Tensor  # (B, K, P), of the objective, where P is 0 unless it was asked for


class Chunk(NamedTuple):
    """The memory of the rows that go into one call of the model."""

    rows: slice
    owners: Tensor  # each row's example
    y: Tensor
    log_loss: Tensor
    logits: Tensor
    objective: Tensor
    slope: Tensor  # of the objective, in the logits


class Problem:
    """Scores points of a region, counts the passes, and remembers each example's worst input.

    Attributes:
        x: The (B, D) clean inputs.
        streams: Hands out this batch's random numbers.
        uses_gradient: Whether the method may ask for gradients.
        clean: The scores of x itself, once the model has been probed.
        may_go_flat: Whether the probe found that a clean loss of 0 may hide a gradient.
        classes: (B,) true classes, or None unless the model is a classifier.
    """

    host_only = ("x", "examples", "streams", "clean", "may_go_flat", "classes")
    by_example = ("x", "y", "classes", "extra", "region", "worst", "gradients", "_worst_point")

    def __init__(
        self,
        model: Model,
        task: Task,
        batch: Batch,
        extra: dict[str, Tensor],
        region: Region,
        streams: Streams,
        meter: Meter,
        uses_gradient: bool,
    ) -> None:
        self.model, self.task, self.region, self.backend = model, task, region, batch.backend
        self.streams, self.meter, self.uses_gradient = streams, meter, uses_gradient
        self.x, self.examples = batch.x.flatten(1), batch.examples
        self.input_shape, self.device = tuple(batch.x.shape[1:]), batch.x.device
        self.extra = tuple(extra.items())  # a dict cannot be part of a step's state
        self.worst, self.gradients = Worst(self.backend, self.x), GradientWatch(self.x)
        self._worst_point = None
        if region.describes_points:
            self._worst_point = Worst(self.backend, region.new_points(1)[:, 0].zero_())
        self._route: Route = "exact"
        self._fresh, self._like = Fresh(), self.x.new_empty(0)
        self.clean: Scores | None = None
        self.may_go_flat = False
        self._take_labels()

    def __len__(self) -> int:
        return len(self.y)

    def __call__(
        self,
        points: Tensor,
        scratch: Scratch | None = None,
        *,
        gradient: bool = False,
        duels: Duels | None = None,
        inputs: Tensor | None = None,
        remember: bool = True,
        route: Route | None = None,
    ) -> Scores:
        """Calls the model on (B, K, P) points, or on the `inputs` that were made from them.

        A sampler passes its `scratch`, and then gets its results in the same memory at each step.
        """
        scratch, route = scratch or Scratch(), route or self._route
        inputs = self.inputs_at(points, scratch) if inputs is None else inputs
        rows = inputs.view(-1, *self.input_shape)
        self.model.require_in_order(rows.shape[0], len(self))
        for attempt in self.model.batching.attempts(rows.shape[0]):
            with attempt as some:
                slopes = self._call_model(rows, some, scratch, gradient, duels, route)
        whole = self._chunk(scratch, rows.shape[0], slice(0, rows.shape[0]), duels)
        if self.task.is_fused and not gradient:  # so one launch serves all the model's calls
            self._score_fused(whole, duels, scratch)
        self.meter.add(inputs.shape[1] * (1 if gradient else 0.5))
        found = scratch.once("scores", lambda: by_example(whole, inputs.shape[:2]))
        if remember:
            self.worst.add(inputs, found.log_loss)
            if self._worst_point and route != "rough":
                widened = scratch("widened", found.log_loss, dtype=points.dtype)
                self._worst_point.add(points, widened.copy_(found.log_loss))
        if slopes is None:
            return found
        found = found._replace(gradient=self.region.pull_back(points, slopes.view_as(inputs)))
        self.task.follow_underflow(found.objective, found.gradient)
        self.gradients.add(found.gradient, found.log_loss)
        return found

    def inputs_at(self, points: Tensor, scratch: Scratch | None = None) -> Tensor:
        """The (B, K, D) inputs that the points stand for."""
        if self.region.points_are_inputs:
            return points
        shape = (*points.shape[:2], *self.input_shape)
        inputs = (scratch or Scratch())("inputs", self._like, shape).flatten(2)
        self.region.write(inputs, points)
        return inputs

    def extra_of(self, owners: Tensor) -> dict[str, Tensor]:
        """The model's side inputs, for rows that belong to these examples."""
        return {name: rows.index_select(0, owners) for name, rows in self.extra}

    def logits(self, outputs: Any, rows: int) -> Tensor | None:
        """The task's, which on their first sight may also change the form of its labels."""
        is_first, logits = not self.task.is_inspected, self.task.logits(outputs, rows)
        if is_first:
            self._take_labels()
        return logits

    def lacks_gradient(self) -> Tensor:
        """(B,): whether most gradients were zero or not finite, though the loss is not constant."""
        assert self.clean
        clean = self.clean.log_loss[:, 0]
        moved = self.gradients.saw_change(clean, self.worst.log_loss)
        return self.gradients.were_unusable & (moved | (clean < UNDERFLOW) & self.may_go_flat)

    def remember_clean(self) -> Scores:
        """Lets the clean input count as the worst, and returns its scores."""
        assert self.clean
        self.worst.add(self.x[:, None], self.clean.log_loss)
        return self.clean

    def for_ascent(self) -> "Problem":
        """The same batch and records, with points that projected ascent can move."""
        if (region := self.region.for_ascent()) is self.region:
            return self
        other = copy.copy(self)
        other.region = region
        return other

    def by_margin(self) -> "Problem":
        """The same batch under the task `Margins`, with records of its own."""
        assert self.clean
        other = copy.copy(self)
        other.task = Margins(self.task, self.x.dtype)
        other.worst, other.gradients = Worst(self.backend, self.x), GradientWatch(self.x)
        other._take_labels()
        other._worst_point = self._worst_point and Worst(self.backend, self._worst_point.point)
        other.may_go_flat = False
        lead = other.task.log_loss(None, self.clean.logits[:, 0], other.y)[:, None]
        other.clean = self.clean._replace(log_loss=lead, objective=lead)
        return other

    def adopt_worst(self, other: "Problem") -> Scores:
        """Scores the worst inputs of a problem `by_margin`, and makes them this one's."""
        found = self(other.worst.point[:, None], inputs=other.worst.point[:, None], remember=False)
        self.worst.add(other.worst.point[:, None], found.log_loss)
        self.worst.point.copy_(other.worst.point)  # even where its loss is 0 or NaN
        if self._worst_point and other._worst_point:
            self._worst_point.point.copy_(other._worst_point.point)
        return found

    @contextlib.contextmanager
    def only(self, rows: Tensor) -> Iterator["Problem"]:
        """Some of the examples. What they meet joins these records, and their passes the mean."""
        part, names = copy.copy(self), self.by_example
        part.meter = Meter(lambda passes: self.meter.add(passes * len(rows) / len(self)))
        with some_examples(tuple(vars(self)[name] for name in names), rows, len(self)) as own:
            vars(part).update(zip(names, own, strict=True))
            yield part

    def worst_point(self) -> Tensor:
        """(B, 1, P): a copy of each example's worst point so far, for the region `for_ascent`."""
        return (self._worst_point or self.worst).point[:, None].clone()

    def worst_transform(self) -> dict[str, Tensor]:
        return self.region.describe(self._worst_point.point) if self._worst_point else {}

    def draw(self, count: int) -> Tensor:
        """`count` fresh, independent points for each example."""
        return self.region.draw(self.streams.take(count))

    def stacks(self, draws: int, abreast: int = 1) -> list[int]:
        """Splits each example's independent draws into groups that fill a model call."""
        groups = self.model.batching.stacks(draws, len(self), abreast)
        return [size for size, times in groups for _ in range(times)]

    def hits(self, draws: int) -> Hits | None:
        return None if self.classes is None else Hits(self.classes, draws)

    def repeat(self, step: Callable[[S], object], state: S, times: int) -> None:
        """`step(state)`, so many times, as a CUDA graph if it can be. See `model.state`."""
        graphs = self.model.graphs
        if graphs and not self.task.is_inspected:  # that reads values, so no step may do it
            self(self.x[:, None], inputs=self.x[:, None], remember=False, route="plain")
        if not (graphs and graphs.repeat(step, state, times, self.meter)):
            for _ in range(times):
                step(state)

    @contextlib.contextmanager
    def searching(self) -> Iterator[Worst | None]:
        """Calls inside may run at a lower precision, so their losses are no results.

        If they do, it yields the record that they keep in place of `worst`.
        """
        if not self.model.is_rough or self._route == "rough":
            yield None
            return
        exact, self.worst, self._route = self.worst, Worst(self.backend, self.x), "rough"
        try:
            yield self.worst
        finally:
            self.worst, self._route = exact, "exact"

    def _take_labels(self) -> None:
        classes = self.task.classes
        self.y = self.task.y[self.examples]
        self.classes = None if classes is None else classes[self.examples]

    def _call_model(
        self,
        rows: Tensor,
        some: slice,
        scratch: Scratch,
        differentiate: bool,
        duels: Duels | None,
        route: Route,
    ) -> Tensor | None:
        """Fills in some rows' results. Returns where all the rows' gradients will be."""
        task, count, total = self.task, some.stop - some.start, rows.shape[0]
        leaf = (rows if count == total else rows[some]).detach().requires_grad_(differentiate)
        given = self._fresh("input", leaf, dtype=self.model.input_dtype).detach()
        with torch.set_grad_enabled(differentiate):
            extra = self.extra_of(self._owners(scratch, total, some)) if self.extra else {}
            outputs = self.model(given.copy_(leaf), extra, route)
            logits = self.logits(outputs, count)
            chunk = self._chunk(scratch, total, some, duels)
            if logits is not None:
                chunk.logits.copy_(logits.detach())  # a model may reuse its output's memory
            if task.is_fused and not differentiate:
                return None
            start, upstream = self._score(outputs, logits, chunk, duels, scratch)
        if not differentiate:
            return None
        gradient = input_gradient(start, upstream, leaf)
        if count == total and gradient.is_contiguous():
            return gradient
        scratch("gradient", rows)[some].copy_(gradient)
        return scratch("gradient", rows)

    def _score(
        self,
        outputs: Any,
        logits: Tensor | None,
        chunk: Chunk,
        duels: Duels | None,
        scratch: Scratch,
    ) -> tuple[Tensor, Tensor]:
        """Returns where the backward starts, and the objective's gradient there."""
        if logits is not None and self.task.is_fused and logits.dtype == chunk.logits.dtype:
            self._score_fused(chunk, duels, scratch)
            return logits.to(self.device), chunk.slope
        result = self.task.log_loss(outputs, logits, self._labels(chunk))
        chunk.log_loss.copy_(result.detach())
        if duels and logits is not None:
            narrowed = duels.narrow(logits.to(self.device), chunk.rows)
            against = log_ce(self.backend, narrowed, duels.classes[chunk.rows])
            result = against.where(duels.has_rival[chunk.rows], result)
        chunk.objective.copy_(result.detach())
        return result, torch.ones_like(result)

    def _score_fused(self, chunk: Chunk, duels: Duels | None, scratch: Scratch) -> None:
        y = self._labels(chunk)
        if isinstance(self.task, Margins):
            rivals = duels.rivals[chunk.rows] if duels else scratch("rivals", y).fill_(-1)
            margin = chunk.objective if duels else scratch("margin", chunk.objective)
            class_margins(
                self.backend, chunk.logits, y, rivals, chunk.log_loss, margin, chunk.slope
            )
            return
        log_cross_entropy(self.backend, chunk.logits, y, chunk.log_loss, chunk.slope)
        if duels:
            narrowed = duels.narrow(chunk.logits, chunk.rows, scratch("narrowed", chunk.logits))
            log_cross_entropy(self.backend, narrowed, y, chunk.objective, chunk.slope)

    def _labels(self, chunk: Chunk) -> Tensor:
        return torch.index_select(self.y, 0, chunk.owners, out=chunk.y)

    def _owners(self, scratch: Scratch, total: int, rows: slice) -> Tensor:
        def make() -> Tensor:
            return torch.arange(total, device=self.device) // (total // len(self))

        return scratch.once("owners", make)[rows]

    def _chunk(self, scratch: Scratch, total: int, rows: slice, duels: Duels | None) -> Chunk:
        def make() -> Chunk:
            log_loss = scratch("log-loss", self._like, [total])[rows]
            logits = scratch("logits", self._like, (total, self.task.width))[rows]
            objective = scratch("objective", self._like, [total])[rows]
            objective = log_loss if self.task.is_fused and not duels else objective
            owners = self._owners(scratch, total, rows)
            y = scratch("y", self.y, (len(owners), *self.y.shape[1:]))
            return Chunk(rows, owners, y, log_loss, logits, objective, scratch("slope", logits))

        return scratch.once((rows.start, rows.stop), make)


def by_example(whole: Chunk, shape: torch.Size) -> Scores:
    log_loss, logits, objective = (
        rows.unflatten(0, shape) for rows in (whole.log_loss, whole.logits, whole.objective)
    )
    return Scores(log_loss, logits, objective, gradient=logits[..., :0])
