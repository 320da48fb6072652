"""The search: a first look over the whole cube, then short walks from its highest points."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ...model.problem import Problem
from ...ops.qnorm import nan_to_lowest
from ...ops.random import random_words
from ...questions.qnorm import PowerSums, jackknife
from ..chains import RandomWalk

BITS = SobolEngine.MAXBIT
CHUNK = 16  # points join the elite so many at a time, so that batching cannot change who leads
REPLICATES, FEW_REPLICATES = 8, 2  # the second, where each would have under four draws
ELITE = 32
APART = 0.2  # a point this close to a higher one in every parameter is dropped
MOVES = 2  # between two restarts
SHORTEST_STEP, LONGEST_STEP = 0.03, 0.5
TARGET_ACCEPTANCE = 0.2
STEP_DOWN = 3  # in nats: what it costs a chain to descend from the first to the last of the starts


class Elite:
    """The (B, ELITE, P) highest points so far, best first, kept apart so as to cover many modes.

    An empty place has a log-loss of -inf.
    """

    def __init__(self, problem: Problem) -> None:
        self.cube = problem.region.new_points(ELITE).fill_(0.5)
        self.log_loss = problem.x.new_full((len(problem), ELITE), -math.inf)

    def add(self, cube: Tensor, log_loss: Tensor) -> None:
        cube, log_loss = highest_first(
            torch.cat([self.cube, cube], dim=1),
            torch.cat([self.log_loss, nan_to_lowest(log_loss)], dim=1),
        )
        # A third faster than masking the comparisons with tril().
        not_higher = cube.new_full((cube.shape[1],) * 2, math.inf).triu()
        crowded = torch.cdist(cube, cube, p=math.inf).add_(not_higher).amin(-1) < APART
        cube, log_loss = highest_first(cube, log_loss.masked_fill(crowded, -math.inf))
        self.cube, self.log_loss = cube[:, :ELITE], log_loss[:, :ELITE]


def highest_first(cube: Tensor, log_loss: Tensor) -> tuple[Tensor, Tensor]:
    log_loss, order = log_loss.sort(dim=1, descending=True, stable=True)
    return cube.gather(1, order[..., None].expand_as(cube)), log_loss


def sobol_series(
    problem: Problem, replicates: int, count: int, dimensions: int
) -> list[Iterator[Tensor]]:
    """For each replicate, `count` low-discrepancy points, in stacks that fill a model call.

    They are the Sobol sequence under a random digital shift, which makes every point uniform.
    """
    with torch.device("cpu"):  # the engine's first point would go to the default device
        digits = (SobolEngine(dimensions).draw(count, dtype=torch.float64) * 2**BITS).long()
    sizes = [CHUNK * chunks for chunks in problem.stacks(-(-count // CHUNK), abreast=CHUNK)]
    sizes[-1] -= sum(sizes) - count
    stacks = digits.to(problem.device).split(sizes)

    def shifted(shift: Tensor) -> Iterator[Tensor]:
        return (((stack ^ shift).double() + 0.5) / 2**BITS for stack in stacks)

    shifts = random_words(problem.streams.take(replicates), dimensions) >> (32 - BITS)
    return list(map(shifted, shifts.split(1, dim=1)))


class FirstLook:
    """Independent replicates of draws over the whole cube. They estimate Z_q, and feed `elite`."""

    def __init__(
        self, problem: Problem, powers: tuple[float, ...], most: int, elite: Elite | None
    ) -> None:
        self.powers = powers
        self.replicates = REPLICATES if most >= 4 * REPLICATES else FEW_REPLICATES
        self.draws = most - most % self.replicates
        self.sums = [PowerSums(problem, powers) for _ in range(self.replicates)]
        dimensions = problem.region.new_points(0).shape[2]
        series = sobol_series(problem, self.replicates, most // self.replicates, dimensions)
        for sums, cubes in zip(self.sums, series, strict=True):
            for cube in cubes:
                sums.add(found := problem(cube))
                chunks = zip(cube.split(CHUNK, 1), found.log_loss.split(CHUNK, 1), strict=True)
                for chunk in chunks:
                    if elite:
                        elite.add(*chunk)

    def estimates(self, q: float, doubled: bool = False) -> Tensor:
        """(B, replicates) estimates of log Z_q, or of log Z_2q."""
        column = self.powers.index(q) + doubled * len(self.powers)
        return torch.stack([sums.norms.log_value[:, column] for sums in self.sums], dim=1)

    def evenness(self, q: float) -> Tensor:
        """(B,) effective draws over all draws: 1 where the loss is flat."""
        ratio = jackknife(self.estimates(q), q)[0] - jackknife(self.estimates(q, True), 2 * q)[0]
        return (2 * q * ratio).exp().nan_to_num(0).clamp_max(1)


def climb(problem: Problem, elite: Elite, q: float, chains: int, rounds: int) -> Tensor:
    """Improves the elite by walks from ever fewer of them. Returns their log-losses at halfway."""
    start = elite.cube[:, :chains], elite.log_loss[:, :chains]
    walk = RandomWalk(problem, *start, torch.zeros_like(start[0]), problem.streams.take(chains))
    reach, order = torch.ones_like(start[0][:, :1, :1]), torch.arange(chains, device=problem.device)
    halfway = elite.log_loss
    for done in range(rounds):
        if done == rounds // 2:
            halfway = elite.log_loss
        chosen = order % max(2, round(chains * math.sqrt(1 - done / rounds)))
        gap = elite.log_loss[:, :1] - elite.log_loss[:, chains - 1 : chains]
        walk.state.temperature.copy_((STEP_DOWN / gap.nan_to_num(0, 0)).clamp_max(q))
        walk.state.step_size.copy_(reach * varied_steps(problem, chains))
        walk.restart(elite.cube[:, chosen], elite.log_loss[:, chosen])
        for _ in range(MOVES):
            problem.repeat(RandomWalk.step, walk, 1)
            elite.add(walk.tried, walk.state.proposal_log_loss)
        acceptance = walk.accepted.sum(1)[:, None, None] / (chains * MOVES)
        reach = (reach * (acceptance - TARGET_ACCEPTANCE).exp()).clamp(0.01, 1)
    return halfway


def varied_steps(problem: Problem, chains: int) -> Tensor:
    """Each chain moves about half of the parameters, each on a scale of its own.

    Some parameters are steps of whole pixels and some are smooth, and no one scale suits them all.
    """
    lots, scales = problem.draw(chains), problem.draw(chains)
    moves = (lots < 0.5) | (lots == lots.amin(-1, keepdim=True))
    return moves * SHORTEST_STEP * (LONGEST_STEP / SHORTEST_STEP) ** scales
