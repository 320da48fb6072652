"""A first look with uniform draws: which classes threaten, and where to start on each."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.qnorm import nan_to_lowest
from ...ops.random import Streams
from ...perturbations.box import Box
from ...target.target import Target


class Candidates(NamedTuple):
    """K tilts an example, each with a draw and the class that it aims at, or -1 for the loss."""

    tilt: Tensor
    position: Tensor
    rival: Tensor

    def joined(self, others: "Candidates") -> "Candidates":
        return Candidates(*(torch.cat(pair, dim=1) for pair in zip(self, others, strict=True)))

    def pick(self, chosen: Tensor) -> "Candidates":
        tilt, position = (rows.take_along_dim(chosen[..., None], dim=1) for rows in self[:2])
        return Candidates(tilt, position, self.rival.gather(1, chosen))


class Scouts:
    """Keeps the draws' counters in place of the draws, which can be made again."""

    def __init__(self, target: Target, box: Box, streams: Streams, count: int) -> None:
        self.box, self.counter = box, streams.take(count)
        stacks = list(target.boundary.batching.stacks(count, len(target.x)))
        found = [target.forward(box.draw(c.contiguous())) for c in self.counter.split(stacks, 1)]
        self.log_loss = nan_to_lowest(torch.cat([each.log_loss for each in found], dim=1))
        # (B, R) aims, the most promising first, and each draw's (B, R, count) merit for each.
        self.aims = self.counter.new_full((len(target.x), 1), -1)
        self.merit = self.log_loss[:, None]
        if target.classes is not None and found[0].logits.shape[-1] > 2:
            logits = torch.cat([each.logits for each in found], dim=1).mT
            self._rank_classes(logits, target.classes, keep_loss=not target.boundary.loss.is_plain)

    def _rank_classes(self, logits: Tensor, classes: Tensor, keep_loss: bool) -> None:
        margins = nan_to_lowest(logits - logits.take_along_dim(classes[:, None, None], dim=1))
        threat = margins.amax(2).nan_to_num().scatter(1, classes[:, None], -math.inf)
        rivals = threat.argsort(dim=1, descending=True, stable=True)[:, :-1]
        merit = margins.take_along_dim(rivals[..., None], dim=1).to(self.merit)
        self.aims = torch.cat([self.aims[:, :keep_loss], rivals], dim=1)
        self.merit = torch.cat([self.merit[:, :keep_loss], merit], dim=1)

    def candidates(self, first: int, count: int, q: float) -> Candidates:
        """Each aim from its best draw; once the aims run out, each from its next best."""
        _, aims, draws = self.merit.shape
        numbers = torch.arange(first, first + count, device=self.merit.device)
        ranking = self.merit[:, numbers % aims].argsort(dim=2, descending=True, stable=True)
        start = ranking[:, numbers - first, numbers // aims % draws]
        return self._starting_at(start, self.aims[:, numbers % aims], q)

    def best(self, q: float) -> Candidates:
        start = self.log_loss.argmax(1, keepdim=True)
        return self._starting_at(start, torch.full_like(start, -1), q)

    def _starting_at(self, start: Tensor, rival: Tensor, q: float) -> Candidates:
        position = self.box.draw(self.counter.take_along_dim(start[..., None], dim=1))
        lower, upper = self.box.lower[:, None], self.box.upper[:, None]
        towards = ((2 * position - lower - upper) / (upper - lower)).nan_to_num(0, 0, 0)
        # Lean towards the draw as far as its lead suggests: firmly in a few dimensions, and hardly
        # at all in many. The best of n draws holds no more than about log n nats.
        size, count = position.shape[-1], self.counter.shape[1]
        lead = (self.log_loss.amax(1, keepdim=True) - self.log_loss).mean(1).nan_to_num(0)
        lean = (3 * q * lead / size).clamp_max(math.sqrt(18 * math.log(count) / size))
        return Candidates(lean[:, None, None] * towards, position, rival)
