"""The published path: chains whose temperature rises in even steps."""

import math

import torch

from ..target.labels import first_true
from ..target.state import Scratch, Timeline
from ..target.target import Target
from .hmc import BoxHmc
from .walk import PublishedWalk

Chain = BoxHmc | PublishedWalk


class Path:
    """Raises K chains' temperatures from 0 to their q, and records them where the paper does.

    It sums their log-losses, and with `keep` also keeps their (samples, B, K, ...) positions.
    """

    def __init__(self, chain: Chain, powers: list[float], samples: int, keep: bool = False) -> None:
        self.chain, self.scratch, self.timeline = chain, Scratch(), Timeline(chain.accepted.device)
        self.total, self.count = (torch.zeros_like(chain.accepted).double() for _ in range(2))
        self.positions = chain.position.new_empty(samples, *chain.position.shape) if keep else None
        rungs = torch.arange(samples, device=self.total.device)[:, None]
        self.ladder = (self.total.new_tensor(powers) * rungs / (samples - 1)).to(chain.log_loss)

    def follow(self, target: Target) -> None:
        refuse_zero_loss(target)
        self._record()
        target.repeat(Path._step, self, 1)
        self.chain.accepted.zero_()  # a move at temperature 0 is always accepted
        target.repeat(Path._step, self, len(self.ladder) - 2)
        refuse_zero_loss(target)

    def _step(self) -> None:
        rung = self.timeline.read(self.ladder, self.scratch("rung", self.ladder[0]))
        self.chain.next_temperature.copy_(rung)
        self.chain.transition()
        self._record()

    def _record(self) -> None:
        log_loss = self.scratch("log-loss", self.total).copy_(self.chain.log_loss)
        self.count += torch.eq(log_loss, log_loss, out=self.scratch("is number", self.count))
        self.total += log_loss.nan_to_num_(0, math.inf, -math.inf)
        if self.positions is not None:
            self.timeline.write(self.positions, self.chain.position)
        self.timeline.tick()


def refuse_zero_loss(target: Target) -> None:
    if (at := first_true(target.worst.saw_zero)) is not None:
        raise ValueError(
            f"Paper averages the log of the loss, but the loss of example "
            f"{target.examples.start + at} is 0 in places: use the default method or mc"
        )
