"""`failure_probability` and `cvar` against exact answers."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn

import qnorm_cuda as qn
from bench.counting import PassCounter
from bench.exact_tails import NOISES, exact_cvar, failing
from qnorm_cuda.api.binomial import clopper_pearson
from qnorm_cuda.methods import annealing, tails
from qnorm_cuda.methods.proposals import Mixture
from qnorm_cuda.model import graphs

from ..emulator.graphs import EmulatedRecorder
from ..estimators.checks import as_measured, assert_unbiased
from ..models import Wrapped, small_problem
from ..pretend.gpu import plain_cpu
from ..pretend.tags import CUDA

pytestmark = pytest.mark.filterwarnings("ignore:.*rest on a few draws")
QUICK = qn.Adaptive(500)


def anneal_always(monkeypatch):
    monkeypatch.setattr(tails.Trial, "went_badly", lambda trial, *given: trial.effective >= 0)


def chances(target, copies=24, **options):
    options = {"method": QUICK, "seed": 0} | target.options | options
    return qn.failure_probability(*target.copies(copies), **options)


def assert_honest(found, exact, most_error):
    """Unbiased, as accurate as stated, and with error bars of about the right size."""
    errors = found.value.cpu() / exact - 1
    assert_unbiased(errors)
    assert errors.abs().mean() < most_error
    assert 0.4 < errors.std() / found.stderr.mean().cpu() < 2


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("chance", "rivals"), [(0.5, 1), (1e-3, 3), (1e-30, 1), (1e-30, 3)])
def test_linear_models(noise, chance, rivals, device):
    target = failing(noise, chance, rivals, size=240)
    target.model.to(device)
    found = chances(target)
    assert_honest(found, chance, most_error=0.2)
    assert (found.lower_bound() < chance).all()
    assert (found.upper_bound(0.999) > chance).all()
    assert not found.flagged.any()


def test_a_chance_below_what_float32_holds():
    assert_honest(chances(failing("gaussian", 1e-60, size=16)), 1e-60, most_error=0.3)


def test_weights_from_the_wrong_density_fail(monkeypatch):
    right = Mixture.densities
    monkeypatch.setattr(Mixture, "densities", lambda *given: [0.98 * t for t in right(*given)])
    with pytest.raises(AssertionError):
        assert_honest(chances(failing("linf", 1e-9, size=60)), 1e-9, most_error=1)


def test_annealing_is_unbiased_and_fails_without_its_last_weight(monkeypatch):
    anneal_always(monkeypatch)
    target, options = failing("linf", 1e-12, 3, size=120), {"method": qn.Adaptive(800)}
    assert_honest(chances(target, 48, **options), 1e-12, most_error=0.5)
    monkeypatch.setattr(annealing.Chains, "finish", lambda chains, _: chains.ledger.estimates)
    with pytest.raises(AssertionError):
        assert_honest(chances(target, 48, **options), 1e-12, most_error=0.5)


def test_the_upper_bound_holds_at_its_rate_and_no_better_than_it_must():
    found = chances(failing("gaussian", 0.3, size=4), 1000, method=qn.MonteCarlo(200))
    missed = (found.upper_bound(0.8) < 0.3).double().mean()
    assert 0.12 < missed < 0.2 + 3 * math.sqrt(0.16 / 1000)
    assert_honest(found, 0.3, most_error=0.1)


@given(st.integers(1, 10**7), st.floats(0, 1), st.sampled_from([0.5, 0.95, 0.999]))
def test_the_binomial_bound_is_the_beta_quantile(draws, share, confidence):
    count = int(share * draws)
    found = clopper_pearson(torch.tensor([count]), torch.tensor([draws]), confidence)
    exact = 1 if count == draws else stats.beta.ppf(confidence, count + 1, draws - count)
    assert float(found) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    "loss", [None, lambda logits, y: logits[:, 1].exp()], ids=["own", "user's"]
)
def test_a_threshold_on_the_loss(loss):
    """Both losses pass their threshold just where the margin passes 0."""
    threshold = math.log(2) if loss is None else 1
    found = chances(failing("gaussian", 1e-12, size=30), loss=loss, threshold=threshold)
    assert_honest(found, 1e-12, most_error=0.2)


def test_a_regression_with_two_ways_to_fail():
    x, y = torch.zeros(48, 10), torch.zeros(48)
    found = qn.failure_probability(
        lambda x: x.sum(1),
        *(x, y),
        loss=lambda out, y: (out - y).square(),
        threshold=90,
        **{"perturbation": qn.Gaussian(1), "bounds": None, "method": QUICK, "seed": 0},
    )
    assert found.value.median() == pytest.approx(2 * stats.norm.sf(3), rel=0.1)


def disc(radius):
    """Two parameters, and a failure only within a small disc that lies off the centre."""

    def model(x):
        return radius - (x - 0.3).norm(dim=1, keepdim=True)

    place = qn.Transform(lambda x, u: u.detach(), dimensions=2)
    return model, torch.zeros(32, 2), torch.zeros(32, dtype=torch.int64), place


@pytest.mark.filterwarnings("ignore:.*look like probabilities")
@pytest.mark.parametrize("radius", [0.25, 1e-2, 1e-4])
def test_forwards_alone_find_a_small_disc(radius):
    *problem, place = disc(radius)
    found = qn.failure_probability(*problem, perturbation=place, seed=0)
    assert_honest(found, math.pi * radius**2, most_error=0.1)


def test_spatial_transforms_agree_with_plain_draws():
    model, x, _ = small_problem()
    problem, options = (model, x, model(x).argmax(1)), {"perturbation": qn.Spatial(), "seed": 0}
    threshold = float(qn.mc(*problem, 1, m=50, **options).value.median())
    found, plain = (
        qn.failure_probability(*problem, threshold=threshold, method=each, **options)
        for each in (QUICK, qn.MonteCarlo(2000))
    )
    assert ((plain.value > 0.02) & (plain.value < 0.98)).any()
    assert ((found.value - plain.value).abs() < 0.15).all()


@pytest.mark.parametrize("chance", [0.05, 1e-5])
@pytest.mark.parametrize(
    "step", [torch.Tensor.detach, lambda x: (1e4 * x + 0.5).long().to(x) / 1e4]
)
def test_with_no_gradient_it_splits_and_warns(step, chance):
    target = failing("linf", chance, size=24)
    blind = target._replace(model=Wrapped(target.model, lambda model, x: model(step(x))))
    with pytest.warns(qn.QNormWarning, match="straight-through"):
        found = chances(blind, 48, method=qn.Adaptive(2000))
    assert_unbiased(as_measured(found).exp() / chance - 1)
    assert (as_measured(found) - math.log(chance)).abs().median() < math.log(3)
    assert found.flags["no_gradient"].all()


def test_a_transform_with_many_parameters_is_differentiated_if_it_can_be():
    target = failing("linf", 1e-15, size=60)
    smooth, stepped = (
        qn.Transform(lambda x, u, step=step: x + 0.6 * step(u) - 0.3, dimensions=60)
        for step in (torch.clone, torch.Tensor.detach)
    )
    assert_honest(chances(target, perturbation=smooth), 1e-15, most_error=0.25)
    with pytest.warns(qn.QNormWarning, match="forwards alone"):
        assert chances(target, 2, perturbation=stepped).flagged.all()


@pytest.mark.parametrize("way", [QUICK, qn.MonteCarlo(300)], ids=["tilts", "plain"])
def test_an_example_that_cannot_fail_says_so_with_its_bound(way):
    target = failing("linf", 0.5, size=20)
    target.model.bias[1] = -5
    found = chances(target, 2, method=way)
    draws = int(found.diagnostics["plain_draws"][0])
    assert found.flags["no_failure"].all()
    assert not found.flags["few_draws"].any()
    assert found.value.tolist() == found.lower_bound().tolist() == [0, 0]
    assert found.upper_bound().tolist() == pytest.approx([1 - 0.05 ** (1 / draws)] * 2)
    for text in (repr(found), found._repr_html_()):
        assert f"no failure found: under {found.upper_bound()[0]:.2g}" in text
        assert "± 0" not in text


def test_mc_does_not_call_a_loss_that_it_never_saw_exactly_zero():
    target = failing("linf", 1e-9, size=60)
    found = qn.mc(
        *target.copies(2), 1, m=50, loss=lambda out, y: (out[:, 1] > 0).float(), **target.options
    )
    assert "no scored draw had a loss above 0" in repr(found)
    assert found.stderr.isinf().all()
    assert found.flagged.all()


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("alpha", [0.5, 0.05, 1e-6])
def test_cvar(noise, alpha):
    target = failing(noise, 1e-2, size=240)
    found = qn.cvar(*target.copies(16), alpha, method=QUICK, seed=0, **target.options)
    value, quantile = exact_cvar(noise, target.model, alpha)
    assert_honest(found, value, most_error=0.03)
    assert (found.diagnostics["quantile"] / quantile - 1).abs().mean() < 0.03
    assert not found.flagged.any()


def test_cvar_by_plain_draws_is_flagged_where_they_are_too_few():
    target = failing("gaussian", 1e-2, size=30)
    enough, few = (
        qn.cvar(*target.copies(32), alpha, method=qn.MonteCarlo(1000), seed=0, **target.options)
        for alpha in (0.1, 1e-4)
    )
    assert_honest(enough, exact_cvar("gaussian", target.model, 0.1)[0], most_error=0.03)
    assert not enough.flagged.any()
    assert few.flagged.all()


@pytest.mark.filterwarnings("ignore:.*look like probabilities")
def test_cvar_with_forwards_alone():
    """The loss falls with the distance from a point, so its worst share is a disc."""
    model, x, y, place = disc(0)
    options = {"perturbation": place, "loss": lambda out, y: (1000 * out[:, 0]).exp(), "seed": 0}
    reach = 1000 * math.sqrt(1e-5 / math.pi)
    exact = 2 * (1 - math.exp(-reach) * (1 + reach)) / reach**2
    assert_honest(qn.cvar(model, x, y, 1e-5, **options), exact, most_error=0.05)


@settings(max_examples=12)
@given(
    estimator=st.sampled_from([qn.failure_probability, qn.cvar]),
    budget=st.integers(20, 300),
    classes=st.integers(1, 12),
    examples=st.integers(1, 3),
    noise=st.sampled_from([qn.LinfBall(0.3), qn.Gaussian(0.3), qn.L2Ball(2), qn.Spatial()]),
)
def test_the_budget_holds_and_passes_are_counted(estimator, budget, classes, examples, noise):
    model, x, y = small_problem(examples=examples, classes=classes)
    counted = PassCounter(model)
    found = estimator(counted, x, y, perturbation=noise, method=qn.Adaptive(budget))
    assert found.passes == pytest.approx(counted.passes / examples)
    assert found.passes <= budget
    assert not found.log_value.isnan().any()


@pytest.mark.parametrize("budget", [20, 40, 80, 150])
def test_a_failure_out_of_reach_keeps_to_a_small_budget(budget):
    x, y, options = torch.zeros(4, 2), torch.zeros(4), {"eps": 1, "bounds": None, "seed": 0}
    method = qn.Adaptive(budget)
    found = qn.failure_probability(lambda x: x.sum(1) - 16, x, y, method=method, **options)
    assert found.flags["no_failure"].all()
    assert found.passes <= budget


def test_batching_changes_nothing_though_examples_take_different_ways():
    target = failing("linf", 1e-4, size=24)
    model, x, y = target.copies(4)
    coarse = torch.tensor([False, True, False, True])

    def mixed(x, coarse):
        return model.double()(x.where(~coarse[:, None], x.detach()))

    def run(rows):
        given = {"extra": {"coarse": coarse[rows]}, "index": rows, "method": qn.Adaptive(100)}
        with pytest.warns(qn.QNormWarning):
            return qn.failure_probability(
                mixed, x[rows].double(), y[rows], seed=0, **given, **target.options
            )

    whole = run([0, 1, 2, 3])
    assert torch.equal(whole.flags["no_gradient"], coarse)
    torch.testing.assert_close(as_measured(run([3])), as_measured(whole)[3:])
    torch.testing.assert_close(as_measured(run([1, 2])), as_measured(whole)[1:3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *given: qn.failure_probability(*given, threshold=-1), "positive"),
        (lambda *given: qn.failure_probability(*given, loss=nn.MSELoss()), "threshold="),
        (lambda *given: qn.failure_probability(*given, method=qn.Paper()), "MonteCarlo"),
        (lambda *given: qn.failure_probability(*given, method=qn.Adaptive(5)), "at least 20"),
        (lambda *given: qn.cvar(*given, alpha=5), "below 1"),
        (lambda *given: qn.cvar(*given, method=qn.MonteCarlo(9)).lower_bound(), "no bound"),
        (lambda *given: qn.mc(*given, 1, m=9).upper_bound(), "only failure_probability"),
    ],
)
def test_what_makes_no_sense_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*small_problem())


@pytest.mark.parametrize("estimator", [qn.failure_probability, qn.cvar])
def test_results_are_saved_framed_and_may_be_empty(estimator, tmp_path):
    model, x, y = small_problem()
    found = estimator(model, x, y, method=qn.Adaptive(40))
    found.save(tmp_path / "result")
    assert repr(qn.load(tmp_path / "result")) == repr(found)
    assert found.to_frame()["value"].tolist() == pytest.approx(found.value.tolist())
    assert "0 examples" in repr(estimator(model, x[:0], y[:0]))


@pytest.mark.parametrize("is_annealed", [False, True])
def test_graphs_change_no_bit(is_annealed, monkeypatch):
    recorder, target = EmulatedRecorder(), failing("linf", 1e-6, 3, size=60)
    monkeypatch.setitem(graphs.RECORDERS, "cpu", lambda device: recorder)
    if is_annealed:
        anneal_always(monkeypatch)
    found, expected = (
        chances(target, 2, method=qn.Adaptive(700), graphs=on) for on in (True, False)
    )
    assert torch.equal(found.log_value, expected.log_value)
    assert recorder.replays > 0


@pytest.mark.parametrize("estimator", [qn.failure_probability, qn.cvar])
@pytest.mark.parametrize(
    "options",
    [{}, {"method": qn.MonteCarlo(40)}, {"perturbation": qn.Spatial()}],
    ids=["tilts", "plain", "spatial"],
)
def test_on_a_gpu_it_agrees_with_the_cpu(estimator, options, gpu):
    options = {"method": qn.Adaptive(40), "seed": 0} | options
    with plain_cpu():
        model, x, y = small_problem()
        expected = estimator(model, x, y, **options)
    found = estimator(model.to(gpu), x, y, **options)
    assert found.log_value.device == CUDA
    torch.testing.assert_close(found.value.cpu(), expected.value, rtol=0.05, atol=0)


@pytest.mark.filterwarnings("ignore::qnorm_cuda.QNormWarning")
@pytest.mark.parametrize("estimator", [qn.failure_probability, qn.cvar])
@pytest.mark.parametrize("step", [torch.Tensor.detach, lambda x: (1e4 * x).long() / 1e4 + 0 * x])
@pytest.mark.parametrize("size", [3, 24])
def test_the_least_budgets_serve_a_model_with_no_gradient(estimator, step, size):
    target = failing("linf", 0.05, size=size)
    blind = target._replace(model=Wrapped(target.model, lambda model, x: model(step(x))))
    for budget in (20, 30):
        found = estimator(*blind.copies(2), **target.options, method=qn.Adaptive(budget), seed=0)
        assert not as_measured(found).isnan().any()


def test_calls_of_thousands_of_rows_change_no_draw():
    model, x, y = small_problem(examples=1)
    few, many = (
        qn.cvar(model, x, y, eps=0.1, method=qn.Adaptive(700), seed=0, batch_size=rows)
        for rows in (64, 4096)
    )
    torch.testing.assert_close(few.stderr, many.stderr, rtol=1e-2, atol=0)
    torch.testing.assert_close(few.value, many.value, rtol=1e-6, atol=0)
