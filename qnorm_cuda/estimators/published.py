"""Path sampling exactly as Rice et al. published it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..messages import require_positive, require_whole
from ..ops.random import Streams
from ..perturbations.box import Box
from ..perturbations.cube import CubeRegion
from ..samplers.hmc import BoxHmc
from ..samplers.walk import PublishedWalk
from ..target.labels import first_true
from ..target.target import Target
from .attack import attack
from .outcome import Outcome

PUBLISHED_RHO = {1: 0.6, 10: 0.6, 100: 0.4, 1000: 0.2}
LEAST_ACCEPTANCE = 0.05


@dataclass(frozen=True)
class Paper:
    """The published estimator, for comparison with the paper. It reads low at large q.

    One chain an example records log-loss at `m` evenly spaced temperatures from 0 to q. It claims
    no error bar or bound.

    Attributes:
        m: Samples along the path.
        L: Leapfrog steps (`ps_hmc`) or random-walk moves (`ps_mh`) between two samples.
        rho: Scales the leapfrog step, rho · sigma² / L. By default, as published for the
            nearest q.
        sigma: The momentum's standard deviation.
    """

    m: int = 100
    L: int = 20
    rho: float | None = None
    sigma: float = 0.1

    def __post_init__(self) -> None:
        require_whole("m", self.m, 2)
        require_whole("L", self.L, 1)
        require_positive("sigma", self.sigma)
        if self.rho is not None:
            require_positive("rho", self.rho)

    def rho_at(self, q: float) -> float:
        return self.rho or PUBLISHED_RHO[min(PUBLISHED_RHO, key=lambda at: abs(math.log(q / at)))]

    def step_size_at(self, q: float) -> float:
        """The kernels have unit mass: dividing the momentum by sigma divides the step too."""
        return self.rho_at(q) * self.sigma / self.L

    def require_no_momentum(self) -> None:
        if self != Paper(self.m, self.L):
            raise ValueError(
                f"rho and sigma belong to ps_hmc and its ball: "
                f"give transforms Paper(m, L), got {self!r}"
            )

    def advice(self) -> dict[str, str]:
        return {"stuck": "accepted almost no moves, so their estimates mean little: lower rho"}

    @property
    def evaluations(self) -> int:
        """For one q. The paper's last transition is never recorded, so it is not made."""
        return 1 + (self.m - 1) * self.L


class Chain(Protocol):
    log_loss: Tensor  # (B, 1)
    accepted: Tensor  # (B, 1)
    moves: int  # Metropolis tests in a transition

    def transition(self, next_temperature: float) -> None: ...


def published_hmc(target: Target, box: Box, streams: Streams, q: float, method: Paper) -> Outcome:
    if q == math.inf:
        worst = attack(target, box, streams, steps=method.evaluations - 1, restarts=1)
        return Outcome(worst.log_value)
    chain = BoxHmc(target, box, streams.take(1), method.step_size_at(q), method.L)
    return follow_path(target, chain, q, method.m)


def published_walk(region: CubeRegion, streams: Streams, q: float, method: Paper) -> Outcome:
    chain = PublishedWalk(region, streams.take(1), method.L)
    if q == math.inf:  # the paper's adversarial loss is the largest seen on the way
        follow_path(region.target, chain, max(PUBLISHED_RHO), method.m)
        return Outcome(region.target.worst_log_loss.clone())
    outcome = follow_path(region.target, chain, q, method.m)
    outcome.flags.clear()  # among finitely many transforms, a cold chain is right to stay put
    return outcome


def records(target: Target, chain: Chain, q: float, samples: int) -> Iterator[None]:
    """Raises a chain's temperature from 0 to q, and pauses wherever the paper records it."""
    refuse_zero_loss(target)
    for sample in range(samples):
        if sample:
            chain.transition(q * sample / (samples - 1))
        if sample == 1:
            chain.accepted.zero_()  # a move at temperature 0 is always accepted
        yield
    refuse_zero_loss(target)


def follow_path(target: Target, chain: Chain, q: float, samples: int) -> Outcome:
    """The mean of the recorded log-losses."""
    total, count = (torch.zeros_like(chain.log_loss, dtype=torch.float64) for _ in range(2))
    for _ in records(target, chain, q, samples):
        usable = ~chain.log_loss.isnan()
        total += chain.log_loss.where(usable, 0)
        count += usable
    acceptance = (chain.accepted[:, 0] / ((samples - 2) * chain.moves)).to(target.x)
    return Outcome(
        log_value=(total / count).masked_fill(count == 0, -math.inf)[:, 0],
        flags={"stuck": acceptance < LEAST_ACCEPTANCE},
        diagnostics={"acceptance": acceptance},
    )


def refuse_zero_loss(target: Target) -> None:
    if (at := first_true(target.saw_zero)) is not None:
        raise ValueError(
            f"Paper averages the log of the loss, but the loss of example "
            f"{target.examples.start + at} is 0 in places: use the default method or mc"
        )
