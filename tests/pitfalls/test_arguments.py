"""Arguments past the limits or on the wrong scale are refused at once, in few words."""

import math

import pytest
import torch
from torch import nn

import qnorm_cuda as qn

from ..models import ESTIMATORS, WITH_Q
from .calls import EVERY, IN_A_BALL, LOSSES, examples, heard, log_values, perceptron

HUGE = 10**12
TAKE_Q = [*WITH_Q, *LOSSES]


def never_called(x):
    pytest.fail("the model ran")


@pytest.mark.parametrize("q", [1e-3, 1e-4, 1e-5])
@pytest.mark.parametrize("name", [name for name in TAKE_Q if name in IN_A_BALL])
def test_a_tiny_q_gives_the_geometric_mean_or_states_its_limit(name, q):
    """The log-loss is uniform on (-0.5, 0.5), so the geometric mean is 1."""
    x, y = torch.full((200, 1), 0.5), torch.zeros(200)
    options = {"q": q, "eps": 0.5, "loss": lambda z, y: (z[:, 0] - 0.5).exp()}
    found, said = heard(log_values, name, lambda x: x, x, y, **options)
    if found is None:
        assert q < 1e-3
        assert "q=0.001" in said
    else:
        assert found.mean().abs() < 4 * found.std() / len(found) ** 0.5
        assert found.std() < 0.5


@pytest.mark.parametrize("q", [9e-6, 1e-300, 1e37])
@pytest.mark.parametrize("name", TAKE_Q)
def test_a_q_past_the_limits(name, q):
    with pytest.raises(ValueError, match=r"between 1e-05 and 1e\+36"):
        log_values(name, never_called, *examples(), q=q)


@pytest.mark.parametrize(
    "call",
    [
        lambda *problem: qn.mc(*problem, 1, m=HUGE),
        lambda *problem: qn.pgd(*problem, steps=HUGE),
        lambda *problem: qn.pgd(*problem, restarts=HUGE),
        lambda *problem: qn.pgd(*problem, steps=10**6, restarts=10**6),
        lambda *problem: qn.ps_hmc(*problem, 1, method=qn.Adaptive(HUGE)),
        lambda *problem: qn.ps_hmc(*problem, 1, method=qn.Paper(m=HUGE)),
        lambda *problem: qn.ps_mh(*problem, 1, method=qn.Paper(m=10**6, L=10**6)),
        lambda *problem: qn.ps_mh(*problem, 1, perturbation=qn.Transform(never_called, HUGE)),
        lambda *problem: qn.QNormLoss(1, method=qn.MonteCarlo(10**9))(*problem),
    ],
)
def test_a_count_past_its_limit(call):
    with pytest.raises(ValueError, match=r"the limit is 1[0,]+: lower it"):
        call(never_called, *examples())


@pytest.mark.parametrize("name", EVERY)
def test_a_huge_batch_size_costs_nothing(name):
    found, _ = heard(log_values, name, perceptron(), *examples(), batch_size=HUGE)
    assert found.isfinite().all()


@pytest.mark.parametrize("row", [[1, 0, 1], [0, 0, 0], [math.nan] * 3, [2.5, -1, -0.5], 1.5])
@pytest.mark.parametrize("name", ["adaptive", "paper", "mc", "pgd", "mh", "loss", "loss-mc"])
def test_a_label_that_is_no_one_class_is_named_with_loss(name, row):
    x, y = examples()
    y = y.float() if row == 1.5 else nn.functional.one_hot(y).float()
    y[2] = torch.tensor(row)
    with pytest.raises(ValueError, match=r"y\[2\].*loss="):
        log_values(name, perceptron(), x, y)


@pytest.mark.parametrize("name", EVERY)
def test_an_unreduced_loss_is_told_to_sum_and_that_cures_it(name):
    model, (x, _), tags = perceptron(), examples(), (torch.rand(4, 3) < 0.5).float()
    each = nn.BCEWithLogitsLoss(reduction="none")
    with pytest.raises(ValueError, match="sum it over its last dimension"):
        log_values(name, model, x, tags, loss=each)
    found, _ = heard(log_values, name, model, x, tags, loss=lambda z, y: each(z, y).sum(-1))
    assert found.isfinite().all()


@pytest.mark.parametrize("name", EVERY)
def test_pixels_up_to_255_are_told_to_divide(name):
    x, y = examples()
    with pytest.raises(TypeError, match="/ 255"):
        log_values(name, never_called, (255 * x).byte(), y, bounds=(0, 255))
    with pytest.raises(ValueError, match="divide x by 255"):
        log_values(name, never_called, 255 * x, y)


@pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree)")
@pytest.mark.parametrize("name", ["mc", "pgd", "adaptive", "loss"])
def test_floats_up_to_255_with_their_bounds_are_on_one_scale(name):
    model, (x, y) = perceptron(), examples()
    found = log_values(name, lambda x: model(x / 255), 255 * x, y, eps=25.5, bounds=(0, 255))
    torch.testing.assert_close(found, log_values(name, model, x, y, eps=0.1), atol=5e-3, rtol=0)


def test_a_mask_is_never_printed_whole():
    model, (x, y) = perceptron(), examples()
    mask = torch.rand_like(x)
    texts = [repr(qn.QNormLoss(10, eps=mask)), repr(ESTIMATORS["mc"](model, x, y, eps=mask))]
    for options in [
        {"eps": -mask},
        {"eps": mask[:3].tolist()},
        {"bounds": (mask, mask - 1)},
        {"bounds": (mask + 1, 3)},
        {"eps": mask, "perturbation": qn.Spatial()},
    ]:
        texts.append(heard(qn.mc, model, x, y, 1, **options)[1])
        assert "values from" in texts[-1]
    assert max(map(len, texts)) < 400


def test_nor_are_a_transforms_many_parameters():
    def shade(images, parameters):
        return images * (1 - 0.1 * parameters.mean(1)[:, None, None, None])

    found = qn.mc(perceptron(), *examples(), 1, m=4, perturbation=qn.Transform(shade, 500))
    assert "500 values from" in repr(found)
    assert len(repr(found)) < 400


@pytest.mark.parametrize("name", LOSSES)
def test_validation_need_not_advance_a_schedule(name):
    model, (x, y) = perceptron(), examples()

    def history(validate):
        loss, values = qn.QNormLoss(**LOSSES[name] | {"q": lambda n: 2**n}, seed=0), []
        for _ in range(3):
            values.append(loss(model, x, y).item())
            with torch.no_grad():
                validate(loss)
        return values

    plain = history(lambda loss: None)
    assert history(lambda loss: loss(model, x, y, advance=False)) == plain
    assert history(lambda loss: loss(model, x, y))[1:] != plain[1:]
