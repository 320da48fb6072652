"""The inputs that a training step is taken on, by each method."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.box import lots
from ..ops.qnorm import nan_to_lowest, share_of_peak
from ..ops.random import Streams
from ..perturbations.box import Box
from ..perturbations.cube import CubeRegion
from ..samplers.hmc import BoxHmc
from ..samplers.mixture import Mixture
from ..samplers.path import Chain, Path
from ..samplers.tilt import TiltFit
from ..samplers.walk import PublishedWalk
from ..target.target import Target
from .adaptive import Adaptive
from .attack import ascend
from .monte_carlo import MonteCarlo
from .published import Paper
from .tilted.plan import make_plan, scouts_for
from .tilted.search import Search

Method = Adaptive | MonteCarlo | Paper

SEARCH_BUDGET = 30  # from here a race between the rival classes is worth its passes
STARTING_AGE = 15  # of the fit: on a robust network, short fits gain from its gentler steps
PASSES_PER_DRAW = 10  # a draw also needs the weights' gradient, and memory for it


class Draws(NamedTuple):
    inputs: Tensor  # (B, K, D)
    log_density: Tensor  # (B, K): of whatever drew them, over the perturbation's own


def unweighted(inputs: Tensor) -> Draws:
    return Draws(inputs, inputs.new_zeros(inputs.shape[:2]))


def draw_in_box(target: Target, box: Box, streams: Streams, q: float, method: Method) -> Draws:
    if isinstance(method, MonteCarlo):
        return unweighted(box.draw(streams.take(method.m)))
    if q == math.inf:
        passes = method.budget if isinstance(method, Adaptive) else method.evaluations
        return unweighted(ascend(target, box, box.draw(streams.take(1)), passes - 1))
    if isinstance(method, Paper):
        chain = BoxHmc(target, box, streams.take(1), [method.step_size_at(q)], method.L)
        return unweighted(along_path(target, chain, q, method.m))

    count = max(1, method.budget // PASSES_PER_DRAW)
    if method.budget < SEARCH_BUDGET:
        mixture = one_tilt(target, box, streams, q, steps=method.budget - count)
    else:
        mixture = raced_tilts(target, box, streams, q, method.budget)
    point = torch.arange(count, device=target.x.device).repeat(len(target.x), 1)
    component = mixture.allot(streams.take(1), point, count)
    inputs = mixture.draw(component, streams.take(count), torch.zeros_like(point), 1)
    return Draws(inputs, mixture.log_density(inputs).to(inputs))


def along_path(target: Target, chain: Chain, q: float, samples: int) -> Tensor:
    path = Path(chain, [q], samples, keep=True)
    path.follow(target)
    assert path.positions is not None
    return path.positions[:, :, 0].transpose(0, 1).contiguous()


def one_tilt(target: Target, box: Box, streams: Streams, q: float, steps: int) -> Mixture:
    start = box.draw(streams.take(1))
    fit = TiltFit(target, box, torch.zeros_like(start), start, streams.take(1))
    fit.run(q, steps, STARTING_AGE)
    return Mixture(box, fit.tilt, start.new_ones(len(start), 1, dtype=torch.float64))


def raced_tilts(target: Target, box: Box, streams: Streams, q: float, budget: int) -> Mixture:
    search = Search(target, box, streams, scouts_for(budget))
    plan = make_plan(budget, q, search.scouts.aims.shape[1], target.x.shape[1])
    return search.run(q, plan).mixture


def draw_in_cube(region: CubeRegion, streams: Streams, q: float, method: Method) -> Draws:
    if isinstance(method, MonteCarlo):
        return unweighted(region.apply(region.uniform(streams.take(method.m))))
    if q == math.inf or isinstance(method, Adaptive):
        forwards = 2 * (method.budget - 1) if isinstance(method, Adaptive) else method.evaluations
        return pick_by_loss(region, streams, q, forwards)
    chain = PublishedWalk(region, streams.take(1), method.L)
    return unweighted(region.apply(along_path(region.target, chain, q, method.m)))


def pick_by_loss(region: CubeRegion, streams: Streams, q: float, forwards: int) -> Draws:
    """One of many plain draws, chosen in proportion to loss^q.

    Its value and expected gradient are Monte Carlo's on them all, for one backward.
    """
    cube = region.uniform(streams.take(forwards))
    stacks = list(region.target.boundary.batching.stacks(forwards, len(cube)))
    found = [region.evaluate(part).log_loss for part in cube.split(stacks, dim=1)]
    log_loss = nan_to_lowest(torch.cat(found, dim=1)).double()
    weights = share_of_peak(log_loss, log_loss.amax(1, keepdim=True), q)
    lot = lots(region.backend, streams.take(1)) * weights.sum(1, keepdim=True)
    chosen = torch.searchsorted(weights.cumsum(1), lot)
    inputs = region.apply(cube.take_along_dim(chosen[..., None], dim=1))
    density = weights.gather(1, chosen) / weights.mean(1, keepdim=True)
    return Draws(inputs, density.log().to(inputs))
