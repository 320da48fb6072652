"""Data that belongs to each example: as extra=, as eps or bounds, or wrongly in a closure."""

import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qnorm_cuda as qn

from ..models import IN_A_BOX
from .calls import (
    ESTIMATORS,
    EVERY,
    IN_A_BALL,
    assert_close,
    examples,
    heard,
    log_values,
    perceptron,
)

pytestmark = pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree)")
ONE_ROW_EACH = ["paper", "pgd", "pgd-l2", "loss-worst"]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.dropout = perceptron(), nn.Dropout()

    def forward(self, x, gate, shift=0.0):
        return self.model(self.dropout(x) * gate) + shift


def gated_problem():
    return Gated().eval(), *examples(), torch.rand(4, 3, 4, 4) < 0.5


def tiled(gate, x):
    """It fits any number of rows, so no shape error gives a closure away."""
    return gate[torch.arange(len(x)) % len(gate)]


def one_at_a_time(name, call_of, x, y, options_of=lambda i: {}):
    alone = (
        log_values(name, call_of(i), x[[i]], y[[i]], index=[i], **options_of(i))
        for i in range(len(x))
    )
    return torch.cat(list(alone))


@pytest.mark.parametrize("name", EVERY)
def test_extra_follows_its_rows(name):
    model, x, y, gate = gated_problem()
    shift = torch.randn(4, 3)
    expected = one_at_a_time(name, lambda i: lambda x: model(x, gate[i], shift[i]), x, y)
    for batch_size in (None, 3):
        extra = {"gate": gate, "shift": shift}
        assert_close(log_values(name, model, x, y, extra, batch_size=batch_size), expected)


@pytest.mark.parametrize("batch_size", [None, 4, 2])
@pytest.mark.parametrize("holder", ["model", "model that slices", "loss"])
@pytest.mark.parametrize("name", EVERY)
def test_a_closure_is_right_or_is_told_of_extra(name, holder, batch_size):
    model, x, y, gate = gated_problem()
    expected = log_values(name, model, x, y, {"gate": gate})
    call, options = {
        "model": (lambda x: model(x, gate), {}),
        "model that slices": (lambda x: model(x, tiled(gate, x)), {}),
        "loss": (
            model,
            {
                "extra": {"gate": gate},
                "loss": lambda z, _: nn.functional.cross_entropy(z, y, reduction="none"),
            },
        ),
    }[holder]
    found, said = heard(log_values, name, call, x, y, batch_size=batch_size, **options)
    if name in ONE_ROW_EACH and batch_size != 2:
        assert found is not None, said
    if found is None:
        assert "extra=" in said
    else:
        assert_close(found, expected)


def test_a_model_that_takes_one_row_only_may_object_in_its_own_way():
    class Refusal(Exception):
        pass

    def one_only(x):
        if len(x) > 1:
            raise Refusal
        return model(x)

    model, (x, y) = perceptron(), examples(1)
    assert_close(log_values("pgd", one_only, x, y), log_values("pgd", model, x, y))


@pytest.mark.parametrize("count", [2, 3])
def test_a_closure_is_noticed_in_the_smallest_batches(count):
    model, x, y, gate = gated_problem()
    with pytest.raises(ValueError, match="extra="):
        qn.mc(lambda x: model(x, tiled(gate[:count], x)), x[:count], y[:count], 1, m=8)


def test_a_closure_is_refused_when_a_schedule_begins_to_stack_rows():
    model, x, y, gate = gated_problem()
    loss = qn.QNormLoss(math.inf, method=qn.Adaptive(40))
    loss(lambda x: model(x, tiled(gate, x)), x, y)
    loss.q = 10
    with pytest.raises(ValueError, match="extra="):
        loss(lambda x: model(x, tiled(gate, x)), x, y)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"gate": torch.ones(3, 1, 1, 1)}, "a row for each of the 4 examples"),
        ({"gate": 1.0}, "functools.partial"),
        ({"gate": "open"}, r"extra\['gate'\] must be a tensor"),
        (torch.ones(4), "keyword arguments"),
    ],
)
@pytest.mark.parametrize("name", ["pgd", "loss"])
def test_a_bad_extra_names_its_fault(name, extra, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        log_values(name, Gated(), *examples(), extra)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_module_in_a_partial_is_still_put_in_eval_mode(name):
    model, x, y, gate = gated_problem()
    bound = functools.partial(model, gate=gate[0])
    expected = log_values(name, bound, x, y)
    model.train()
    assert_close(log_values(name, bound, x, y), expected)
    assert model.dropout.training


@pytest.mark.parametrize("name", IN_A_BALL)
def test_eps_and_bounds_may_differ_by_example(name):
    model, (x, y) = perceptron(), examples()
    eps = torch.tensor([0.3, 0.0, 0.05, 0.2]).view(4, 1, 1, 1)
    highest = x + 0.1 * torch.rand_like(x)
    expected = one_at_a_time(
        name, lambda i: model, x, y, lambda i: {"eps": eps[i].item(), "bounds": (0, highest[[i]])}
    )
    found = log_values(name, model, x, y, eps=eps, bounds=(0, highest), batch_size=3)
    assert_close(found, expected)


@given(st.sampled_from(IN_A_BOX), st.tuples(*[st.booleans()] * 4), st.sampled_from([None, 3]))
def test_no_masked_coordinate_ever_moves(name, varies, batch_size):
    model, (x, y) = perceptron(), examples()
    mask = torch.rand([n if keep else 1 for n, keep in zip(x.shape, varies, strict=True)]) < 0.5

    def checked(given, clean, free):
        assert torch.equal(given[~free], clean[~free])
        return model(given)

    extra = {"clean": x, "free": mask.expand_as(x)}
    found = log_values(name, checked, x, y, extra, eps=0.1 * mask, batch_size=batch_size)
    assert found.isfinite().all()


def test_a_loss_takes_each_batchs_own_eps_and_bounds():
    model, (x, y) = perceptron(), examples()
    own = {"eps": 0.2 * (torch.rand_like(x) < 0.5), "bounds": (x - 0.1, 2)}
    assert qn.QNormLoss(10, seed=0)(model, x, y, **own) == qn.QNormLoss(10, seed=0, **own)(
        model, x, y
    )
