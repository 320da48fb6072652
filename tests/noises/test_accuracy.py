"""Every noise against exact answers, or against many plain draws."""

import functools
import math

import pytest
import torch

import qnorm_cuda as qn
from bench.exact import linear_modes, linear_rivals, small_network
from bench.noises import cut_ball
from qnorm_cuda.methods import annealing, norms
from qnorm_cuda.methods.plan import Plan, Round
from qnorm_cuda.perturbations import l2
from qnorm_cuda.perturbations.normal import Normal

from ..estimators.checks import assert_unbiased, score_by

pytestmark = pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree)")

ROUND = [qn.Gaussian(0.25), qn.L2Ball(4.0)]
CLAMPED = [qn.Gaussian(0.4), qn.L2Ball(1.5), qn.LinfBall(0.6, clamp=True)]


def each(noises):
    return pytest.mark.parametrize("noise", noises, ids=lambda noise: type(noise).__name__)


def on_copies(estimator, model, x, q, copies, **options):
    y = torch.zeros(copies, dtype=torch.int64)
    return estimator(model, x.repeat(copies, 1), y, q, seed=0, **options)


def test_the_quadrature_agrees_with_the_closed_form():
    target, q = linear_rivals(1, 2000, examples=2), 100
    margin = target.model(target.x)[:, 1].double()
    exact = margin + q * 0.25**2 * target.model.weight[1].double().square().sum() / 2
    torch.testing.assert_close(target.log_z(q, qn.Gaussian(0.25)), exact, rtol=1e-6, atol=0)


@each(ROUND)
@pytest.mark.parametrize(("rivals", "margin"), [(1, 2000), (2, 8)])
def test_exact_targets_in_784_dimensions(noise, rivals, margin, device):
    target, powers = linear_rivals(rivals, margin, examples=2, seed=7), [1, 10, 100, 1000]
    exact = torch.stack([target.log_z(q, noise) for q in powers])
    problem = target.model.to(device), target.x, target.y
    found = qn.ps_hmc(*problem, powers, perturbation=noise, bounds=None, seed=0)
    assert (found.log_value.cpu() - exact).abs().mean(1).max() < 0.01


@each([qn.Gaussian(0.5), qn.L2Ball(2.0)])
@pytest.mark.parametrize("q", [2, 10, 40], ids=["gentle", "weighted", "annealed"])
def test_the_weights_are_unbiased_and_the_bound_holds(noise, q, monkeypatch):
    score_by(monkeypatch, chains=4 * (q == 40))
    target = linear_rivals(2, 1, size=12, examples=1, scale=0.5)
    found = on_copies(qn.ps_hmc, target.model, target.x, q, 300, perturbation=noise, bounds=None)
    exact = target.log_z(q, noise)
    assert found.diagnostics["acceptance"].isfinite().all() == (q == 40)
    assert_unbiased((q * (found.log_value - exact)).exp() - 1)
    assert (found.lower_bound(0.8).log() <= exact).double().mean() >= 0.8


def test_a_ball_with_no_hidden_coordinates_is_caught(monkeypatch):
    target, noise = linear_rivals(1, 1, size=12, examples=1, scale=0.5), qn.L2Ball(2.0)

    def errors():
        found = on_copies(qn.mc, target.model, target.x, 2, 40, perturbation=noise, bounds=None)
        return (2 * (found.log_value - target.log_z(2, noise))).exp() - 1

    assert_unbiased(errors())
    monkeypatch.setattr(l2, "HIDDEN_COORDINATES", 0)
    with pytest.raises(AssertionError):
        assert_unbiased(errors())


