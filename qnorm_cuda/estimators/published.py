"""Path sampling exactly as Rice et al. published it."""

import math
from dataclasses import dataclass, replace

from ..messages import require_positive, require_whole
from ..ops.random import Streams
from ..perturbations.box import Box
from ..perturbations.cube import CubeRegion
from ..samplers.hmc import BoxHmc
from ..samplers.path import Chain, Path
from ..samplers.walk import PublishedWalk
from ..target.record import share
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


def published_hmc(
    target: Target, box: Box, streams: Streams, powers: tuple[float, ...], method: Paper
) -> list[Outcome]:
    """The chains for all the q share each model call."""
    found: list[Outcome] = []
    if finite := [q for q in powers if q < math.inf]:
        step_sizes = [method.step_size_at(q) for q in finite]
        chain = BoxHmc(target, box, streams.take(len(finite)), step_sizes, method.L)
        found = follow_path(target, chain, finite, method.m)

    def worst_case() -> Outcome:
        return Outcome(attack(target, box, streams, method.evaluations - 1, restarts=1).log_value)

    return [found.pop(0) if q < math.inf else worst_case() for q in powers]


def published_walk(
    region: CubeRegion, streams: Streams, powers: tuple[float, ...], method: Paper
) -> list[Outcome]:
    """The paper's adversarial loss is the largest seen on the way to its largest q."""
    chain = PublishedWalk(region, streams.take(len(powers)), method.L)
    finite = [q if q < math.inf else max(PUBLISHED_RHO) for q in powers]
    found = follow_path(region.target, chain, finite, method.m)
    # No flags: among finitely many transforms, a cold chain is right to stay put.
    return [
        replace(outcome, flags={})
        if q < math.inf
        else Outcome(region.target.worst.log_loss.clone())
        for q, outcome in zip(powers, found, strict=True)
    ]


def follow_path(target: Target, chain: Chain, powers: list[float], samples: int) -> list[Outcome]:
    """The mean of each chain's recorded log-losses."""
    path = Path(chain, powers, samples)
    path.follow(target)
    log_values = (path.total / path.count).masked_fill(path.count == 0, -math.inf)
    acceptances = share(chain.accepted, (samples - 2) * chain.moves).to(target.x)
    return [
        Outcome(
            log_value, None, {"stuck": acceptance < LEAST_ACCEPTANCE}, {"acceptance": acceptance}
        )
        for log_value, acceptance in zip(log_values.T, acceptances.T, strict=True)
    ]
