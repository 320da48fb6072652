"""Unbiased weights from a frozen mixture: by importance sampling, or by annealing.

Each function returns (B, n) estimates of log Z_q, whose q-th powers average to Z_q^q in
expectation. Nothing that tunes a draw may depend on that draw.
"""

import math

import torch
from torch import Tensor

from ...ops.qnorm import RunningQNorm
from ...ops.random import Streams, later_streams
from ...samplers.anneal import QUARTER_TURN, TiltedHmc
from ...samplers.mixture import Mixture
from ...target.record import share
from ...target.state import Timeline
from ...target.target import Target
from .plan import CHAINS, clip
from .search import Findings

REPLICATES = 8
LARGEST_LATTICE = 127
TARGET_ACCEPTANCE = 0.7
SCHEDULE_POWER = 1.5  # beta is the share of the steps done, to this power


def lattice_layout(draws: int) -> tuple[int, int, int]:
    """(replicates, lattices in each, points in each lattice) that use the most of the draws."""
    primes = [n for n in range(1, LARGEST_LATTICE + 1) if all(n % d for d in range(2, n))]
    layouts = [
        (replicates, draws // (replicates * points), points)
        for replicates in range(min(draws, REPLICATES - 2), min(draws, REPLICATES + 2) + 1)
        for points in primes
    ]
    # A larger lattice is worth a few unused draws.
    return max(layouts, key=lambda layout: math.prod(layout) * (1 - 0.5 / (layout[2] + 1)))


def importance_sample(
    target: Target, mixture: Mixture, streams: Streams, q: float, draws: int
) -> Tensor:
    """Draws come on random lattices, which cancel what any one coordinate does to a weight."""
    examples, device = len(target.x), target.x.device
    replicates, lattices, points = lattice_layout(draws)
    draws, each = replicates * lattices * points, torch.arange(replicates, device=device)[:, None]
    # A lattice has a stream for its draws' components, and then one for the draws.
    first = streams.take(1, times=2 * replicates * lattices)
    norms, done = RunningQNorm(target.backend, examples * replicates, [q], device), 0
    for stack in target.boundary.batching.stacks(draws, examples):
        numbers = torch.arange(done, done + stack, device=device)
        lattice, point = numbers // points, (numbers % points).repeat(examples, 1)
        component = mixture.allot(later_streams(first, 2 * lattice), point, points)
        position = mixture.draw(component, later_streams(first, 2 * lattice + 1), point, points)
        residual = target.forward(position).log_loss - mixture.log_density(position) / q
        # A stack may span replicates, so each sees all of it, with no weight on the others' draws.
        norms.add(residual[:, None].where(lattice // lattices == each, -math.inf).flatten(0, 1))
        done += stack
    return norms.log_value.view(examples, replicates) + math.log(replicates) / q


def anneal(
    target: Target, findings: Findings, streams: Streams, q: float, passes: int
) -> tuple[Tensor, Tensor]:
    """Also returns the (B,) share of moves that were accepted."""
    pilot_steps = clip(passes / 10, 8, 60)
    steps = (passes - pilot_steps) // CHAINS
    roughness = tune(target, start_chains(target, findings, streams, q, 1), findings, pilot_steps)
    chains = start_chains(target, findings, streams, q, CHAINS)
    path = Annealing(chains, roughness, steps)
    target.repeat(Annealing.step, path, steps)
    acceptance = share((chains.accepted - 1).sum(1), CHAINS * (steps - 1)).float()
    # The last importance step goes to the true target, not to the one with a floor.
    return path.estimates - chains.shortfall, acceptance


class Annealing:
    """Takes chains from beta = 0 to 1, and adds up their (B, K) estimates on the way."""

    def __init__(self, chains: TiltedHmc, roughness: Tensor, steps: int) -> None:
        self.chains, self.roughness, self.steps = chains, roughness, steps
        self.estimates = torch.zeros_like(chains.residual, dtype=torch.float64)
        self.done, self.beta, self.rise = (self.estimates.new_zeros(()) for _ in range(3))

    def step(self) -> None:
        chains, beta, rise = self.chains, self.beta, self.rise
        torch.neg(beta, out=rise)
        torch.div(self.done.add_(1), self.steps, out=beta).pow_(SCHEDULE_POWER)
        aim(chains, self.roughness, beta)
        chains.step()
        self.estimates.addcmul_(chains.residual, rise.add_(beta))


def start_chains(
    target: Target, findings: Findings, streams: Streams, q: float, count: int
) -> TiltedHmc:
    mixture = findings.mixture
    component = mixture.allot(streams.take(1), torch.arange(count, device=target.x.device), count)
    floor = (findings.level - 4 * findings.spread - 6 / q).to(target.x)[:, None]
    return TiltedHmc(target, mixture, component, q, floor, streams.take(count))


def aim(chains: TiltedHmc, roughness: Tensor, beta: Tensor) -> None:
    """Sets the chains' next temperature and step size."""
    torch.mul(beta.expand_as(chains.residual), chains.q, out=chains.next_temperature)
    to_step_size(chains.next_step_size.copy_(roughness).mul_(beta))


def to_step_size(roughness: Tensor) -> None:
    """On real networks the step that keeps the acceptance steady falls as this power."""
    roughness.pow_(-0.8).mul_(1.3).clamp_max_(QUARTER_TURN)


def tune(target: Target, pilot: TiltedHmc, findings: Findings, steps: int) -> Tensor:
    """(B, 1) roughness, first guessed from the fit and then corrected by an unscored chain."""
    roughness = (pilot.q * findings.spread).clamp_min(0.5).to(pilot.residual)[:, None]
    target.repeat(Tuning.step, Tuning(pilot, roughness, steps), steps)
    return roughness


class Tuning:
    """Raises beta over the first half of the steps, and corrects `roughness` in place."""

    def __init__(self, pilot: TiltedHmc, roughness: Tensor, steps: int) -> None:
        self.pilot, self.roughness, self.timeline = pilot, roughness, Timeline(roughness.device)
        # The first move is always accepted, so it says nothing.
        rows = [
            (min(1.0, 2 * (step + 1) / steps), 1.5 / math.sqrt(step + 2) if step else 0.0)
            for step in range(steps)
        ]
        self.schedule = roughness.new_tensor(rows, dtype=torch.float64)
        self.now = self.schedule.new_zeros(2)

    def step(self) -> None:
        beta, rate = self.timeline.read(self.schedule, self.now)
        aim(self.pilot, self.roughness, beta)
        self.pilot.step()
        error = self.pilot.acceptance_chance().neg_().add_(TARGET_ACCEPTANCE)
        self.roughness.mul_(error.mul_(rate).exp_()).clamp_min_(0.5)
        self.timeline.tick()