def plain_draws(noise, x, count):
    """With torch's own generator, so that they owe nothing to the kernels."""
    normal, uniform = torch.randn(count, x.shape[1]), torch.rand(count, x.shape[1])
    if isinstance(noise, qn.Gaussian):
        return (x + noise.sigma * normal).clamp(0, 1)
    if isinstance(noise, qn.LinfBall):
        return (x + noise.eps * (2 * uniform - 1)).clamp(0, 1)
    length = noise.eps * uniform[:, :1] ** (1 / x.shape[1])
    return (x + length * normal / normal.norm(dim=1, keepdim=True)).clamp(0, 1)


@functools.cache
def clamped_case(noise):
    torch.manual_seed(0)
    model = linear_rivals(2, 1, size=12, scale=0.7).model
    x = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 0.01, 0.1, 0.5, 0.7, 0.98]])
    logits = model(plain_draws(noise, x, 10**6))
    return model, x, logits.logsumexp(1) - logits[:, 0]


def clamped_errors(estimator, noise, q):
    model, x, losses = clamped_case(noise)
    powers = losses.double() ** q
    found = on_copies(estimator, model, x, q, 150, perturbation=noise)
    slack = 4 * powers.std() / powers.mean() / len(powers) ** 0.5
    return found.value.double() ** q / powers.mean() - 1, slack


@each(CLAMPED)
@pytest.mark.parametrize(("estimator", "q"), [(qn.mc, 1), (qn.ps_hmc, 1), (qn.ps_hmc, 2)])
def test_the_clamped_forms_agree_with_a_million_plain_draws(noise, estimator, q):
    assert_unbiased(*clamped_errors(estimator, noise, q))


@each(CLAMPED)
def test_annealing_under_a_clamp_is_unbiased(noise, monkeypatch):
    short = Plan((Round(1, 2),), width=1, scoring=100)
    monkeypatch.setattr(norms, "tilt_plan", lambda *arguments: short)
    score_by(monkeypatch, chains=4)
    assert_unbiased(*clamped_errors(qn.ps_hmc, noise, 4))


@each(CLAMPED[:2])
def test_the_annealing_force_is_the_gradient_so_short_steps_are_accepted(noise, monkeypatch):
    def refusals():
        target = linear_rivals(2, 1, size=40, examples=8, scale=0.5)
        x = (3 * target.x - 1).clamp(0, 1)
        found = qn.ps_hmc(target.model, x, target.y, 40, perturbation=noise, seed=0)
        return 1 - found.diagnostics["acceptance"].mean()

    def with_short_steps(backend, chain, *others):
        prepare(backend, chain, *others)
        chain.next_step_size.fill_(0.1)

    def with_a_wrong_force(region, chain, gradient):
        turn(region, chain._replace(power=chain.power / 5), gradient=gradient)

    score_by(monkeypatch, chains=4)
    prepare = annealing.anneal_prepare
    monkeypatch.setattr(annealing, "anneal_prepare", with_short_steps)
    right, turn = refusals(), Normal.anneal_turn
    monkeypatch.setattr(Normal, "anneal_turn", with_a_wrong_force)
    assert right < 0.1 < refusals()


def test_each_example_may_have_its_own_size_and_mask():
    target = linear_rivals(1, 8, size=60, examples=3, scale=0.5)
    sizes = torch.tensor([[0.5], [1], [2]]) * (torch.arange(60) < torch.tensor([[60], [20], [3]]))
    for kind in (qn.Gaussian, qn.L2Ball):
        problem = target.model, target.x, target.y
        found = qn.ps_hmc(*problem, 5, perturbation=kind(sizes), bounds=None, seed=0, batch_size=2)
        exact = torch.stack([target.log_z(5, kind(size))[at] for at, size in enumerate(sizes)])
        assert ((found.log_value - exact).abs() < 4 * found.stderr + 1e-3).all()
        assert torch.equal(found.worst_input[sizes == 0], target.x[sizes == 0])


