"""The spatial chain must keep its target, by tests that the authors' proposal fails."""

import math

import pytest
import torch
from scipy import stats

from qnorm_cuda.methods.chains import new_walk
from qnorm_cuda.ops.random import Streams
from qnorm_cuda.ops.walk import fold, walk_step
from qnorm_cuda.ops.warp import place
from qnorm_cuda.perturbations.spatial import PUBLISHED_STEPS

RANGES = torch.tensor([0.5, 0.9, 1.1, -10, 10], dtype=torch.float64)
CHAINS, STEPS = 4000, 40


def prior_p_value(size, offset):
    """Pearson's test that sizes 36 to 43 are equally likely, as are each one's offsets."""
    cells = [(s, o) for s in range(36, 44) for o in range(s - 31)]
    counts = [int(((size == s) & (offset == o)).sum()) for s, o in cells]
    assert sum(counts) == len(size)
    return stats.chisquare(counts, [len(size) / 8 / (s - 31) for s, _ in cells]).pvalue


def test_at_temperature_zero_the_chain_keeps_the_prior(device):
    start = torch.rand(1, CHAINS, 5, dtype=torch.float64, device=device)
    counter = Streams(0, torch.arange(1, device=device)).take(CHAINS)
    walk = new_walk(start, torch.zeros(1, CHAINS, device=device), counter)
    walk.step_size[:] = start.new_tensor(PUBLISHED_STEPS)
    for _ in range(STEPS):
        walk_step("native", walk, torch.randn_like(walk.log_loss))
    cube = walk.cube
    assert (walk.accepted == STEPS).all()
    assert abs(torch.stack([cube.flatten(), start.flatten()]).corrcoef()[0, 1]) < 0.03
    placed = place(cube.view(-1, 5).cpu(), RANGES, (32, 32), (4, 4))
    assert prior_p_value(placed.resized[0], placed.corner[0]) > 1e-3
    assert prior_p_value(placed.resized[1], placed.corner[1]) > 1e-3
    assert stats.binomtest(int(placed.flip.sum()), CHAINS).pvalue > 1e-3
    assert stats.kstest(placed.degrees, "uniform", (-10, 20)).pvalue > 1e-3


def test_the_authors_proposal_does_not():
    """It reflects whole offsets inside a range that moves with the scale, and always accepts."""
    placed = place(torch.rand(CHAINS, 5, dtype=torch.float64), RANGES, (32, 32), (4, 4))
    scale, offset = placed.scale, placed.corner[0]
    assert prior_p_value(placed.resized[0], offset) > 1e-3
    for _ in range(STEPS):
        scale = 0.9 + fold(scale - 0.9 + 0.5 * torch.randn(CHAINS), 0.2)
        size = (40 * scale).floor()
        span, moved = size - 32, offset + (2 * torch.randn(CHAINS)).trunc()
        offset = (moved - 2 * span * (moved / (2 * span)).round()).abs()
    assert prior_p_value(size, offset) < 1e-6


@pytest.mark.parametrize(("temperature", "holds"), [(3.0, True), (3.6, False)])
def test_a_warm_chain_reaches_its_target_and_no_other(runner, temperature, holds):
    start = torch.rand(1, CHAINS, 2, dtype=torch.float64, device=runner.device)
    counter = Streams(1, torch.arange(1, device=runner.device)).take(CHAINS)
    walk = new_walk(start, start[..., 0] * math.nan, counter)
    walk.temperature.fill_(temperature)
    walk.step_size.fill_(0.4)
    for _ in range(80):
        walk_step(runner.backend, walk, walk.proposal.sum(-1))
    ranks = (3 * walk.cube).expm1().flatten().cpu() / math.expm1(3)
    assert (stats.kstest(ranks, "uniform").pvalue > 1e-3) == holds
