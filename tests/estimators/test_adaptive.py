"""The default method against exact answers, and its promises about its own results."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qnorm_cuda as qn
from bench.counting import PassCounter
from bench.exact import Quadrature, equal_rivals, linear_modes, small_network
from qnorm_cuda.methods import annealing, norms, plan, score
from qnorm_cuda.methods.proposals import Mixture
from qnorm_cuda.ops import anneal, records
from qnorm_cuda.questions import qnorm

from ..models import Wrapped, small_problem
from .checks import as_measured, assert_unbiased, repeated, score_by

pytestmark = pytest.mark.filterwarnings("ignore:ps_hmc.*(rising|disagree)")
POWERS = [1, 10, 100, 1000]


def padded(target, size):
    """The same answers with idle inputs added, so that the chains run."""

    class Padded(Quadrature):
        def log_z(self, q):
            return target.log_z(q)

    x = nn.functional.pad(target.x, (0, size - 2), value=0.5)
    return Padded(Wrapped(target.model, lambda model, x: model(x[:, :2])), x, target.eps)


@pytest.mark.parametrize("q", POWERS)
@pytest.mark.parametrize("make", [lambda: linear_modes(2), small_network], ids=["modes", "network"])
def test_the_value_and_its_lower_bound(device, make, q):
    found, exact = repeated(qn.ps_hmc, make(), q, device, copies=12)
    assert (found.log_value - exact).abs().mean() <= 0.03
    bound = found.lower_bound(0.95).log()
    assert (bound > exact).float().mean() <= 0.05
    if q >= 100:
        assert (bound - exact).exp().mean() >= 0.9
    assert found.flagged.float().mean() < 0.1


@pytest.mark.parametrize("q", [0.2, 2.5, 7.5, 1e6])
def test_fractional_and_huge_q(q):
    found, exact = repeated(qn.ps_hmc, linear_modes(1), q, "cpu", copies=1)
    assert (found.log_value - exact).abs().max() < 0.01


@pytest.mark.parametrize("make", [lambda: linear_modes(2), small_network], ids=["modes", "network"])
def test_at_q_1_it_beats_monte_carlo(make):
    ours, exact = repeated(qn.ps_hmc, make(), 1, "cpu", copies=12)
    plain, _ = repeated(qn.mc, make(), 1, "cpu", copies=12, m=398)
    assert ours.passes <= plain.passes
    assert (ours.log_value - exact).abs().mean() < (plain.log_value - exact).abs().mean()
    assert ((ours.log_value - exact) / ours.stderr).std().item() == pytest.approx(1.1, abs=0.4)


@pytest.mark.parametrize("size", [2, 20, 768])
@pytest.mark.parametrize(("q", "budget"), [(0.1, 30), (1, 30), (1, 100), (4, 30)])
def test_it_beats_monte_carlo_where_the_loss_hardly_varies(size, q, budget):
    target = linear_modes(1, size, scale=0.01 / size**0.5)
    ours, exact = repeated(qn.ps_hmc, target, q, "cpu", copies=4, method=qn.Adaptive(budget))
    plain, _ = repeated(qn.mc, target, q, "cpu", copies=4, m=2 * budget - 2)
    assert (ours.log_value - exact).abs().mean() < (plain.log_value - exact).abs().mean()


def weight_errors(monkeypatch, chains, device="cpu", backend="native", blended=0):
    """Z^q over the truth, less 1, from a search so short that the weights have real work to do."""
    short = plan.tilt_plan(16, 12, 2, 4)._replace(scoring=48 if chains else 8, blended=blended)
    monkeypatch.setattr(norms, "tilt_plan", lambda *arguments: short)
    score_by(monkeypatch, chains)
    # Half of the draws are plain, which bounds the weights, so the error bar is sound.
    monkeypatch.setattr(
        norms, "freeze", lambda found, weights, _: score.freeze(found, weights, 0.5)
    )
    target = padded(small_network(examples=2), 12)
    copies = 2500 if chains == 1 else 1000
    found, exact = repeated(qn.ps_hmc, target, 4, device, copies, backend=backend, batch_size=8000)
    return (4 * (found.log_value - exact)).expm1()


@pytest.mark.parametrize(("chains", "blended"), [(0, 0), (4, 0), (1, 0), (0, 2)])
def test_the_weights_are_unbiased(monkeypatch, device, chains, blended):
    errors = weight_errors(monkeypatch, chains, device, blended=blended)
    assert_unbiased(errors)
    assert errors.std() / len(errors) ** 0.5 < 0.02, "the test must be able to see a bias"


def test_chains_that_accept_every_move_are_biased(monkeypatch):
    monkeypatch.setattr(anneal, "metropolis_accepts", lambda _, change: change < math.inf)
    monkeypatch.setattr(records, "STEP_SCALE", 100)
    with pytest.raises(AssertionError):
        assert_unbiased(weight_errors(monkeypatch, chains=4, backend="torch"))


def test_chains_with_slack_are_unbiased_only_if_they_pay(monkeypatch, device):
    climb = score.climb
    monkeypatch.setattr(score, "SLACK", 40)
    monkeypatch.setattr(score, "climb", lambda *given: climb(*given[:3], steep=1))
    errors = weight_errors(monkeypatch, 4, device)
    assert_unbiased(errors)
    assert errors.std() / len(errors) ** 0.5 < 0.04, "the test must be able to see a bias"

    def unpaid(backend, chain, *others):
        records.anneal_settle(backend, chain._replace(power=chain.power * math.inf), *others)

    monkeypatch.setattr(annealing, "anneal_settle", unpaid)
    with pytest.raises(AssertionError):
        assert_unbiased(weight_errors(monkeypatch, 4, device))


def test_draws_that_ignore_the_shares_are_biased(monkeypatch):
    allot = Mixture.allot
    monkeypatch.setattr(Mixture, "allot", lambda *arguments: 0 * allot(*arguments))
    with pytest.raises(AssertionError):
        assert_unbiased(weight_errors(monkeypatch, chains=0))


def test_annealing_reaches_a_peak_that_no_tilt_can():
    size, width, q = 30, 0.2, 50
    x = torch.full((16, size), 0.5)

    def loss(outputs, y):
        return (-((outputs - 0.5) / width).square().sum(1) / (2 * q)).exp()

    exact = size * math.log(width * math.sqrt(2 * math.pi) * math.erf(0.5 / width / 2**0.5)) / q
    found = qn.ps_hmc(lambda x: x, x, x[:, 0], q, eps=0.5, loss=loss, method=qn.Adaptive(1500))
    assert (q * (found.log_value - exact)).abs().mean() < 0.5
    assert 0.5 < found.diagnostics["acceptance"].mean() < 0.9


@pytest.mark.filterwarnings("ignore:.*no_gradient")  # some examples seldom leave the flat part
@pytest.mark.parametrize("q", [1, 10, 100])
def test_a_loss_that_is_zero_in_most_of_the_box(q):
    x = torch.full((40, 20), 0.5)

    def hinge(outputs, y):
        return (outputs[:, 0] - 0.7).relu()

    found = qn.ps_hmc(lambda x: x, x, x[:, 0], q, eps=0.5, loss=hinge)
    exact = ((q + 1) * math.log(0.3) - math.log(q + 1)) / q
    assert (as_measured(found) - exact).abs().mean() < 0.1


def test_chains_are_unbiased_where_the_loss_is_often_zero(monkeypatch):
    score_by(monkeypatch, chains=4)
    x = torch.full((1000, 12), 0.5)

    def stripes(outputs, y):
        return ((100 * math.pi * outputs[:, 0]).sin() > 0) * (1 + 0 * outputs[:, 0])

    with pytest.warns(qn.QNormWarning, match="no_gradient"):
        found = qn.ps_hmc(lambda x: x, x, x[:, 0], 40, eps=0.5, loss=stripes, batch_size=9000)
    assert found.diagnostics["acceptance"].isfinite().all()
    assert_unbiased((40 * as_measured(found)).exp() - 0.5)
    assert as_measured(found).isfinite().all()


@pytest.mark.parametrize("q", [1, 100, math.inf])
def test_a_network_that_is_flat_around_most_inputs(q):
    x = torch.full((6, 50), 0.2)
    x[0] = 0.85

    def model(x):
        return (x - 0.8).relu().sum(1) - 5

    found = qn.ps_hmc(model, x, torch.zeros(6), q, eps=0.1)
    torch.testing.assert_close(found.value[1:], found.clean_loss[1:])
    assert not found.flagged.any()
    assert found.value[0] > found.clean_loss[0]
    if q == math.inf:
        assert found.value[0].item() == pytest.approx(math.log1p(math.exp(2.5)), rel=1e-4)


@pytest.mark.parametrize("q", [1000, math.inf])
@pytest.mark.parametrize("own_loss", [False, True])
def test_the_worst_of_a_thousand_classes_need_not_be_the_nearest(q, own_loss):
    model = linear_modes(999, size=200, scale=0.02).model.double()
    x, v = torch.full((4, 200), 0.5), 0.25 * torch.randn(200, dtype=torch.float64)
    model.weight[700] = v
    model.bias[1:] = -85 - model.weight[1:].sum(1) / 2
    model.bias[1:12] += 20  # these lead at x, but class 700 has by far the longest reach
    model.bias[700] += 16
    reach = 0.3 * v.abs()
    exact = (
        -69
        + (
            reach
            + (0 if q == math.inf else (-(-2 * q * reach).expm1() / (2 * q * reach)).log() / q)
        ).sum()
    )
    loss = (lambda logits, y: logits[:, 1:].exp().sum(1)) if own_loss else None
    found = qn.ps_hmc(model, x, torch.zeros(4).long(), q, eps=0.3, loss=loss)
    assert (found.log_value - exact).abs().max() < 0.03


def test_many_equal_rivals_add_up():
    target, method = equal_rivals(30, 20, 0.3), qn.Adaptive(1000)
    found, exact = repeated(qn.ps_hmc, target, 100, "cpu", copies=4, method=method)
    assert found.passes <= 1000
    assert (found.log_value - exact).mean().abs() < 0.03


@pytest.mark.parametrize("q", [100, 1000])
def test_a_large_input_gets_one_long_chain(monkeypatch, device, q):
    assert plan.chains_for(plan.tilt_plan(200, 150_528, 999, q).scoring, 150_528) == 1
    score_by(monkeypatch, chains=1)
    target = linear_modes(1, size=5000, examples=2, scale=0.01)
    found, exact = repeated(qn.ps_hmc, target, q, device, copies=2)
    assert found.passes <= 200
    assert (found.log_value - exact).abs().max() < 0.01
    assert (found.stderr < 0.01).all()


def test_a_sequence_of_q_shares_work():
    target = linear_modes(2)
    problem = (target.model, target.x, target.y)
    together = qn.ps_hmc(*problem, [1000, 1, 100, 10], eps=0.3)
    assert together.passes < 0.95 * sum(qn.ps_hmc(*problem, q, eps=0.3).passes for q in POWERS)
    exact = torch.stack([target.log_z(q) for q in together.q])
    assert (together.log_value - exact).abs().max() < 0.03


@given(
    budget=st.integers(5, 400),
    q=st.sampled_from([0.5, 3, 4, 30, 31, 1e5, math.inf]),
    classes=st.sampled_from([1, 2, 3, 10, 100]),
    size=st.sampled_from([1, 9]),
)
def test_the_budget_is_never_exceeded(budget, q, classes, size):
    counted = PassCounter(nn.Linear(size, classes))
    found = qn.ps_hmc(counted, torch.rand(2, size), torch.zeros(2), q, method=qn.Adaptive(budget))
    assert 0.8 * budget <= counted.passes / 2 == found.passes <= budget
    assert found.log_value.isfinite().all()


def test_every_plan_leaves_passes_to_score_with():
    for passes in [*range(3, 700), 5000, 10**6]:
        for q, aims, size in itertools.product([1, 10, 100, None], [1, 2, 999], [2, 784, 150_528]):
            found = plan.tilt_plan(passes, size, aims, q)
            assert found.cost + math.comb(found.blended, 2) / 2 + found.scoring == passes
            assert found.scoring >= 1


@given(passes=st.integers(100, 10**5), size=st.integers(1, 10**6), q=st.floats(0.5, 1e4))
def test_the_plan_has_no_cliffs(passes, size, q):
    near = passes + 1, size + 1 + size // 100, 9, 1.01 * q
    one, other = plan.tilt_plan(passes, size, 9, q), plan.tilt_plan(*near)
    assert other.scoring == pytest.approx(one.scoring, rel=0.1)


def test_too_small_a_budget_gives_flags_and_one_warning_with_the_remedy():
    target = linear_modes(2)
    with pytest.warns(qn.QNormWarning, match=r"still rising.*Adaptive\(budget=40\)") as caught:
        found = qn.ps_hmc(
            target.model,
            target.x,
            target.y,
            1000,
            eps=0.3,
            method=qn.Adaptive(8),
            batch_size=4,
        )
    assert len(caught) == 1
    low = found.log_value < target.log_z(1000) - 0.1
    assert low.any()
    assert found.flags["rising"][low].all()


def test_draws_that_disagree_are_flagged():
    def spiky(outputs, y):
        return (8 * (997 * outputs).sin().sum(1)).exp().detach() + 0 * outputs[:, 0]

    x = torch.full((20, 4), 0.5)
    with pytest.warns(qn.QNormWarning, match="disagree|no_gradient") as caught:
        found = qn.ps_hmc(lambda x: x, x, x[:, 0], 1, eps=0.5, loss=spiky)
    assert "disagree" in str(caught[0].message)
    assert found.flags["disagree"].float().mean() > 0.7


def test_a_value_below_that_of_a_smaller_q_is_flagged(monkeypatch):
    target, pool = linear_modes(1), qnorm.QNorm.pool

    def low_at_20(question, problem, values):
        return pool(question, problem, values - 50 * (question.temperature == 20))

    monkeypatch.setattr(qnorm.QNorm, "pool", low_at_20)
    with pytest.warns(qn.QNormWarning, match="still rising"):
        found = qn.ps_hmc(target.model, target.x, target.y, [20, 10], eps=0.3)
    assert found.flags["rising"].tolist() == [[True] * 8, [False] * 8]


@pytest.mark.parametrize(("budget", "least"), [(4, 5), (1, 2), (30.5, 2), ("200", 2)])
def test_a_bad_budget_is_named(budget, least):
    with pytest.raises(ValueError, match=f"budget must be a whole number of at least {least}"):
        qn.ps_hmc(*small_problem(), 1, method=qn.Adaptive(budget))
    with pytest.raises(TypeError, match=r"Adaptive\(budget=\.\.\.\)"):
        qn.ps_hmc(*small_problem(), 1, method=budget)
