"""The search: a first look over the whole cube, then short walks from its highest points."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from ...model.problem import Problem
from ...model.state import Scratch
from ...ops.box import lots
from ...ops.elite import merge_elite, restart_walks
from ...ops.qnorm import RunningQNorm
from ..chains import RandomWalk

BITS = SobolEngine.MAXBIT
BLOCK = 1 << 13  # coordinates of an example's points that are laid out at once
REPLICATES, FEW_REPLICATES = 8, 2  # the second, where each would have under four draws
ELITE, JOINING = 32, 16
MOVES = 2  # between two restarts


class Elite:
    """The (B, ELITE, P) highest points so far, best first, kept apart so as to cover many modes.

    An empty place has a log-loss of -inf.
    """

    def __init__(self, problem: Problem) -> None:
        self.backend, self._scratch = problem.backend, Scratch()
        self.cube = problem.region.new_points(ELITE).fill_(0.5)
        self.log_loss = problem.x.new_full((len(problem), ELITE), -math.inf)

    def add(self, cube: Tensor, log_loss: Tensor) -> None:
        examples, _, size = cube.shape
        pool = self._scratch("pool", cube, (examples, ELITE + JOINING, size))
        levels = self._scratch("levels", log_loss, (examples, 2, ELITE + JOINING))
        merge_elite(self.backend, self.log_loss, self.cube, log_loss, cube, pool, levels)


def log_losses(problem: Problem, cube: Tensor) -> Tensor:
    """(B, n), at any number of points."""
    stacks = cube.split(problem.stacks(cube.shape[1]), dim=1)
    return torch.cat([problem(stack.contiguous()).log_loss for stack in stacks], dim=1)


def sobol_blocks(problem: Problem, replicates: int, count: int, size: int) -> Iterator[Tensor]:
    """`count` low-discrepancy points for each replicate, in (B, replicates × n, size) blocks.

    They are the Sobol sequence under a random digital shift, which makes every point uniform.
    """
    with torch.device("cpu"):  # the engine's first point would go to the default device
        digits = (SobolEngine(size).draw(count, dtype=torch.float64) * 2**BITS).long()
    shifts = lots(problem.backend, problem.streams.take(replicates), size) * 2**BITS
    shifts = shifts.long().view(-1, replicates, 1, size)
    for block in digits.to(problem.device).split(max(1, BLOCK // (replicates * size))):
        yield ((block ^ shifts).double().flatten(1, 2) + 0.5) / 2**BITS


class FirstLook:
    """Independent replicates of draws over the whole cube. They estimate Z_q, and feed `elite`."""

    def __init__(
        self, problem: Problem, powers: tuple[float, ...], most: int, elite: Elite | None
    ) -> None:
        self.powers = [*powers, *(2 * q for q in powers)]
        self.replicates = REPLICATES if most >= 4 * REPLICATES else FEW_REPLICATES
        self.draws, rows = most - most % self.replicates, len(problem) * self.replicates
        norms = RunningQNorm(problem.backend, rows, self.powers, problem.device)
        size = problem.region.new_points(0).shape[2]
        for cube in sobol_blocks(problem, self.replicates, most // self.replicates, size):
            log_loss = log_losses(problem, cube)
            norms.add(log_loss.view(rows, -1))
            if elite:
                elite.add(cube, log_loss)
        self._log_norms = norms.log_value.view(len(problem), self.replicates, -1)

    def estimates(self, q: float) -> Tensor:
        """(B, replicates) estimates of log Z_q, for one of the powers or its double."""
        return self._log_norms[..., self.powers.index(q)]

    def evenness(self, q: float) -> Tensor:
        """(B,) effective draws over all draws: 1 where the loss is flat."""
        single, double = ((power * self.estimates(power)).logsumexp(1) for power in (q, 2 * q))
        return ((2 * single - double).exp() / self.replicates).nan_to_num(0).clamp_max(1)


class Climb:
    """A step is a round: the chains start afresh from ever fewer of the elite, and add to it."""

    def __init__(self, problem: Problem, elite: Elite, q: float, chains: int, rounds: int) -> None:
        start = elite.cube[:, :chains], elite.log_loss[:, :chains]
        counter, self.counter = problem.streams.take(chains), problem.streams.take(chains)
        self.elite = elite
        self.walk = RandomWalk(problem, *start, torch.zeros_like(start[0]), counter)
        self.reach = start[0].new_ones(start[1].shape)
        self.power = start[1].new_full([len(problem)], q)
        self.starts = counter.new_tensor(
            [max(2, round(chains * math.sqrt(1 - done / rounds))) for done in range(rounds)]
        )

    def step(self) -> None:
        elite, walk, state = self.elite, self.walk, self.walk.state
        restart_walks(
            elite.backend,
            log_loss=state.log_loss,
            cube=state.cube,
            proposal=state.proposal,
            accepted=state.accepted,
            temperature=state.temperature,
            step_size=state.step_size,
            reach=self.reach,
            counter=self.counter,
            level=elite.log_loss,
            elite=elite.cube,
            power=self.power,
            starts=self.starts,
            moves=MOVES,
        )
        walk.propose()
        for _ in range(MOVES):
            tried, log_loss = walk.score()
            elite.add(tried, log_loss)
            walk.judge_and_propose(log_loss)


def climb(problem: Problem, elite: Elite, q: float, chains: int, rounds: int) -> None:
    """Improves the elite by walks."""
    problem.repeat(Climb.step, Climb(problem, elite, q, chains, rounds), rounds)
