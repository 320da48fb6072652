"""The tilt's draws, density and fit against closed forms."""

import pytest
import torch
from scipy import stats

from qnorm_cuda.methods.proposals import Mixture
from qnorm_cuda.ops.random import Streams
from qnorm_cuda.ops.tilt import Tilt
from qnorm_cuda.perturbations.box import Box

SLOPES = [0, 1e-6, -0.01, 0.3, -4, 300]


def one_tilt(runner, a):
    """On [-1, 1], so that a position is its own u."""
    edge = torch.ones_like(a)
    box = Box(runner.backend, -edge, edge)
    return Mixture(box, a[:, None].contiguous(), a.new_ones(len(a), 1).double())


def draws_of(mixture, count, points=1):
    device = mixture.tilts.device
    streams = Streams(3, torch.arange(len(mixture.tilts), device=device))
    point = torch.arange(count, device=device).repeat(len(mixture.tilts), 1)
    counter = streams.take(1).repeat(1, count, 1) if points > 1 else streams.take(count)
    return mixture.draw(0 * point, counter, point % points, points)


def exact_cdf(u, a):
    u, a = u.double().cpu(), a or 1e-30
    return (a * (u + 1)).expm1() / torch.tensor(2 * a, dtype=torch.float64).expm1()


@pytest.mark.parametrize("a", SLOPES)
def test_draws_and_density(runner, a):
    mixture = one_tilt(runner, torch.full((1, 4000), float(a), device=runner.device))
    u = draws_of(mixture, 2)
    assert stats.kstest(exact_cdf(u, a).flatten(), "uniform").pvalue > 1e-3
    slope = torch.tensor(a or 1e-30, dtype=torch.float64)
    expected = (slope * u.double().cpu() - (slope.sinh() / slope).log()).sum(-1)
    torch.testing.assert_close(mixture.log_density(u).cpu(), expected, rtol=1e-5, atol=1e-3)


def test_a_lattice_puts_one_draw_in_each_cell(runner):
    mixture = one_tilt(runner, torch.full((1, 500), 2.0, device=runner.device).double())
    ranks = exact_cdf(draws_of(mixture, 13, points=13), 2.0)[0]
    gaps = ranks.sort(dim=0).values.diff(dim=0)
    torch.testing.assert_close(gaps, torch.full_like(gaps, 1 / 13), rtol=0, atol=1e-6)
    assert stats.kstest(ranks[5], "uniform").pvalue > 1e-3


@pytest.mark.parametrize("a", [0.0, 0.5, -3.0, 40.0])
def test_the_stein_weight_turns_a_gradient_into_a_regression_slope(a):
    u = torch.linspace(-1, 1, 400_001, dtype=torch.float64)
    weights, f, slope = (a * u).softmax(0), (3 * u).sin(), 3 * (3 * u).cos()
    centred = u - weights @ u
    tilt = Tilt(torch.full_like(u, a), -torch.ones_like(u), torch.ones_like(u))
    found = weights @ (tilt.stein_weight(tilt.depth_of(u)) * slope)
    regression = (weights @ (centred * f)) / (weights @ centred**2)
    assert found.item() == pytest.approx(regression.item(), rel=1e-3)
    assert (tilt.sign * (1 - tilt.mean_depth()))[0].item() == pytest.approx(
        float(weights @ u), abs=1e-5
    )
