"""Unbiased weights from a frozen mixture: by importance sampling, or by annealing.

Each way gives (B, n) estimates of log Z_q, whose q-th powers average to Z_q^q in
expectation. Nothing that tunes a draw may depend on that draw.
"""

import itertools
import math

import torch
from torch import Tensor

from ...model.problem import Problem
from ...model.record import share
from ...ops.random import later_streams
from ...ops.records import LEAST_ROUGHNESS
from ...questions.qnorm import QNorm
from ...questions.question import Outcome
from ..annealing import SCHEDULE_POWER, TiltedHmc
from ..tilts import Mixture
from .fit import Findings
from .forgiving import ForgivingHmc
from .plan import Plan, clip

REPLICATES = 8
LARGEST_LATTICE = 127
BLOCK = 256  # draws, or a stack if that is more, are laid out at once, so that memory is bounded
STAGES, LEAST_STAGED_PILOT = 3, 30  # a pilot of so many steps sets a step size for each stage
STRETCHES = 5  # into which a lone chain is cut, to measure its own noise
FLOOR_SPREADS, FLOOR_NATS = 4, 6  # how far below the fit's level the chains' floor lies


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


def importance_sample(problem: Problem, question: QNorm, mixture: Mixture, draws: int) -> Tensor:
    """Draws come on random lattices, which cancel what any one coordinate does to a weight."""
    examples, device = len(problem), problem.device
    replicates, lattices, points = lattice_layout(draws)
    draws, each = replicates * lattices * points, torch.arange(replicates, device=device)[:, None]
    # A lattice has a stream for its draws' components, and then one for the draws.
    first = problem.streams.take(1, times=2 * replicates * lattices)
    sums = question.sums(problem, replicates)
    block = max(BLOCK, *problem.stacks(draws))
    for done in range(0, draws, block):
        numbers = torch.arange(done, min(done + block, draws), device=device)
        lattice, point = numbers // points, (numbers % points).repeat(examples, 1)
        component = mixture.allot(later_streams(first, 2 * lattice), point, points)
        counter = later_streams(first, 2 * lattice + 1)
        residual = question.residual(*mixture.score(problem, component, counter, point, points))
        # A block may span replicates, so each sees all of it, with no weight on the others' draws.
        sums.add(residual[:, None].where(lattice // lattices == each, -math.inf).flatten(0, 1))
    return sums.log_value.view(examples, replicates) + math.log(replicates) / question.temperature


def anneal(problem: Problem, question: QNorm, findings: Findings, plan: Plan) -> Outcome:
    """Annealed importance sampling."""
    q, pilot_steps = question.temperature, clip(plan.scoring / 10, 8, 60)
    pilot_steps = min(pilot_steps, 8 * plan.chains**2)  # a lone chain needs every pass
    steps = (int(plan.scoring) - pilot_steps) // plan.chains
    # The roughness is first guessed from the fit, and then corrected by an unscored chain.
    floor = (findings.level - FLOOR_SPREADS * findings.spread - FLOOR_NATS / q)[:, None]
    guess = (q * findings.spread).clamp_min(LEAST_ROUGHNESS)[:, None]
    pilot = TiltedHmc(problem, findings.mixture, q, 1, guess, floor)
    is_staged = pilot_steps >= LEAST_STAGED_PILOT and not plan.is_steep
    roughness = tune_by_stage(pilot, pilot_steps) if is_staged else [pilot.tune(pilot_steps)]
    start = problem, findings.mixture, q, plan.chains, roughness[0], floor
    chains = ForgivingHmc(*start, steps) if plan.is_steep else TiltedHmc(*start)
    if plan.is_steep or plan.chains == 1:
        stderr = anneal_in_stretches(chains, steps)
    else:
        anneal_by_stage(chains, steps, roughness)
    # The last importance step goes to the true target, not to the one with a floor.
    estimates = chains.estimates + chains.last_weight
    if isinstance(chains, ForgivingHmc):
        estimates -= chains.forgiven / q
    if plan.chains > 1:
        outcome = question.pool(problem, estimates)
    else:
        outcome = Outcome(estimates[:, 0], stderr.where(estimates.isfinite(), math.inf)[:, 0])
    accepted = (chains.state.accepted - 1).sum(1)
    outcome.diagnostics["acceptance"] = share(accepted, plan.chains * (steps - 1)).float()
    return outcome


def lengths(steps: int, parts: int) -> list[int]:
    return [(steps + part) // parts for part in range(parts)]


def rising_path(steps: int, power: float) -> list[tuple[float, float, float]]:
    betas = [(step / steps) ** power for step in range(steps + 1)]
    return [(end, end - start, 0) for start, end in itertools.pairwise(betas)]


def tune_by_stage(pilot: TiltedHmc, steps: int) -> list[Tensor]:
    """The roughness halfway through each stage. At a smooth peak, no one value suits them all."""
    path, found = [], []
    for stage, length in enumerate(lengths(steps, STAGES)):
        beta = ((stage + 0.5) / STAGES) ** SCHEDULE_POWER
        path += [(beta, 0.0, 1 / math.sqrt(step + 2)) for step in range(length)]
    path[0] = (*path[0][:2], 0)  # the first move is always accepted, so it says nothing
    for length in lengths(steps, STAGES):
        pilot.follow(path, length)
        found.append(pilot.roughness.clone())
    return found


def anneal_by_stage(chains: TiltedHmc, steps: int, roughness: list[Tensor]) -> None:
    path = rising_path(steps, SCHEDULE_POWER)
    for stage, length in enumerate(lengths(steps, len(roughness))):
        if stage:
            chains.roughness.copy_(roughness[stage])
        chains.follow(path, length)


def anneal_in_stretches(chains: TiltedHmc, steps: int) -> Tensor:
    """Returns each chain's own standard error: how its stretches stray from a steady climb."""
    path, sums = rising_path(steps, 1), [torch.zeros_like(chains.estimates)]
    for stretch, length in enumerate(lengths(steps, STRETCHES)):
        if isinstance(chains, ForgivingHmc):
            chains.stretch(path, length, (stretch + 0.5) / STRETCHES)
        else:
            chains.follow(path, length)
        sums.append(chains.estimates.clone())
    widths = chains.estimates.new_tensor(lengths(steps, STRETCHES)) / steps
    variance = (torch.stack(sums, dim=2).diff() / widths).diff(n=2).square().mean(2) / 6
    return (variance / STRETCHES).sqrt()
