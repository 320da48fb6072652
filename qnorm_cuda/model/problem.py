"""One batch of examples as a function from points to losses. It is all that a method sees."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..ops.classes import score_classes
from ..ops.random import Streams
from ..perturbations.region import Batch, Region
from .backward import Start, input_gradient
from .margins import Margins
from .model import Model, Route
from .record import GradientWatch, Worst
from .rows import put_rows, take_rows
from .state import Meter, Scratch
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
        worst: It keeps a transform's parameters, and otherwise the inputs themselves.
        keeps_records: Whether it has `worst` and `gradients`.
    """

    host_only = ("x", "examples", "streams", "clean", "may_go_flat")
    per_example = ("x", "y", "classes", "extra", "region")

    def __init__(
        self,
        model: Model,
        task: Task,
        batch: Batch,
        extra: dict[str, Tensor],
        region: Region,
        streams: Streams,
        meter: Meter,
    ) -> None:
        self.model, self.task, self.region, self.backend = model, task, region, batch.backend
        self.streams, self.meter, self.uses_gradient = streams, meter, batch.uses_gradient
        self.x, self.examples = batch.x.flatten(1), batch.examples
        self.input_shape, self.device = tuple(batch.x.shape[1:]), batch.x.device
        self.extra = tuple(extra.items())  # a dict cannot be part of a step's state
        self._route: Route = "exact"
        self._like, self._any_rival = self.x.new_empty(0), streams.index.new_full((1,), -1)
        self.clean: Scores | None = None
        self.may_go_flat, self.keeps_records = False, False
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
    ) -> Scores:
        """Calls the model on (B, K, P) points, or on the `inputs` that were made from them.

        Args:
            scratch: A sampler that passes its own gets its results in the same memory at each step.
            rivals: (B, K) the one wrong class that each row's objective concerns, or -1 for all.
            remember: Whether these inputs may count as the worst.
            watch: Whether these gradients count towards `lacks_gradient`.
        """
        scratch = scratch or Scratch()
        inputs = self.inputs_at(points, scratch) if inputs is None else inputs
        examples, draws, _ = inputs.shape
        rows, total = inputs.view(-1, *self.input_shape), examples * draws
        self.model.require_in_order(total, examples)
        slopes = self.model.batching.each(
            total, lambda some: self._call_model(rows, some, draws, scratch, gradient, rivals)
        )
        self.meter.add(draws if gradient else draws / 2)
        found = scratch.once("scores", self._new_scores, draws)
        if gradient:
            is_whole = len(slopes) == 1 and slopes[0].is_contiguous()
            slope = slopes[0] if is_whole else torch.cat(slopes, out=scratch("gradient", rows))
            found = Scores(*found[:-1], self.region.pull_back(points, slope.view_as(inputs)))
            self.task.follow_underflow(found.objective, found.gradient)
        if self.keeps_records:
            kept = points if self.region.describes_points else inputs
            self.record(kept, found, scratch, remember, watch and gradient)
        return found

    def record(
        self, kept: Tensor, found: Scores, scratch: Scratch, remember: bool, watch: bool
    ) -> None:
        if watch:
            self.gradients.add(
                found.gradient, self.worst.arguments(kept, found.log_loss), remember, scratch
            )
        elif remember:
            self.worst.add(kept, found.log_loss)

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

    def keep_records(self) -> None:
        """From now on. Most training steps have no use for them."""
        if not self.keeps_records:
            self.worst, self.gradients = self._new_worst(), GradientWatch(self.backend, self.x)
        self.keeps_records = True

    def lacks_gradient(self) -> Tensor:
        """(B,): whether most gradients were zero or not finite, though the loss is not constant."""
        assert self.clean
        if not (unusable := self.gradients.were_unusable).any():
            return unusable
        clean = self.clean.log_loss[:, 0]
        moved = self.gradients.saw_change(clean, self.worst.log_loss)
        return unusable & (moved | (clean < UNDERFLOW) & self.may_go_flat)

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
        other.task, other.keeps_records = Margins(self.task), False
        other.keep_records()
        other._take_labels()
        other.may_go_flat = False
        lead = other.task.log_loss(None, self.clean.logits[:, 0], other.y)[:, None]
        other.clean = self.clean._replace(log_loss=lead, objective=lead)
        return other

    def adopt_worst(self, other: "Problem") -> Scores:
        """Scores the worst inputs of a problem `by_margin`, and makes them this one's."""
        point = other.worst.point[:, None]
        found = self(point, inputs=None if self.region.describes_points else point)
        self.worst.point.copy_(other.worst.point)  # even where its loss is 0 or NaN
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
        records = ("worst", "gradients") if self.keeps_records else ()
        for name in () if is_whole else (*self.per_example, *records):
            vars(part)[name] = take_rows(vars(self)[name], rows)
        yield part
        for name in () if is_whole else records:
            put_rows(vars(self)[name], rows, vars(part)[name])

    def worst_point(self) -> Tensor:
        """(B, 1, P): a copy of each example's worst point so far, for the region `for_ascent`."""
        return self.worst.point[:, None].clone()

    def worst_input(self) -> Tensor:
        """Shaped like x, which it is where no loss was above 0."""
        found = self.worst.point
        if self.region.describes_points:
            was_found = self.worst.log_loss[:, None] > -math.inf
            found = self.inputs_at(found[:, None])[:, 0].where(was_found, self.x)
        return found.view(-1, *self.input_shape)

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
            route, self._route = self._route, "plain"
            self(self.x[:, None], inputs=self.x[:, None], remember=False)
            self._route = route
        for _ in range(graphs.repeat(step, state, times, self.meter) if graphs else times):
            step(state)

    @contextlib.contextmanager
    def searching(self, only: bool = True) -> Iterator[Worst | None]:
        """Calls that `only` search may run at a lower precision, so their losses are no results.

        If they do, it yields the record that they keep in place of `worst`.
        """
        if not (only and self.model.is_rough) or self._route == "rough":
            yield None
            return
        exact, self.worst, self._route = self.worst, self._new_worst(), "rough"
        try:
            yield self.worst
        finally:
            self.worst, self._route = exact, "exact"

    def _new_worst(self) -> Worst:
        if self.region.describes_points:
            return Worst(self.backend, self.region.new_points(1)[:, 0].zero_(), self.x.dtype)
        return Worst(self.backend, self.x)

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
    ) -> Tensor:
        """Fills in some rows' scores, and returns their gradient if it is to `differentiate`."""
        task, count = self.task, some.stop - some.start
        leaf = rows if count == rows.shape[0] else rows[some]
        if differentiate:
            leaf = leaf.detach().requires_grad_()
        with torch.set_grad_enabled(differentiate):
            extra = self.extra_of(self._owners(scratch, draws)[some]) if self.extra else {}
            outputs = self.model(leaf, extra, self._route)
            logits = self.logits(outputs, count)
            chunk = scratch.once((some.start, some.stop), self._new_chunk, scratch, draws, some)
            starts: list[Start] = []
            if logits is not None and self.classes is not None:
                logits = logits.to(self._like).contiguous()
                aims = self._any_rival if rivals is None else rivals.view(-1)
                place = some.start, draws, int(isinstance(task, Margins))
                score_classes(self.backend, *chunk, logits.detach(), self.classes, aims, *place)
                starts = [(logits, chunk.slope)]
            if not task.is_fused:
                y = self.y.index_select(0, self._owners(scratch, draws)[some])
                has_rival = None if rivals is None else rivals.view(-1)[some] >= 0
                starts = with_own_loss(chunk, logits, task.log_loss(outputs, logits, y), has_rival)
        return input_gradient(starts, leaf) if differentiate else self._like

    def _owners(self, scratch: Scratch, draws: int) -> Tensor:
        """Each row's example."""
        rows = len(self) * draws
        return scratch.once("owners", lambda: torch.arange(rows, device=self.device) // draws)

    def _new_scores(self, draws: int) -> Scores:
        new, shape = self._like.new_empty, (len(self), draws)
        logits, is_right = new(*shape, self.task.width), self._any_rival.new_empty(shape)
        return Scores(new(shape), logits, new(shape), is_right, gradient=new(*shape, 0))

    def _new_chunk(self, scratch: Scratch, draws: int, some: slice) -> Chunk:
        rows = [part.flatten(0, 1) for part in scratch.once("scores", self._new_scores, draws)[:4]]
        is_whole = some.stop - some.start == len(self) * draws
        log_loss, logits, objective, is_right = rows if is_whole else (part[some] for part in rows)
        return Chunk(logits, log_loss, objective, torch.empty_like(logits), is_right)


def with_own_loss(
    chunk: Chunk, logits: Tensor | None, log_loss: Tensor, has_rival: Tensor | None
) -> list[Start]:
    """Puts the task's loss in place of the cross-entropy, but not in objectives against rivals."""
    chunk.log_loss.copy_(log_loss.detach())
    if logits is None or has_rival is None:
        chunk.objective.copy_(chunk.log_loss)
        return [(log_loss, torch.ones_like(log_loss))]
    torch.where(has_rival, chunk.objective, chunk.log_loss, out=chunk.objective)
    against_rivals = chunk.slope.where(has_rival[:, None], 0)
    return [(log_loss, (~has_rival).to(log_loss)), (logits, against_rivals)]
