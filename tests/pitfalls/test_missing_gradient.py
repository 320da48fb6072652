"""A gradient that is zero or not finite must never pass for robustness."""

import math

import pytest
import torch
from torch import nn

import qnorm_cuda as qn

from .calls import (
    BY_GRADIENT,
    ESTIMATORS,
    EVERY,
    WITH_GRADIENT,
    examples,
    heard,
    log_values,
    perceptron,
)

STEPS = {
    "sign": lambda x: (40 * x).sin().sign(),
    "where over sqrt": lambda x: torch.where(x > 0.5, (x - 0.5).sqrt(), x),
    "norm of nothing": lambda x: x + (0 * x).square().sum((1, 2, 3), keepdim=True).sqrt(),
}


def margin(outputs, y):
    own = nn.functional.one_hot(y, outputs.shape[1]).bool()
    return outputs[own] - outputs.masked_fill(own, -1e9).amax(1)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", BY_GRADIENT)
def test_there_is_no_figure_and_a_message_names_the_gradient_and_its_cures(name, step):
    model = perceptron()
    found, said = heard(log_values, name, lambda x: model(STEPS[step](x)), *examples())
    assert found is None if name.startswith("loss") else found.isnan().all()
    for words in ("4 of 4 examples had an input gradient", "straight-through", "mc", "ps_mh"):
        assert words in said


@pytest.mark.parametrize("name", EVERY)
def test_both_cures_are_quiet(name):
    model, step = perceptron(), lambda x: (64 * x).long() / 64
    cured = (lambda x: x + (step(x) - x).detach()) if name in BY_GRADIENT else step
    _, said = heard(log_values, name, lambda x: model(cured(x)), *examples())
    assert "gradient" not in said


@pytest.mark.parametrize("name", WITH_GRADIENT)
def test_only_the_examples_without_a_gradient_are_flagged(name):
    model, coarse = perceptron(), torch.tensor([False, True, False, True])

    def mixed(x, coarse):
        return model(torch.where(coarse[:, None, None, None], STEPS["sign"](x), x))

    found, _ = heard(ESTIMATORS[name], mixed, *examples(), extra={"coarse": coarse})
    assert torch.equal(found.flags["no_gradient"], coarse)
    assert torch.equal(found.value.isnan(), coarse)


@pytest.mark.parametrize("name", ["adaptive", "pgd", "loss", "loss-worst"])
def test_a_hinge_that_is_flat_wherever_the_search_went(name):
    def hinge(outputs, y):
        return (1 - margin(outputs, y)).relu()

    model, (x, _) = perceptron(), examples()
    y = model(x).argmax(1)
    _, said = heard(log_values, name, lambda x: 1e4 * model(x), x, y, loss=hinge, eps=1e-4)
    assert "4 of 4 examples had an input gradient" in said


@pytest.mark.parametrize("name", BY_GRADIENT)
def test_a_loss_that_is_truly_constant_is_quiet(name):
    model, (x, y) = perceptron(), examples()
    for call, options in [
        (lambda x: model(0 * x), {}),
        (lambda x: model((x / 10).round()), {}),
        (model, {"loss": lambda outputs, y: 0 * outputs[:, 0] + 3}),
    ]:
        found, said = heard(log_values, name, call, x, y, **options)
        assert found.isfinite().all()
        assert "gradient" not in said


@pytest.mark.parametrize("name", BY_GRADIENT)
def test_a_step_outside_autograd_is_an_error_with_the_same_cures(name):
    model = perceptron()
    found, said = heard(log_values, name, lambda x: model((255 * x).byte() / 255), *examples())
    assert found is None
    assert "straight-through" in said
    assert "ps_mh" in said


ROUNDED = {
    "logsumexp": lambda z, y: z.logsumexp(1) - z.gather(1, y[:, None])[:, 0],
    "one less the chance": lambda z, y: 1 - z.softmax(1).gather(1, y[:, None])[:, 0],
}


def confident_problem():
    """The margin is 40 at x and -8 at the ball's worst corner. Float32 loses the loss past 17."""
    signs = torch.randn(48).sign()

    def model(x):
        return nn.functional.pad(10 * (x - 0.5) @ signs[:, None] - 40, (1, 0))

    return model, torch.full((6, 48), 0.5), torch.zeros(6, dtype=torch.int64)


@pytest.mark.parametrize("loss", ROUNDED)
def test_a_loss_that_rounds_to_zero_still_leads_to_the_worst_corner(loss):
    model, x, y = confident_problem()
    options = {"eps": 0.1, "loss": ROUNDED[loss], "seed": 0}
    assert not ROUNDED[loss](model(x), y).any()
    worst = ROUNDED[loss](torch.tensor([[0.0, 8.0]]), y[:1]).item()
    attack = qn.pgd(model, x, y, steps=10, **options)
    assert attack.robust_accuracy == 0
    assert float(attack) == pytest.approx(worst, rel=1e-3)
    assert qn.QNormLoss(torch.inf, **options)(model, x, y).item() == pytest.approx(worst, rel=1e-3)


def test_and_to_the_exact_q_norm():
    """Near the corner the loss is 8 less a sum of 48 uniforms on (0, 2): a beta integral."""
    found = qn.ps_hmc(*confident_problem(), 1000, eps=0.1, loss=ROUNDED["logsumexp"], seed=0)
    exact = math.log(8) + (48 * math.log(4) + math.lgamma(1001) - math.lgamma(1049)) / 1000
    assert (found.log_value - exact).abs().max() < 2e-3
