"""`Adaptive(tolerance=)`: when it stops, and what it keeps of the fixed budget's promises."""

import math

import pytest
import torch

import qnorm_cuda as qn
from bench.counting import PassCounter
from bench.exact import linear_modes, small_network

from ..models import small_problem

pytestmark = pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree)")


def run(target, q, budget=2000, tolerance=0.02, **options):
    method = qn.Adaptive(budget, tolerance)
    return qn.ps_hmc(target.model, target.x, target.y, q, eps=target.eps, method=method, **options)


@pytest.mark.parametrize("q", [1, 100])
def test_easy_examples_stop_early_and_are_right(device, q):
    target = linear_modes(2)
    counted, method = PassCounter(target.model.to(device)), qn.Adaptive(2000, tolerance=0.02)
    found = qn.ps_hmc(counted, target.x.to(device), target.y.to(device), q, eps=0.3, method=method)
    assert found.passes == pytest.approx(counted.passes / 8)
    assert found.passes == pytest.approx(found.diagnostics["passes"].mean().item())
    assert found.passes < 400
    assert not found.flagged.any()
    assert (found.log_value.cpu() - linear_modes(2).log_z(q)).abs().max() < 0.02


def test_an_example_that_runs_out_is_flagged():
    found = run(small_network(), 1, budget=300, tolerance=1e-5)
    assert found.flags["rising"].all()
    assert (found.diagnostics["passes"] <= 300).all()


def test_the_worst_case_stops_early_only_where_the_loss_is_smooth():
    smooth = run(linear_modes(1), math.inf, seed=0)
    assert smooth.passes < 400
    assert not smooth.flagged.any()
    rough = run(small_network(), math.inf, budget=600, tolerance=0.002, seed=0)
    assert (rough.diagnostics["headroom"] > 0).any()
    assert (rough.flags["rising"] | (rough.diagnostics["headroom"] <= 0.004)).all()


@pytest.mark.parametrize("estimator", [qn.ps_hmc, qn.ps_mh])
def test_a_result_does_not_depend_on_its_batch(estimator):
    model, x, y = small_problem()
    model, x = model.double(), x.double()
    noise = {"eps": 0.3} if estimator is qn.ps_hmc else {"perturbation": qn.Spatial()}
    options = {"method": qn.Adaptive(700, tolerance=0.002), "seed": 3, **noise}
    whole = estimator(model, x, y, [10, 100, math.inf], **options)
    part = estimator(model, x[2:], y[2:], whole.q, index=torch.arange(2, len(x)), **options)
    assert len(whole.diagnostics["passes"].unique()) > 2
    torch.testing.assert_close(part.log_value, whole.log_value[:, 2:])
    torch.testing.assert_close(part.diagnostics["passes"], whole.diagnostics["passes"][:, 2:])


@pytest.mark.parametrize("tolerance", [0, -1, math.nan, "0.1"])
def test_a_bad_tolerance_is_named(tolerance):
    with pytest.raises(ValueError, match="tolerance"):
        qn.Adaptive(200, tolerance)


def test_what_spends_a_fixed_budget_refuses_a_tolerance():
    method = qn.Adaptive(200, tolerance=0.1)
    with pytest.raises(ValueError, match=r"fixed budget: use Adaptive\(budget=200\)"):
        qn.QNormLoss(10, method=method)
    with pytest.raises(ValueError, match="fixed budget"):
        qn.failure_probability(*small_problem(), method=method)


def test_a_walk_to_the_worst_case_may_leave_no_pass_to_score_with():
    model, x, y = small_problem(examples=2)
    found = qn.ps_mh(model, x, y, math.inf, method=qn.Adaptive(60, tolerance=1e-4), seed=0)
    assert found.value.isfinite().all()
    assert found.passes <= 60
