"""Frozen mixtures to draw from: of tilts, or of patches of the unit cube.

Each gives blocks of (B, replicates, n) scores and log-densities. The replicates are independent,
and within one the draws are spread evenly, which cancels much of their noise.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..model.problem import Problem
from ..model.state import Scratch
from ..ops.box import lots
from ..ops.random import later_streams
from ..ops.records import mix_densities
from ..ops.signature import tiles_of
from ..perturbations.region import Region
from ..questions.question import Block

REPLICATES = 8
LARGEST_LATTICE = 127
UNSCORED_CALLS = 4  # draws that the model will not see have no activations, so more fit at once
BLOCK = 512  # an example's draws that are laid out at once, so that memory is bounded


class Mixture:
    """It has (B, M, P) tilts, and (B, M) float64 weights that sum to 1."""

    def __init__(self, region: Region, tilts: Tensor, weights: Tensor) -> None:
        self.region, self.tilts, self.weights = region, tilts.contiguous(), weights
        self._log_weights = weights.log().contiguous()

    def allot(self, counter: Tensor, turn: Tensor, turns: int) -> Tensor:
        """The components of some of `turns` draws, which together match the weights closely.

        Turns that belong together share their counter: this is systematic sampling.
        """
        if self.weights.shape[1] == 1:
            return counter.new_zeros(len(counter), turn.shape[-1])
        quantiles = (turn + lots(self.region.backend, counter)) / turns
        return torch.searchsorted(self.weights[:, :-1].cumsum(1), quantiles)

    def allotted(self, problem: Problem, draws: int) -> tuple[Tensor, Tensor]:
        """The components and counters of independent draws."""
        turns = torch.arange(draws, device=problem.device)
        return self.allot(problem.streams.take(1), turns, draws), problem.streams.take(draws)

    def draw(self, component: Tensor, counter: Tensor, point: Tensor, points: int) -> Tensor:
        """Rows that share a counter are the points of one random lattice of `points`."""
        position = self.region.new_points(component.shape[1])
        lattice = {"counter": counter, "point": point, "points": points}
        self.region.tilt_draw(position=position, tilts=self.tilts, component=component, **lattice)
        return position

    def densities(self, position: Tensor, scratch: Scratch) -> tuple[Tensor, Tensor]:
        """Each tilt's log-density over the base distribution's, by tile, and the weights' logs."""
        (_, draws, size), weights = position.shape, self._log_weights
        by_tile = scratch("density by tile", weights, (*weights.shape, draws, tiles_of(size)))
        self.region.tilt_log_density(tilts=self.tilts, position=position, log_density=by_tile)
        return by_tile, weights

    def log_density(self, position: Tensor) -> Tensor:
        """(B, K) float64."""
        found = self.weights.new_empty(position.shape[:2])
        mix_densities(self.region.backend, found, *self.densities(position, Scratch()))
        return found

    def blocks(self, problem: Problem, draws: int) -> Iterator[Block]:
        """Draws come on randomly shifted lattices."""
        replicates, lattices, points = lattice_layout(draws)
        # A lattice has a stream for its draws' components, and then one for the draws.
        first = problem.streams.take(1, times=2 * replicates * lattices)
        places = torch.arange(replicates * lattices * points, device="cpu").view(replicates, -1)
        for block in places.split(max(BLOCK, *problem.stacks(draws)) // replicates, dim=1):
            lattice, point = block.flatten() // points, block.flatten() % points
            for_components, for_draws = later_streams(
                first, torch.stack([2 * lattice, 2 * lattice + 1])
            )
            point = point.to(problem.device).expand(len(problem), -1)
            drawn = self._drawn(
                problem, self.allot(for_components, point, points), for_draws, point, points
            )
            found = zip(
                *((problem(at).log_loss, self.log_density(at)) for at in drawn), strict=True
            )
            yield Block(*(joined(each).view(len(problem), replicates, -1) for each in found))

    def stratified(self, problem: Problem, draws: int) -> Iterator[Block]:
        """Twice as many are drawn and put in order of their density, and every other is scored.

        In a tail only a narrow band of densities carries weight, so this halves much of the
        variance at no cost in passes. It is Neyman's double sampling (1938).
        """
        for done in range(0, draws, BLOCK):  # the blocks shape the draws, so no batch may size them
            component, counter = self.allotted(problem, 2 * min(BLOCK, draws - done))
            drawn = self._drawn(problem, component, counter, calls=UNSCORED_CALLS)
            density = joined([self.log_density(at) for at in drawn])
            order, lot = density.argsort(dim=1), lots(problem.backend, problem.streams.take(1))
            chosen = order[:, ::2].where(lot < 0.5, order[:, 1::2])
            counter = counter.take_along_dim(chosen[..., None], dim=1)
            drawn = self._drawn(problem, component.gather(1, chosen), counter)
            scores = joined([problem(at).log_loss for at in drawn])
            yield Block(scores[:, None], density.gather(1, chosen)[:, None])

    def parts(self, problem: Problem, draws: int) -> tuple[Tensor, Tensor]:
        """(B, K) scores of draws, and each component's (B, M, K) part of their log-density."""
        drawn = self._drawn(problem, *self.allotted(problem, draws))
        found = ((problem(at).log_loss, self.densities(at, Scratch())[0].sum(-1)) for at in drawn)
        scores, parts = map(joined, zip(*found, strict=True))
        return scores, parts + self._log_weights[..., None]

    def _drawn(
        self,
        problem: Problem,
        component: Tensor,
        counter: Tensor,
        point: Tensor | None = None,
        points: int = 1,
        calls: int = 1,
    ) -> Iterator[Tensor]:
        """What `draw` would give, in stacks that would fill about so many model calls."""
        given = component, counter, torch.zeros_like(component) if point is None else point
        done, examples = 0, math.ceil(len(problem) / calls)
        for stack, times in problem.model.batching.stacks(component.shape[1], examples):
            # With the stacks in front, each is a view that a kernel can take.
            these = (t.narrow(1, done, stack * times).unflatten(1, (times, -1)) for t in given)
            ordered = (t.transpose(0, 1).contiguous() for t in these)
            for chosen, stream, place in zip(*ordered, strict=True):
                yield self.draw(chosen, stream, place, points)
            done += stack * times


def joined(stacks: Sequence[Tensor], dim: int = -1) -> Tensor:
    """`torch.cat`, but a lone stack takes no launch."""
    return stacks[0] if len(stacks) == 1 else torch.cat(list(stacks), dim)


@functools.lru_cache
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


class Patches:
    """Boxes around (B, M, P) centres, cut to the cube, with (B, M) weights that sum to 1."""

    def __init__(self, centres: Tensor, half_widths: Tensor, weights: Tensor) -> None:
        self.lower = (centres - half_widths).clamp_min(0)
        self.upper = (centres + half_widths).clamp_max(1)
        self.heights = weights / (self.upper - self.lower).prod(-1)
        self.edges = weights[:, :-1].cumsum(1)

    def draw(self, uniform: Tensor) -> Tensor:
        """From (B, K, 1 + P) uniforms, of which the first picks the patch."""
        patch = torch.searchsorted(self.edges, uniform[..., 0].contiguous())[..., None]
        lower, upper = (side.take_along_dim(patch, dim=1) for side in (self.lower, self.upper))
        return torch.lerp(lower, upper, uniform[..., 1:])

    def log_density(self, cube: Tensor) -> Tensor:
        at = cube[:, :, None]
        is_inside = ((at >= self.lower[:, None]) & (at <= self.upper[:, None])).all(-1)
        return self.heights[:, None].where(is_inside, 0).sum(2).log()

    def blocks(self, problem: Problem, draws: int, replicates: int = 0) -> Iterator[Block]:
        """Draws come from Sobol's sequence."""
        replicates = replicates or replicates_for(draws)
        size = 1 + self.lower.shape[2]
        for uniform in sobol_blocks(problem, replicates, draws // replicates, size):
            cube = self.draw(uniform)
            found = scores_at(problem, problem.region.from_uniform(cube)), self.log_density(cube)
            yield Block(*(each.view(len(problem), replicates, -1) for each in found))


def replicates_for(draws: int) -> int:
    """Two, where each of more would have under four draws."""
    return REPLICATES if draws >= 4 * REPLICATES else 2


def scores_at(problem: Problem, points: Tensor) -> Tensor:
    """(B, n), at any number of points."""
    stacks = points.split(problem.stacks(points.shape[1]), dim=1)
    return joined([problem(stack.contiguous()).log_loss for stack in stacks])


def sobol_blocks(problem: Problem, replicates: int, count: int, size: int) -> Iterator[Tensor]:
    """`count` low-discrepancy points for each replicate, in (B, replicates × n, size) blocks.

    They are the Sobol sequence under a random digital shift, which makes every point uniform.
    """
    levels = 2**SobolEngine.MAXBIT
    with torch.device("cpu"):  # the engine's first point would go to the default device
        digits = (SobolEngine(size).draw(count, dtype=torch.float64) * levels).long()
    shifts = lots(problem.backend, problem.streams.take(replicates), size) * levels
    shifts = shifts.long().view(-1, replicates, 1, size)
    for block in digits.to(problem.device).split(max(1, 2 * BLOCK // (replicates + size))):
        yield ((block ^ shifts).double().flatten(1, 2) + 0.5) / levels
