"""Losses and settings at the edges of the definition."""

import math

import pytest
import torch
from torch import nn

import qnorm_cuda as qn

from ..models import ESTIMATORS, Wrapped
from .checks import as_measured, assert_same, assert_unbiased


def first_pixel(x):
    return x.flatten(1)[:, :1]


def hinge(outputs, y):
    return (outputs[:, 0] - 0.5).relu()


@pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree|no moves)")
def test_nan_in_one_region_of_one_example(estimator, problem):
    model, x, y = problem
    x = x.clamp(max=0.8)
    expected = estimator(model, x, y)
    x[1] = 0.9 + 0.1 * x[1]

    def call(model, x):
        spoilt = (x.mean((1, 2, 3)) > 0.7) & ((x[:, 0, 4, 4] * 1000).sin() > -0.5)
        return model(x) * torch.where(spoilt, math.nan, 1)[:, None]

    with pytest.warns(qn.QNormWarning, match="1 of 4 examples had a NaN loss"):
        found = estimator(Wrapped(model, call), x, y)
    assert found.flags["nan"].tolist() == [False, True, False, False]
    assert torch.equal(found.log_value.isnan(), found.flags["nan"])
    torch.testing.assert_close(found.log_value[[0, 2, 3]], expected.log_value[[0, 2, 3]])


def test_in_what_is_withheld_nan_draws_weigh_nothing_and_nan_proposals_are_rejected():
    x, y = torch.full((200, 1), 0.5), torch.zeros(200)

    def loss(outputs, y):
        return torch.where(outputs[:, 0] > 0.6, math.nan, 1 + 0 * outputs[:, 0])

    with pytest.warns(qn.QNormWarning, match="NaN loss"):
        sampled = qn.mc(first_pixel, x, y, 1, eps=0.2, loss=loss, m=100)
    assert_unbiased(as_measured(sampled).exp() - 0.75)
    with pytest.warns(qn.QNormWarning, match="NaN loss"):
        walked = qn.ps_hmc(first_pixel, x, y, 1, eps=0.2, loss=loss, method=qn.Paper(m=200, L=1))
    assert (as_measured(walked) == 0).all()
    assert 0.8 < walked.diagnostics["acceptance"].mean() < 0.98


def test_a_hinge_loss_has_zero_weight_where_it_is_zero():
    arguments = {"x": torch.full((200, 1), 0.5), "y": torch.zeros(200), "eps": 0.2, "loss": hinge}
    assert_unbiased(qn.mc(first_pixel, q=1, m=50, **arguments).value - 0.05)
    assert qn.pgd(first_pixel, restarts=20, **arguments).value.tolist() == pytest.approx(
        [0.2] * 200
    )
    with pytest.raises(ValueError, match=r"Paper .* is 0 in places"):
        ESTIMATORS["paper"](first_pixel, **arguments)


def test_an_infinite_loss(estimator, problem):
    def loss(outputs, y):
        return outputs.exp().sum(1) * torch.where(y == 2, math.inf, 1)

    assert estimator(*problem, loss=loss).value.isinf().tolist() == [False, False, True, False]


def test_eps_zero_gives_the_clean_loss(box_estimator, problem):
    model, x, y = problem
    clean = nn.functional.cross_entropy(model(x), y, reduction="none")
    found = box_estimator(model, x, y, eps=0)
    torch.testing.assert_close(found.value, clean)
    assert torch.equal(found.worst_input, x)


def test_a_constant_loss(estimator, problem):
    found = estimator(*problem, loss=lambda outputs, y: 0 * outputs[:, 0] + 2.5)
    assert found.value.tolist() == pytest.approx([2.5] * 4)


def test_infinite_q_gives_the_worst_case_found(q_estimator, problem):
    model, x, y = problem
    found = q_estimator(model, x, y, q=math.inf)
    at_worst = nn.functional.cross_entropy(model(found.worst_input), y, reduction="none")
    torch.testing.assert_close(found.value, at_worst)
    torch.testing.assert_close(found.value, found.worst_loss)
    assert (found.value > found.clean_loss).all()


def test_a_users_loss_sees_the_raw_outputs(estimator, problem):
    model, x, y = problem

    def loss(outputs, y):
        return nn.functional.cross_entropy(outputs["b"], y, reduction="none")

    packed = Wrapped(model, lambda m, x: {"a": x.flatten(1), "b": m(x)})
    assert_same(estimator(packed, x, y.int(), loss=loss), estimator(model, x, y), tolerance=0.01)
