"""One batch, from the first spread of draws to the judged result."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...ops.random import Streams
from ...perturbations.cube import CubeRegion
from ...samplers.patches import Patches
from ...target.target import CLEAN_PASSES
from ..adaptive import judged, pool
from ..outcome import Outcome
from .climb import MOVES, climb
from .leaders import LEADERS, Leaders
from .spread import Spread

GENTLE_Q = 5  # up to here a search costs more than it finds
LEAST_FORWARDS = 64  # and so it does with fewer forwards than this
SPREAD_SHARE = 0.3
SPREAD_WEIGHT = 0.05  # fixed in advance, which keeps the sum of the two estimates unbiased


def adaptive_walk(
    region: CubeRegion, streams: Streams, powers: tuple[float, ...], budget: int
) -> list[Outcome]:
    """Every q shares the spread, and starts its search from the leaders of the q before it."""
    forwards, ordered = 2 * (budget - CLEAN_PASSES), sorted(set(powers))
    searched = [q for q in ordered if q > GENTLE_Q and forwards >= LEAST_FORWARDS]
    share = SPREAD_SHARE if searched == ordered else 1
    spread = Spread(region, streams, ordered, int(share * forwards))
    left = forwards - min(spread.draws, int(SPREAD_SHARE * forwards))
    outcomes = {}
    for q in ordered:
        replicates, headroom = spread.estimates(q), torch.zeros_like(region.target.worst.log_loss)
        if q in searched:
            replicates, headroom = search_and_score(spread, q, left)
        log_value, stderr = pool(replicates, q)
        if q == math.inf:
            log_value, stderr = region.target.worst.log_loss.clone(), torch.zeros_like(stderr)
        outcomes[q] = judged(log_value, stderr, headroom, {})
    return [outcomes[q] for q in powers]


def search_and_score(spread: Spread, q: float, forwards: int) -> tuple[Tensor, Tensor]:
    """(B, replicates) unbiased estimates, and their (B,) headroom."""
    region, leaders = spread.region, spread.leaders
    chains = 16 if forwards >= 400 else 4
    share = 1 if q == math.inf else 0.7 if q > 30 else 0.5
    rounds = int(share * forwards) // (chains * MOVES)
    # At q = inf any pass may be the result.
    with region.target.searching() if q < math.inf else contextlib.nullcontext():
        halfway = climb(region, leaders, spread.streams, q, chains, rounds)
    estimates = spread.estimates(q)
    if q < math.inf:
        draws = (forwards - rounds * chains * MOVES) // spread.replicates
        patches = around_leaders(leaders, q, uniform_share=spread.evenness(q).clamp_min(0.1))
        series = spread.points(draws, 1 + region.dimensions)
        scored = torch.cat([score(spread, patches, q, points) for points in series], dim=1)
        estimates = (
            torch.logaddexp(
                q * estimates + math.log(SPREAD_WEIGHT), q * scored + math.log1p(-SPREAD_WEIGHT)
            )
            / q
        )
    return estimates, headroom(halfway, leaders.log_loss, q)


def headroom(halfway: Tensor, final: Tensor, q: float) -> Tensor:
    """How far the first few leaders rose late in the search: while they do, peaks remain unfound.

    Leaders well below the best count for less, and so do all of them at a mild q.
    """
    rise = (final - halfway) * (final - final[:, :1]).exp()
    return rise[:, :8].nan_to_num(0, 0, 0).clamp_min(0).mean(1) * min(1, q / 30)


def around_leaders(leaders: Leaders, q: float, uniform_share: Tensor) -> Patches:
    """Three patches on each leader, which narrow as q grows, and one over the whole cube."""
    shrink = min(1, (10 / q) ** 0.3)
    sizes = (0.1 * shrink**2, 0.2 * shrink, 0.35 * shrink**0.5)
    half_widths = leaders.cube.new_tensor([size for size in sizes for _ in range(LEADERS)] + [1])
    # Flatter than the target, since a leader may stand beside a higher point.
    shares = (min(0.3 * q, 100) * leaders.log_loss.double()).clamp(-1e300, 1e300).softmax(1)
    shares = shares.repeat(1, len(sizes)) * (1 - uniform_share[:, None]) / len(sizes)
    centres = torch.cat([leaders.cube] * len(sizes) + [leaders.cube[:, :1]], dim=1)
    return Patches(
        centres, half_widths[:, None], torch.cat([shares, uniform_share[:, None]], dim=1)
    )


def score(spread: Spread, patches: Patches, q: float, points: Iterator[Tensor]) -> Tensor:
    norm = spread.new_norm([q])
    for uniform in points:
        cube = patches.draw(uniform)
        norm.add(spread.region.evaluate(cube).log_loss - patches.log_density(cube) / q)
    return norm.log_value
