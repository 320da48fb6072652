"""The normal and sphere kernels, and the step in the ℓ2 ball, against closed forms."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import qnorm_cuda as qn
from qnorm_cuda.methods.proposals import Mixture
from qnorm_cuda.ops import OPERATORS
from qnorm_cuda.ops.random import Streams, advance
from qnorm_cuda.ops.selfcheck import compare_with_twin, example_arguments
from qnorm_cuda.ops.tiles import per_tile
from qnorm_cuda.ops.tilt import Fit
from qnorm_cuda.perturbations.inputs import Inputs
from qnorm_cuda.perturbations.normal import Normal, Sphere
from qnorm_cuda.perturbations.region import Batch

from ..estimators.checks import assert_unbiased

NORMAL = [name for name in OPERATORS if name.startswith("normal_")]
both_bases = pytest.mark.parametrize("base", [Normal, Sphere])


def region_of(base, hinge, backend="native"):
    free = torch.ones_like(hinge)
    return base(backend, free, hinge, free.sum(1))


def counters(count, device="cpu"):
    return Streams(5, torch.zeros(1, dtype=torch.int64, device=device)).take(count)


def tilted(region, tilt, count):
    """`count` draws of a (1, P) tilt, and its log-density."""
    mixture = Mixture(region, tilt[:, None].contiguous(), tilt.new_ones(1, 1).double())
    zero = torch.zeros(1, count, dtype=torch.int64, device=tilt.device)
    return mixture.draw(zero, counters(count, tilt.device), zero, 1), mixture.log_density


@pytest.mark.parametrize("name", NORMAL)
@pytest.mark.parametrize("size", [37, 1030])
def test_off_the_sphere_too_the_kernels_match_their_twins(kernels, name, size):
    for dtype in (torch.float32, torch.float64):
        arguments = example_arguments(OPERATORS[name], dtype, B=2, D=size, on_sphere=0)
        compare_with_twin(OPERATORS[name], arguments, kernels.device)


@pytest.mark.parametrize("name", ["add_noise", "noise_gradient"])
def test_points_may_be_longer_than_inputs(kernels, name):
    arguments = example_arguments(OPERATORS[name], torch.float32, D=1023, P=1025)
    compare_with_twin(OPERATORS[name], arguments, kernels.device)


@pytest.mark.parametrize(("a", "hinge"), [(0, 1), (30, 0), (2, 1), (-6, 1), (1.5, -1), (-20, -1)])
def test_a_tilts_draws_and_density(runner, a, hinge):
    grid = torch.linspace(-40, 40, 160_001, dtype=torch.float64)

    def exponent(z):
        return a * z.where(hinge * z >= 0, 0)

    weights = exponent(grid) - grid**2 / 2
    normaliser = weights.logsumexp(0) - (-(grid**2) / 2).logsumexp(0)
    ones = torch.ones(1, 2000, device=runner.device)
    z, log_density = tilted(region_of(Normal, hinge * ones, runner.backend), a * ones, 2)
    found, z = log_density(z).cpu(), z.double().cpu()
    ranks = weights.softmax(0).cumsum(0)[torch.searchsorted(grid, z.flatten())]
    assert stats.kstest(ranks, "uniform").pvalue > 1e-3
    torch.testing.assert_close(found, (exponent(z) - normaliser).sum(-1), rtol=1e-6, atol=2e-3)


@pytest.mark.parametrize(("size", "length"), [(3, 0), (3, 2), (3, 40), (10, 5), (1500, 60)])
def test_the_spheres_density_is_the_normals_with_the_length_integrated_out(runner, size, length):
    tilt = torch.zeros(1, size, dtype=torch.float64, device=runner.device)
    tilt[0, -1] = length
    u, log_density = tilted(region_of(Sphere, 0 * tilt, runner.backend), tilt, 3)
    for t, found in zip((length * u[0, :, -1]).tolist(), log_density(u)[0].tolist(), strict=True):

        def ratio(r, t=t, found=found):
            return math.exp(stats.chi.logpdf(r, size) + r * t - length**2 / 2 - found)

        peak = (t + math.sqrt(t * t + 4 * size)) / 2
        assert integrate.quad(ratio, max(0, peak - 12), peak + 12)[0] == pytest.approx(1, abs=1e-5)


@both_bases
def test_weighted_draws_from_a_hinged_tilt_are_draws_from_the_base(base):
    tilt = torch.tensor([[0.7, -0.6, 0.5, 0.4, -0.5]])
    region = region_of(base, torch.tensor([[1.0, 1, -1, 0, -1]]))
    points, log_density = tilted(region, tilt, 40_000)
    weights, is_positive = (-log_density(points)[0]).exp(), points[0] > 0
    for column in is_positive.T:
        assert_unbiased(weights * column - 0.5)
    unhinged = tilted(region_of(base, 0 * tilt), tilt, 1)[1]
    with pytest.raises(AssertionError):
        assert_unbiased((-unhinged(points)[0]).exp() * is_positive[:, 0] - 0.5)


@both_bases
@pytest.mark.parametrize("hinged", [0, 1])
def test_a_fit_finds_a_linear_objectives_tilt_and_forecasts_its_moment(base, hinged):
    size, power = 400, torch.tensor([[0.5, 3.0]])
    slope = torch.randn(1, size) * (0.3 if base is Normal else 0.3 * size**0.5)
    hinge = hinged * torch.randint(-1, 2, (1, size)).float()
    region, counter = region_of(base, hinge), counters(2)
    position = region.draw(counter)
    state = {"tilt": 0 * position, "position": position, "power": power, "counter": counter}
    sums = {name: per_tile(position) for name in Fit._fields[5:]}

    def gradient_at(points):
        return slope * (hinge * points >= 0)

    for _ in range(150):
        advance(counter)
        gradient = gradient_at(position)
        before = power * (gradient * position).sum(-1)
        region.tilt_update(**state, **sums, gradient=gradient, rate=0.2 + 0 * power)
    forecasts = before + (sums["gain"] - sums["divergence"]).sum(-1)
    for row in range(2):
        points, log_density = tilted(region, state["tilt"][:, row], 2000)
        densities = log_density(points)
        weights = power[0, row] * (gradient_at(points) * points).sum(-1) - densities
        assert weights.std() < (0.01 if base is Normal else 0.6)
        error = 4 * densities.std().item() / 2000**0.5 + 0.3 * (base is Sphere)
        assert sums["divergence"][0, row].sum().item() == pytest.approx(
            densities.mean().item(), abs=error
        )
        assert forecasts[0, row].item() == pytest.approx(
            weights.mean().item(), abs=0.02 + (base is Sphere)
        )


def ball_around(x, eps, bounds=(0, 1), backend="native"):
    place = qn.L2Ball(eps).place(Inputs(x, bounds, x.dtype))
    return place(Batch(x, slice(0, len(x)), backend)).for_ascent()


@pytest.mark.parametrize("size", [1, 2, 50])
def test_the_ball_is_uniform_over_the_coordinates_that_are_not_masked(runner, size):
    x = torch.zeros(1, 2 * size, device=runner.device)
    ball = ball_around(x, [3.0, 0.0] * size, None, runner.backend)
    noise = ball.draw(counters(300, x.device))[0].cpu()
    assert not noise[:, 1::2].any()
    assert stats.kstest((noise.norm(dim=1) / 3) ** size, "uniform").pvalue > 1e-3


@given(
    size=st.integers(1, 1500),
    eps=st.floats(1e-3, 1),
    share=st.floats(0, 20),
    steepness=st.sampled_from([0, 1e-30, 1, 1e30, math.nan]),
    is_inner=st.booleans(),
)
def test_no_step_leaves_the_ball_or_the_bounds(size, eps, share, steepness, is_inner):
    torch.manual_seed(size)
    x = (2 * torch.rand(2, size) - 0.5).clamp(0, 1)
    radius = eps * size**0.5 * (torch.rand(2, size) > 0.2)
    ball = ball_around(x, radius)
    walls, position = (
        ball.inside_bounds(x.dtype) if is_inner else ball,
        ball.draw(counters(3).repeat(2, 1, 1)),
    )
    gradient = steepness * torch.randn_like(position)
    walls.ascent_step(position=position, gradient=gradient, stride=ball.stride(share))
    noise = (position - x[:, None]).double()
    assert ((position >= 0) & (position <= 1)).all()
    assert not (noise * (radius[:, None] == 0)).any()
    assert (noise.norm(dim=2) <= (eps + 1e-7) * size**0.5 * (1 + 1e-6)).all()
