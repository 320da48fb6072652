"""One batch of examples as a function from points to losses. It is all that a method sees."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..ops.classes import score_classes
from ..ops.random import Streams
from ..perturbations.region import Batch, Region
from .backward import input_gradient
from .margins import Margins
from .model import Model, Route
from .record import GradientWatch, Worst
from .rows import put_rows, take_rows
from .state import Fresh, Meter, Scratch
from .task import Task

S = TypeVar("S")

UNDERFLOW = -80  # of the log-loss: float32 ends near exp(-87)


class Scores(NamedTuple):
    """What the model gave at K points an example."""

    log_loss: Tensor  # (B, K)
    logits: Tensor  # (B, K, C), where C is 0 unless the model is a classifier
    objective: Tensor  # (B, K): the log-loss, or that against one rival class alone
    is_right: Tensor  # (B, K): 1 or 0, for a classifier. NaN is wrong
    gradient: Tensor  # (B, K, P), of the objective, where P is 0 unless it was asked for


class Chunk(NamedTuple):
    """The memory of the rows that go into one call of the model, as `score_classes` takes it."""

    logits: Tensor
    log_loss: Tensor
    objective: Tensor
    slope: Tensor  # of the objective, in the logits
    is_right: Tensor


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

    worst: Worst
    host_only = ("x", "examples", "streams", "clean", "may_go_flat")
    # These have a row for each example.
    given, records = (
        ("x", "y", "classes", "extra", "region"),
        ("worst", "gradients", "_worst_point"),
    )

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
        self._start_records()
        self._route: Route = "exact"
        self._fresh, self._like = Fresh(), self.x.new_empty(0)
        self._any_rival = streams.index.new_full((1,), -1)
        self.clean: Scores | None = None
        self.may_go_flat = False
        self._take_labels()

    def __len__(self) -> int:
        return self.y.shape[0]

    def __call__(
        self,
        points: Tensor,
        scratch: Scratch | None = None,
        *,
        gradient: bool = False,
        rivals: Tensor | None = None,
        inputs: Tensor | None = None,
        remember: bool = True,
        watch: bool = True,
        route: Route | None = None,
    ) -> Scores:
        """Calls the model on (B, K, P) points, or on the `inputs` that were made from them.

        Args:
            scratch: A sampler that passes its own gets its results in the same memory at each step.
            rivals: (B, K) the one wrong class that each row's objective concerns, or -1 for all.
            remember: Whether these inputs may count as the worst.
            watch: Whether these gradients count towards `lacks_gradient`.
        """
        scratch, route = scratch or Scratch(), route or self._route
        inputs = self.inputs_at(points, scratch) if inputs is None else inputs
        examples, draws, _ = inputs.shape
        rows, total = inputs.view(-1, *self.input_shape), examples * draws
        self.model.require_in_order(total, examples)
        for attempt in self.model.batching.attempts(total):
            with attempt as some:
                slopes = self._call_model(rows, some, draws, scratch, gradient, rivals, route)
        self.meter.add(draws * (1 if gradient else 0.5))
        found = scratch.once("scores", lambda: by_example(self._chunk(scratch, total), examples))
        if remember:
            self.worst.add(inputs, found.log_loss)
            if self._worst_point and route != "rough":
                self._worst_point.add(points, found.log_loss)
        if slopes is None:
            return found
        found = Scores(*found[:-1], self.region.pull_back(points, slopes.view_as(inputs)))
        self.task.follow_underflow(found.objective, found.gradient)
        if watch:
            self.gradients.add(found.gradient, found.log_loss, scratch)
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
        other.task = Margins(self.task)
        other._start_records()
        other._take_labels()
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
    def only(self, rows: Tensor, streams: Streams | None = None) -> Iterator["Problem"]:
        """Some of the examples, in order, with their rows of `streams`.

        What they meet joins these records, and their passes the mean.
        """
        part, is_whole = copy.copy(self), len(rows) == len(self)
        part.meter = Meter(lambda passes: self.meter.add(passes * len(rows) / len(self)))
        if streams:
            part.streams = Streams(streams.seed, streams.index[rows])
        for name in () if is_whole else (*self.given, *self.records):
            vars(part)[name] = take_rows(vars(self)[name], rows)
        yield part
        for name in () if is_whole else self.records:
            put_rows(vars(self)[name], rows, vars(part)[name])

    def worst_point(self) -> Tensor:
        """(B, 1, P): a copy of each example's worst point so far, for the region `for_ascent`."""
        return (self._worst_point or self.worst).point[:, None].clone()

    def worst_transform(self) -> dict[str, Tensor]:
        return self.region.describe(self._worst_point.point) if self._worst_point else {}

    def draw(self, count: int) -> Tensor:
        """`count` fresh, independent points for each example."""
        return self.region.draw(self.streams.take(count))

    def stacks(self, draws: int) -> list[int]:
        """Splits each example's independent draws into groups that fill a model call."""
        groups = self.model.batching.stacks(draws, len(self))
        return [size for size, times in groups for _ in range(times)]

    def repeat(self, step: Callable[[S], object], state: S, times: int) -> None:
        """`step(state)`, so many times, as a CUDA graph if it can be. See `model.state`."""
        graphs = self.model.graphs
        if graphs and not self.task.is_inspected:  # that reads values, so no step may do it
            self(self.x[:, None], inputs=self.x[:, None], remember=False, route="plain")
        if not (graphs and graphs.repeat(step, state, times, self.meter)):
            for _ in range(times):
                step(state)

    @contextlib.contextmanager
    def searching(self, only: bool = True) -> Iterator[Worst | None]:
        """Calls that `only` search may run at a lower precision, so their losses are no results.

        If they do, it yields the record that they keep in place of `worst`.
        """
        if not (only and self.model.is_rough) or self._route == "rough":
            yield None
            return
        exact, self.worst, self._route = self.worst, Worst(self.backend, self.x), "rough"
        try:
            yield self.worst
        finally:
            self.worst, self._route = exact, "exact"

    def _start_records(self) -> None:
        self.worst = Worst(self.backend, self.x)
        self.gradients, self._worst_point = GradientWatch(self.backend, self.x), None
        if self.region.describes_points:
            origin = self.region.new_points(1)[:, 0].zero_()
            self._worst_point = Worst(self.backend, origin, self.x.dtype)

    def _take_labels(self) -> None:
        classes = self.task.classes
        self.y = self.task.y[self.examples]
        self.classes = None if classes is None else classes[self.examples]

    def _call_model(
        self,
        rows: Tensor,
        some: slice,
        draws: int,
        scratch: Scratch,
        differentiate: bool,
        rivals: Tensor | None,
        route: Route,
    ) -> Tensor | None:
        """Fills in some rows' results. Returns where all the rows' gradients will be."""
        task, count, total = self.task, some.stop - some.start, rows.shape[0]
        leaf = (rows if count == total else rows[some]).detach().requires_grad_(differentiate)
        given = self._fresh("input", leaf, dtype=self.model.input_dtype).detach()
        with torch.set_grad_enabled(differentiate):
            extra = self.extra_of(self._owners(scratch, draws)[some]) if self.extra else {}
            outputs = self.model(given.copy_(leaf), extra, route)
            logits = self.logits(outputs, count)
            chunk = self._chunk(scratch, total, some)
            starts: dict[Tensor, Tensor] = {}  # of the backward, with the objective's gradient
            if logits is not None and self.classes is not None:
                logits = logits.to(self._like).contiguous()
                aims = self._any_rival if rivals is None else rivals.view(-1)
                place = some.start, draws, int(isinstance(task, Margins))
                score_classes(self.backend, *chunk, logits.detach(), self.classes, aims, *place)
                starts = {logits: chunk.slope}
            if not task.is_fused:
                y = self.y.index_select(0, self._owners(scratch, draws)[some])
                has_rival = None if rivals is None else rivals.view(-1)[some] >= 0
                starts = with_own_loss(chunk, logits, task.log_loss(outputs, logits, y), has_rival)
        if not differentiate:
            return None
        gradient = input_gradient(starts, leaf)
        if count == total and gradient.is_contiguous():
            return gradient
        scratch("gradient", rows)[some].copy_(gradient)
        return scratch("gradient", rows)

    def _owners(self, scratch: Scratch, draws: int) -> Tensor:
        """Each row's example."""
        rows = len(self) * draws
        return scratch.once("owners", lambda: torch.arange(rows, device=self.device) // draws)

    def _chunk(self, scratch: Scratch, total: int, rows: slice = slice(None)) -> Chunk:
        def make_whole() -> Chunk:
            logits, slope = scratch("by class", self._like, (2, total, self.task.width))
            log_loss, objective = scratch("by row", self._like, (2, total))
            is_right = scratch("is right", self._any_rival, [total])
            return Chunk(logits, log_loss, objective, slope, is_right)

        return scratch.once(
            (rows.start, rows.stop), lambda: Chunk._make(whole[rows] for whole in make_whole())
        )


def with_own_loss(
    chunk: Chunk, logits: Tensor | None, log_loss: Tensor, has_rival: Tensor | None
) -> dict[Tensor, Tensor]:
    """Puts the task's loss in place of the cross-entropy, but not in objectives against rivals."""
    chunk.log_loss.copy_(log_loss.detach())
    if logits is None or has_rival is None:
        chunk.objective.copy_(chunk.log_loss)
        return {log_loss: torch.ones_like(log_loss)}
    torch.where(has_rival, chunk.objective, chunk.log_loss, out=chunk.objective)
    return {log_loss: (~has_rival).to(log_loss), logits: chunk.slope.where(has_rival[:, None], 0)}


def by_example(whole: Chunk, examples: int) -> Scores:
    logits, log_loss, objective, _, is_right = (rows.unflatten(0, (examples, -1)) for rows in whole)
    return Scores(log_loss, logits, objective, is_right, gradient=logits[..., :0])