def test_the_ball_written_as_a_transform_agrees_with_the_built_in_one():
    target, powers = linear_modes(2, examples=2), [1, 10, 1000, math.inf]
    problem = target.model, target.x, target.y, powers
    found = qn.ps_hmc(*problem, perturbation=qn.Transform(cut_ball, 784), seed=0)
    built_in = qn.ps_hmc(*problem, eps=0.3, seed=0)
    torch.testing.assert_close(found.log_value, built_in.log_value, rtol=0, atol=2e-3)
    again = cut_ball(target.x, found.worst_transform["parameters"])
    torch.testing.assert_close(again, found.worst_input)


def test_a_transform_of_two_parameters_on_a_rough_loss():
    target = small_network(examples=4)
    noise = qn.Transform(cut_ball, 2)
    found = qn.ps_hmc(target.model, target.x, target.y, 10, perturbation=noise, seed=0)
    assert ((found.log_value - target.log_z(10, 201)).abs() < 4 * found.stderr + 1e-3).all()


def test_laplace_noise_as_a_transform():
    def laplace(x, u):
        return x + torch.distributions.Laplace(0, 0.1).icdf(u)

    target, q = linear_rivals(1, 70, examples=1), 5
    rates = q * 0.1 * target.model.weight[1].double()
    exact = target.model(target.x)[0, 1] - (1 - rates**2).log().sum() / q
    noise = qn.Transform(laplace, 784)
    found = on_copies(qn.ps_hmc, target.model, target.x, q, 16, perturbation=noise)
    assert_unbiased((q * (found.log_value - exact)).exp() - 1)
    assert (found.log_value - exact).abs().mean() < 0.03


def largest_margin(x, weights, eps):
    """Over the ℓ2 ball within [0, 1], by bisection on the length of a clamped step."""
    least, most = torch.zeros(len(x), 1), torch.full((len(x), 1), 1e3)
    for _ in range(50):
        point = (x + (middle := (least + most) / 2) * weights).clamp(0, 1)
        fits = (point - x).norm(dim=1, keepdim=True) <= eps
        least, most = middle.where(fits, least), most.where(fits, middle)
    return point @ weights


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_the_worst_case_in_the_l2_ball(backend):
    target, options = linear_rivals(1, 70, examples=2), {"seed": 0, "backend": backend}
    x = (2 * target.x - 0.5).clamp(0, 1)
    exact = largest_margin(x, target.model.weight[1], 4.0) - 70
    for found in (
        qn.pgd(target.model, x, target.y, perturbation=qn.L2Ball(4.0), **options),
        qn.ps_hmc(target.model, x, target.y, math.inf, perturbation=qn.L2Ball(4.0), **options),
    ):
        assert ((found.worst_input - x).norm(dim=1) <= 4 + 1e-5).all()
        gain = exact - target.model(x)[:, 1]
        assert ((exact - found.log_value) / gain).abs().max() < 0.02


def test_the_clamped_ball_has_the_worst_case_of_the_cut_one():
    target = linear_modes(1, examples=2)
    found, cut = (
        qn.pgd(target.model, target.x, target.y, perturbation=qn.LinfBall(0.3, clamp=c), seed=0)
        for c in (True, False)
    )
    assert torch.equal(found.worst_input, cut.worst_input)


@each(ROUND)
def test_the_loss_has_the_gradient_of_the_exact_answer(noise):
    target = linear_rivals(1, 70, examples=1)
    weight = target.model.weight.requires_grad_()
    loss = qn.QNormLoss(10, perturbation=noise, method=qn.Adaptive(100), bounds=None, seed=0)
    loss(target.model, target.x.repeat(64, 1), target.y.repeat(64)).log().backward()
    along, sides = (weight.grad[1] @ weight[1]).item(), []
    for factor in (1.01, 0.99):
        scaled = linear_rivals(1, 70, examples=1)
        scaled.model.weight.mul_(factor)
        sides.append(scaled.log_z(10, noise).item())
    assert along == pytest.approx((sides[0] - sides[1]) / 0.02, abs=4 * 0.9 / 640**0.5)
