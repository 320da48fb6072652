"""The box dynamics must be reversible and keep their target, and clamping must break both."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qnorm_cuda.ops import hmc
from qnorm_cuda.ops.random import Streams, advance
from qnorm_cuda.ops.tiles import per_tile

TEMPERATURE = 4.0


@pytest.fixture
def clamping(monkeypatch):
    """The twin, with a projection in place of the reflection."""

    def clamped_drift(position, momentum, step_size, lower, upper):
        free = position + step_size[..., None] * momentum
        position.copy_(free.clamp(lower[:, None], upper[:, None]))

    monkeypatch.setattr(hmc, "drift", clamped_drift)


def reversal_error(backend, device):
    """Integrates on a wavy potential, flips the momentum, and integrates back."""
    lower = torch.rand(3, 50, dtype=torch.float64, device=device)
    upper = lower + 0.1 + torch.rand_like(lower)
    start = torch.lerp(lower, upper, torch.rand_like(lower))[:, None]
    position, momentum = start.clone(), 10 * torch.randn_like(start)  # several bounces a step
    step_size, one = start.new_full((3, 1), 0.2), start.new_ones(3, 1)
    for _ in range(2):
        for share in (0.5, 1, 1, 1):
            gradient = (3 * position).cos()
            hmc.hmc_leapfrog(
                backend, position, momentum, gradient, lower, upper, step_size, share * one
            )
        momentum = -(momentum + 0.5 * 0.2 * (3 * position).cos())
    return (position - start).abs().max()


def invariance_errors(backend, device, chains, size, step, transitions, least_moved=0.5):
    """Starts from exact draws of exp(4 x) on [0, 1]. Gives two errors, in standard errors."""
    uniform = torch.rand(chains, 1, size, dtype=torch.float64, device=device)
    position = (uniform * math.expm1(TEMPERATURE)).log1p() / TEMPERATURE
    start, proposal, momentum = position.clone(), position.clone(), torch.zeros_like(position)
    slope, gradient = torch.ones_like(position), torch.ones_like(position)
    lower, upper = torch.zeros_like(position[:, 0]), torch.ones_like(position[:, 0])
    log_loss = torch.full_like(position[..., 0], math.nan)
    step_size, temperature = torch.full_like(log_loss, step), torch.full_like(log_loss, TEMPERATURE)
    accepted = torch.zeros_like(log_loss, dtype=torch.int64)
    counter = Streams(0, torch.arange(chains, device=device)).take(1)
    state = (proposal, momentum, position, gradient, log_loss, accepted)
    energies = (per_tile(position), per_tile(position))
    chain = hmc.Trajectory(*state, *energies, step_size, temperature, temperature, counter)
    setting = (lower, upper, step_size, temperature)
    for _ in range(transitions + 1):
        advance(counter)
        hmc.hmc_turn(backend, chain, slope, proposal.sum(-1), lower, upper)
        for _ in range(2):
            hmc.hmc_leapfrog(backend, proposal, momentum, slope, *setting)
    if (position != start).double().mean() < least_moved:
        pytest.fail("chains that never move prove nothing")
    torch.testing.assert_close(log_loss, position.sum(-1))
    # The exact CDF of exact draws is uniform.
    rank = ((TEMPERATURE * position).expm1() / math.expm1(TEMPERATURE)).flatten()
    moments = [(rank, 1 / 2), ((rank - 0.5) ** 2, 1 / 12)]
    return [abs(float((v.mean() - exact) / v.std() * len(v) ** 0.5)) for v, exact in moments]


def test_the_leapfrog_is_reversible(runner):
    assert reversal_error(*runner) < 1e-9


def test_clamping_is_not_reversible(clamping):
    assert reversal_error("torch", "cpu") > 0.1


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("chains", "size", "step"), [(8000, 3, 0.25), (40, 1100, 0.015)])
def test_the_target_is_invariant(backend, device, chains, size, step):
    assert max(invariance_errors(backend, device, chains, size, step, transitions=20)) < 4


def test_the_target_is_invariant_under_emulation(emulated):
    assert max(invariance_errors(*emulated, chains=60, size=40, step=0.08, transitions=8)) < 4


def test_clamping_is_not_invariant(clamping):
    assert max(invariance_errors("torch", "cpu", 8000, 3, 0.25, transitions=20, least_moved=0)) > 20


def test_skipping_the_metropolis_test_is_not_invariant(monkeypatch):
    monkeypatch.setattr(hmc, "metropolis_accepts", lambda _, change: torch.ones_like(change).bool())
    assert max(invariance_errors("torch", "cpu", 8000, 3, 0.25, transitions=20)) > 8


@pytest.mark.parametrize("backend", ["native", "torch"])
@given(start=st.integers(0, 16), speed=st.integers(-2000, 2000))
def test_the_closed_form_equals_one_bounce_at_a_time(backend, start, speed):
    speed += 0.5  # never exactly on a wall
    expected, sign = start + speed, 1
    while not 0 <= expected <= 16:
        expected, sign = (-expected if expected < 0 else 32 - expected), -sign
    position, momentum = torch.tensor([[[start + 0.0]]]), torch.tensor([[[speed]]])
    one = torch.ones(1, 1)
    hmc.hmc_leapfrog(backend, position, momentum, 0 * position, 0 * one, 16 * one, one, one)
    assert (position.item(), momentum.item()) == (expected, sign * speed)


def test_wild_values_stay_in_the_box(runner):
    wild = torch.tensor([[[math.nan, math.inf, -math.inf, 1e38, 1.0]]], device=runner.device)
    lower = torch.zeros_like(wild[0])
    upper = torch.tensor([[1.0, 1, 1, 1, 0]], device=runner.device)
    position, one = torch.zeros_like(wild), wild.new_ones(1, 1)
    hmc.hmc_leapfrog(runner.backend, position, wild.flip(-1), wild, lower, upper, one, one)
    assert ((position >= lower) & (position <= upper)).all()
