"""Plain Monte Carlo."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Unpack

import torch
from torch import Tensor

from ..messages import require_whole
from ..ops.qnorm import RunningQNorm
from ..ops.random import Streams, next_streams
from ..perturbations.bounds import Bounds, PerChannel
from ..perturbations.box import Ball
from ..perturbations.cube import CubePerturbation
from ..perturbations.region import Region
from ..target.evaluator import Evaluator
from ..target.model import Model
from ..target.record import Hits, share
from ..target.target import CLEAN_PASSES, Target
from .arguments import Options, Powers, as_tuple, read_eps, read_examples, read_perturbation, read_q
from .driver import Algorithm, estimate
from .estimate import Estimate
from .outcome import Outcome

FEW_DRAWS = 5  # below this many effective draws, the standard error means little


@dataclass(frozen=True)
class MonteCarlo:
    """The method of `QNormLoss` that trains on `m` independent draws an example."""

    m: int = 10

    def __post_init__(self) -> None:
        require_whole("m", self.m, 1)


def mc(
    model: Model,
    x: Tensor,
    y: Tensor,
    q: Powers,
    *,
    eps: PerChannel | None = None,
    perturbation: CubePerturbation | None = None,
    m: int = 2000,
    bounds: Bounds = (0, 1),
    **options: Unpack[Options],
) -> Estimate:
    """Z_q from `m` independent draws an example, which serve every q. It needs no gradient.

    It is accurate at small q. At large q a few draws carry all the weight and it reads low: such
    examples get the flag "few_draws". It draws from `perturbation`, as `ps_mh` does, or else
    from the ℓ∞ ball (eps = 0.03 by default). Takes the arguments that `ps_hmc` describes.
    """
    (x, y), powers = read_examples(x, y), read_q(q)
    require_whole("m", m, 1)
    if (eps := read_eps(eps, perturbation)) is not None:
        around: Callable[[Target], Region] = Ball(eps, bounds, x).around
    else:
        around = read_perturbation(perturbation, bounds, x).around

    algorithm = Algorithm(
        name="mc",
        q=powers,
        around=around,
        run=lambda target, region, streams: average(target, region, streams, as_tuple(powers), m),
        passes=CLEAN_PASSES + m / 2,
        settings={"eps": eps, "perturbation": perturbation, "bounds": bounds, "m": m},
        has_stderr=True,
        searches=False,
    )
    return estimate(algorithm, model, x, y, options)


@dataclass
class Sampling:
    evaluate: Evaluator
    region: Region
    counter: Tensor
    norms: RunningQNorm
    hits: Hits | None

    def step(self) -> None:
        found = self.region.sample(self.evaluate, self.counter)
        next_streams(self.counter)
        self.norms.add(found.log_loss)
        if self.hits:
            self.hits.add(found.logits)


def average(
    target: Target,
    region: Region,
    streams: Streams,
    powers: tuple[float, ...],
    draws: int,
) -> list[Outcome]:
    examples, device = len(target.x), target.x.device
    # The sums at 2q give the variance of those at q.
    norms = RunningQNorm(target.backend, examples, [*powers, *(2 * q for q in powers)], device)
    correct = target.x.new_zeros(examples, dtype=torch.int64)
    for stack, times in Counter(target.boundary.batching.stacks(draws, examples)).items():
        counter, hits = streams.take(stack, times), target.hits(stack)
        target.repeat(
            Sampling.step, Sampling(target.evaluator(stack), region, counter, norms, hits), times
        )
        if hits:
            correct += hits.count.sum(1)

    outcomes = []
    for column, q in enumerate(powers):
        effective = norms.mass[:, column].square() / norms.mass[:, column + len(powers)]
        diagnostics = {"effective_draws": effective.to(target.x)}
        if target.classes is not None:
            diagnostics["accuracy"] = share(correct, draws).to(target.x)
        flags = {"few_draws": (effective < FEW_DRAWS) & (q < math.inf)}
        stderr = relative_error(effective, draws) / q
        outcomes.append(Outcome(norms.log_value[:, column], stderr, flags, diagnostics))
    return outcomes


def relative_error(effective: Tensor, draws: int) -> Tensor:
    """The standard error of a mean of weights over that mean, from their effective number."""
    if draws == 1:
        return torch.full_like(effective, math.inf)
    return ((draws / effective - 1).clamp_min(0) / (draws - 1)).sqrt()
