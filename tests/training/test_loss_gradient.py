"""QNormLoss's value and gradient, against exact answers and against plain autograd."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

import qnorm_cuda as qn
from bench.exact import linear_modes
from qnorm_cuda.methods.proposals import Mixture

from ..estimators.checks import assert_unbiased
from ..models import Wrapped, small_problem


def gradient_of(value, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, [*model.parameters()])])


def against_exact(target, q, copies, **options):
    """The cosine and the relative error. Each example is scaled by its own Z_q, so all count."""
    model = target.model.requires_grad_()
    exact = gradient_of(target.log_z(q).mean(), model).double()
    x, y = target.x.repeat(copies, 1), target.y.repeat(copies)
    values = qn.QNormLoss(q, eps=target.eps, reduction="none", seed=0, **options)(model, x, y)
    scaled = values.double().cpu() / target.log_z(q).detach().exp().repeat(copies)
    found = gradient_of(scaled.mean(), model).double()
    return torch.cosine_similarity(found, exact, dim=0), (found - exact).norm() / exact.norm()


@pytest.mark.parametrize("q", [1, 10, 100, 1000])
def test_the_default_gradient_on_two_modes(q, device):
    target = linear_modes(2)
    target.model.to(device)
    assert against_exact(target, q, copies=16)[0] >= 0.95
    assert against_exact(target, q, copies=2, method=qn.Adaptive(400))[1] < 0.05


def rival_modes(q):
    """Two modes that hold exactly half of Z_q^q each."""
    target = linear_modes(2, examples=1)
    weight, bias = target.model.parameters()
    heights = target.log_moment(q * weight[1:].double())[0] / q
    bias[2] += heights[0] - heights[1]
    return target


def test_a_large_budget_shares_the_gradient_between_equal_modes():
    assert against_exact(rival_modes(100), 100, copies=64, method=qn.Adaptive(400))[1] < 0.05


def test_plain_draws_and_unweighted_tilts_both_fail(monkeypatch):
    assert against_exact(linear_modes(2), 100, copies=2, method=qn.MonteCarlo(400))[1] > 0.5
    monkeypatch.setattr(Mixture, "log_density", lambda self, position: 0 * position[..., 0])
    assert against_exact(linear_modes(2), 100, copies=2, method=qn.Adaptive(400))[1] > 0.5


def recording(model):
    """The model, and the inputs of each of its calls that could reach the weights."""
    seen = []

    def call(model, x):
        if torch.is_grad_enabled() and not x.requires_grad:
            seen.append(x.clone())
        return model(x)

    return Wrapped(model, call), seen


@pytest.mark.parametrize("space", [{"eps": 0.2}, {"perturbation": qn.Spatial()}], ids=str)
@pytest.mark.parametrize("method", [qn.MonteCarlo(6), qn.Paper(m=6, L=2)], ids=str)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_papers_losses_equal_autograd_on_the_same_samples(method, space, backend, device):
    inner, x, y = small_problem(device)
    model, seen = recording(inner.double())
    found = qn.QNormLoss(7, method=method, backend=backend, **space)(model, x, y)
    (inputs,) = seen
    losses = cross_entropy(inner(inputs), y.repeat(6), reduction="none").view(6, -1)
    assert losses.std(0).min() > 0
    is_mc = isinstance(method, qn.MonteCarlo)
    expected = (losses.pow(7).mean(0).pow(1 / 7) if is_mc else losses.log().mean(0).exp()).mean()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradient_of(found, inner), gradient_of(expected, inner))


@pytest.mark.parametrize("space", [{"eps": 0.2}, {"perturbation": qn.Spatial()}], ids=str)
def test_the_path_is_the_published_estimators(space):
    model, x, y = small_problem()
    estimator, method = qn.ps_hmc if "eps" in space else qn.ps_mh, qn.Paper(m=6, L=2)
    found = qn.QNormLoss(50, method=method, reduction="none", seed=5, **space)(model, x, y)
    torch.testing.assert_close(
        found, estimator(model, x, y, 50, method=method, seed=5, **space).value
    )


def test_one_picked_transform_has_the_value_and_mean_gradient_of_them_all():
    model, x, y = small_problem(examples=1)
    x, y = x.expand(600, -1, -1, -1), y.expand(600)
    scale = torch.ones(len(x), requires_grad=True)  # so that each copy has a gradient of its own
    darken = qn.Transform(lambda images, u: images * u.view(-1, 1, 1, 1), dimensions=1)

    def loss(outputs, owner):
        return (outputs[:, 0] * 20).exp() * scale[owner] ** outputs[:, 1].detach()

    values, gradients = [], []
    for method in (qn.Adaptive(budget=5), qn.MonteCarlo(8)):
        options = {"method": method, "loss": loss, "reduction": "none", "seed": 0}
        values.append(qn.QNormLoss(4, perturbation=darken, **options)(model, x, torch.arange(600)))
        gradients += torch.autograd.grad(values[-1].sum(), scale)
    torch.testing.assert_close(*values)
    assert not torch.allclose(*gradients)
    assert_unbiased(gradients[0] - gradients[1])


@given(q=st.floats(0.5, 2000), eps=st.floats(1e-4, 0.5), budget=st.integers(2, 45))
def test_the_draws_stay_in_the_box_and_the_budget(q, eps, budget):
    inner, x, y = small_problem()
    inputs, passes = [], []

    def call(model, rows):
        inputs.append(rows.detach())
        passes.append(len(rows) * (1 if torch.is_grad_enabled() else 0.5) / len(x))
        return model(rows)

    loss = qn.QNormLoss(q, eps=eps, method=qn.Adaptive(budget), seed=0)
    loss(model := Wrapped(inner, call), x, y)  # the first call also checks the model
    passes.clear()
    assert 0 < loss(model, x, y) < math.inf
    assert sum(passes) <= budget
    scored = inputs[-1].unflatten(0, (-1, len(x)))
    assert (scored - x).abs().max() <= eps + 1e-6
    assert 0 <= scored.min() <= scored.max() <= 1


def test_infinite_q_is_adversarial_training():
    target = linear_modes(1)
    weight, bias = target.model.parameters()
    corner = torch.where(weight[1] > 0, *reversed(target.corners())).float()
    found = qn.QNormLoss(math.inf, eps=0.3, reduction="none")(target.model, target.x, target.y)
    torch.testing.assert_close(found.log(), corner @ weight[1] + bias[1])
