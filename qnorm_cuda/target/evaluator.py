"""One call of the model on K inputs an example: the log-loss, and its gradient in the input."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.cross_entropy import log_ce, log_cross_entropy
from .backward import input_gradient
from .batching import Batching
from .caller import Caller, Route
from .losses import LogLoss
from .record import Worst
from .state import Fresh, Meter, Scratch


class Answer(NamedTuple):
    log_loss: Tensor  # (B, K)
    logits: Tensor  # (B, K, C), where C is 0 unless the model is a classifier
    objective: Tensor  # (B, K): the log-loss, or that against one rival class alone
    gradient: Tensor  # (B, K, D), of the objective, where D is 0 unless it was asked for


class Part(NamedTuple):
    """The memory that one model call's rows use."""

    rows: slice
    owners: Tensor
    y: Tensor
    log_loss: Tensor
    logits: Tensor
    objective: Tensor
    slope: Tensor  # of the objective, in the logits


class Evaluator:
    """It writes its results to the same memory at each call."""

    def __init__(
        self,
        caller: Caller,
        route: Route,
        loss: LogLoss,
        batching: Batching,
        meter: Meter,
        owners: Tensor,
        input_shape: tuple[int, ...],
        differentiate: bool,
        worst: Worst | None,
        rivals: Tensor | None,
    ) -> None:
        """`rivals` gives each row a class to aim at, or -1 for the loss itself."""
        self.caller, self.route = caller, route
        self.loss, self.batching, self.meter = loss, batching, meter
        self.owners, self.input_shape = owners, input_shape
        self.differentiate, self.worst = differentiate, worst
        self.scratch, self._fresh = Scratch(), Fresh()
        self.aims = None if rivals is None else Aims(loss, owners, rivals.flatten())

    def __call__(self, inputs: Tensor) -> Answer:
        rows = inputs.view(-1, *self.input_shape)
        gradient, *_ = self.caller.attempt(
            lambda: self.batching.map(lambda part: self._call_model(rows, part), rows.shape[0])
        )
        if self._scores_afterwards:
            self._score_fused(self._whole(rows))
        self.meter.add(inputs.shape[1] * (1 if self.differentiate else 0.5))
        found = self.scratch.once("answer", lambda: self._answer(inputs))
        if self.worst:
            self.worst.add(inputs, found.log_loss)
        return found if gradient is None else found._replace(gradient=gradient.view_as(inputs))

    @property
    def _scores_afterwards(self) -> bool:
        """With no backward waiting for it, one launch scores the logits of all the model calls."""
        return self.loss.is_plain and not self.differentiate

    def _results(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        log_loss = self.scratch("log-loss", like, self.owners.shape)
        logits = self.scratch("logits", like, (len(self.owners), self.loss.width))
        return log_loss, logits, self.scratch("objective", log_loss) if self.aims else log_loss

    def _answer(self, inputs: Tensor) -> Answer:
        log_loss, logits, objective = (
            t.unflatten(0, inputs.shape[:2]) for t in self._results(inputs)
        )
        return Answer(log_loss, logits, objective, gradient=logits[..., :0])

    def _whole(self, like: Tensor) -> Part:
        return self._part(like, slice(0, like.shape[0]))

    def _part(self, like: Tensor, rows: slice) -> Part:
        return self.scratch.once((rows.start, rows.stop), lambda: self._new_part(like, rows))

    def _new_part(self, like: Tensor, rows: slice) -> Part:
        owners, all_y = self.owners[rows], self.loss.y
        log_loss, logits, objective = (result[rows] for result in self._results(like))
        y = self.scratch("y", all_y, (len(owners), *all_y.shape[1:]))
        return Part(rows, owners, y, log_loss, logits, objective, self.scratch("slope", logits))

    def _call_model(self, rows: Tensor, some: slice) -> Tensor | None:
        """Fills in some of the results. Returns where all the rows' gradients will be."""
        count = some.stop - some.start
        is_whole = count == rows.shape[0]
        leaf = (rows if is_whole else rows[some]).detach().requires_grad_(self.differentiate)
        # The model gets a copy, since it may write to its input.
        given = self._fresh("input", leaf, dtype=self.caller.model.input_dtype).detach()
        with torch.set_grad_enabled(self.differentiate):
            outputs = self.caller(given.copy_(leaf), self.route)
            self.loss.inspect(outputs, count)
            if (scores := self.loss.logits(outputs, count)) is not None:
                # A copy, since a model may reuse its output's memory.
                self._whole(rows).logits[some].copy_(scores.detach())
            if self._scores_afterwards:
                return None
            if self.differentiate and self.caller.layout:
                self.caller.layout.check_backward(outputs, scores)
            result, upstream = self._score(outputs, scores, self._part(rows, some))
        if not self.differentiate:
            return None
        gradient = input_gradient(result, upstream, leaf)
        if is_whole and gradient.is_contiguous():
            return gradient
        self.scratch("gradient", rows)[some].copy_(gradient)
        return self.scratch("gradient", rows)

    def _score_fused(self, part: Part) -> None:
        backend, y = self.loss.backend, self._labels(part)
        log_cross_entropy(backend, part.logits, y, part.log_loss, part.slope)
        if self.aims:
            narrowed = self.scratch("narrowed", part.logits)
            self.aims.narrow(part.logits, part.rows, narrowed)
            log_cross_entropy(backend, narrowed, y, part.objective, part.slope)

    def _labels(self, part: Part) -> Tensor:
        return torch.index_select(self.loss.y, 0, part.owners, out=part.y)

    def _score(self, outputs: Any, scores: Tensor | None, part: Part) -> tuple[Tensor, Tensor]:
        """Returns where the backward starts, and the objective's gradient there."""
        loss, aims = self.loss, self.aims
        if scores is not None and loss.is_plain and scores.dtype == part.logits.dtype:
            self._score_fused(part)
            return scores, part.slope

        result = loss(outputs, scores, self._labels(part))
        part.log_loss.copy_(result.detach())
        if aims and scores is not None:
            against = log_ce(loss.backend, aims.narrow(scores, part.rows), aims.classes[part.rows])
            result = against.where(aims.at_rival[part.rows], result)
            part.objective.copy_(result.detach())
        return result, torch.ones_like(result)


class Aims:
    """For each row, the two classes whose margin it climbs, or all of them."""

    def __init__(self, loss: LogLoss, owners: Tensor, rivals: Tensor) -> None:
        assert loss.classes is not None
        self.classes, self.at_rival = loss.classes[owners], rivals >= 0
        every = torch.arange(loss.width, device=owners.device)
        pair = (every == self.classes[:, None]) | (every == rivals[:, None])
        self._counts = pair | ~self.at_rival[:, None]
        self._absent = torch.full((), -math.inf, device=owners.device)

    def narrow(self, logits: Tensor, part: slice, out: Tensor | None = None) -> Tensor:
        return torch.where(self._counts[part], logits, self._absent, out=out)
