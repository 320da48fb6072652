"""Each sign of a low value, on an exact target that needs it."""

import math

import pytest
import torch

import qnorm_cuda as qn
from bench.exact import chain, equal_rivals, linear_modes, linear_rivals, peak, ripples
from qnorm_cuda.methods import norms

from .checks import repeated

pytestmark = pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree)")
LOW = math.log(0.9)


def without_unseen(*given, mixed=norms.mixed):
    frozen, sign = mixed(*given)
    return frozen, 0 * sign


@pytest.mark.parametrize(
    ("target", "q", "sign"),
    [
        (chain(50, 0.1), 1000, {"mixed": without_unseen}),
        (peak(50, 0.1), 1000, {"PROMISE_WEIGHT": 0, "GAIN_WEIGHT": 0, "mixed": without_unseen}),
    ],
    ids=["chain", "peak"],
)
def test_a_low_value_is_flagged_by_its_own_sign(monkeypatch, device, target, q, sign):
    def rising_and_low():
        found, exact = repeated(qn.ps_hmc, target, q, device, copies=24)
        return found.flags["rising"], found.log_value - exact < LOW

    rising, low = rising_and_low()
    assert low.sum() >= 12
    assert rising[low].float().mean() >= 0.9
    for name, silent in sign.items():
        monkeypatch.setattr(norms, name, silent)
    assert rising_and_low()[0].float().mean() < 0.2


@pytest.mark.parametrize(
    ("target", "q"),
    [(linear_modes(2), 1000), (equal_rivals(30, 20, 0.3), 10), (equal_rivals(5, 40, 0.1), 1000)],
    ids=["modes", "mild-rivals", "blended-rivals"],
)
def test_a_right_value_is_not_flagged(target, q):
    found, exact = repeated(qn.ps_hmc, target, q, "cpu", copies=6)
    assert (found.log_value - exact).abs().max() < 0.05
    assert not found.flagged.any()


def test_a_class_that_was_dropped_too_soon_is_flagged():
    """Past the knee of the loss the first steps swing, so two near classes are ranked by chance."""
    target, noise = linear_rivals(2, 70, examples=16, seed=2), qn.Gaussian(0.25)
    found = qn.ps_hmc(
        target.model, target.x, target.y, 1000, perturbation=noise, bounds=None, seed=2
    )
    low = found.log_value - target.log_z(1000, noise) < LOW
    assert low.any()
    assert found.flags["rising"][low].all()


def test_the_walk_is_flagged_while_it_is_low():
    target = ripples(5, 0.1)
    cube = qn.Transform(lambda x, parameters: parameters.to(x), 5)
    problem = target.model, target.x.repeat(16, 1), target.y.repeat(16), 100
    short, long = (
        qn.ps_mh(*problem, perturbation=cube, method=qn.Adaptive(budget), seed=0)
        for budget in (30, 1000)
    )
    low = short.log_value - target.log_z(100) < LOW
    assert low.sum() >= 12
    assert short.flags["rising"][low].float().mean() >= 0.9
    torch.testing.assert_close(
        long.log_value.double(), target.log_z(100).expand(16), atol=0.05, rtol=0
    )
    assert not long.flagged.any()
