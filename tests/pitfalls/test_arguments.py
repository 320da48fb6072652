"""Arguments past the limits or on the wrong scale are refused at once, in few words."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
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


@pytest.mark.parametrize(
    "noise",
    [qn.LinfBall(8), qn.LinfBall([8, 0, 0]), qn.L2Ball(128), qn.Gaussian(25)],
    ids=str,
)
@pytest.mark.parametrize("name", ["adaptive", "mc", "loss"])
def test_noise_that_is_wider_than_the_bounds(name, noise):
    with pytest.raises(ValueError, match=r"wider than bounds.*/255.*bounds=None"):
        log_values(name, never_called, *examples(), perturbation=noise)


@given(st.sampled_from([torch.bfloat16, torch.float16]), st.floats(0.02, 0.3), st.booleans())
def test_a_half_precision_model_sees_no_input_outside_the_ball(dtype, eps, clamp):
    model, (x, y), seen = perceptron().to(dtype), examples(1), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().float()))
    qn.pgd(model, x, y, perturbation=qn.LinfBall(eps, clamp=clamp), steps=5, batch_size=1)
    assert eps / 2 < max((each - x).abs().max() for each in seen if len(each) == 1) <= eps + 1e-6


def speckle(images, parameters):
    return images + 0.1 * (parameters.view_as(images) - 0.5)


def test_a_transform_with_many_parameters_is_searched_by_its_gradient_or_refused():
    problem, options = (perceptron(), *examples(), 100), {"method": qn.Adaptive(60), "seed": 0}
    noise = qn.Transform(speckle, 48)
    found, expected = (
        heard(f, *problem, perturbation=noise, **options)[0] for f in (qn.ps_mh, qn.ps_hmc)
    )
    assert torch.equal(found.value, expected.value)
    with pytest.raises(ValueError, match="48 parameters"):
        qn.ps_mh(*problem, perturbation=qn.Transform(lambda x, u: speckle(x, u.detach()), 48))
    with pytest.raises(ValueError, match="48 parameters"):
        qn.ps_mh(*problem, perturbation=noise, method=qn.Paper())


def test_an_attack_takes_no_loss():
    with pytest.raises(ValueError, match=r"leave loss= out.*pgd"):
        qn.attack(never_called, *examples(), loss=nn.CrossEntropyLoss(reduction="none"))


@pytest.mark.parametrize(
    "change", [{"eps": 0.2}, {"perturbation": qn.Gaussian(0.1)}, {"bounds": None}], ids=str
)
def test_assigning_to_a_loss_is_like_making_it_so(change):
    problem, criterion = (perceptron(), *examples()), qn.QNormLoss(10, seed=0)
    ((name, value),) = change.items()
    setattr(criterion, name, value)
    assert getattr(criterion, name) == value
    assert criterion(*problem) == qn.QNormLoss(10, seed=0, **change)(*problem)


@pytest.mark.parametrize("name", ["method", "reduction", "loss", "seed", "batch_size", "compile"])
def test_or_is_refused(name):
    with pytest.raises(AttributeError, match=f"{name}.*new QNormLoss"):
        setattr(qn.QNormLoss(10), name, None)


@pytest.mark.parametrize("name", ["adaptive", "mc", "pgd", "loss"])
def test_a_loss_that_rounds_to_just_under_zero_is_zero(name):
    def loss(least):
        return lambda z, y: (z[:, 0] - z[:, 1] + 9).clamp(0) * (y > 0) + least * (y == 0)

    problem = perceptron(), *examples()
    found, expected = (heard(log_values, name, *problem, loss=loss(v))[0] for v in (-1e-7, 0))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(reduction="none")])
def test_the_gradient_reaches_whatever_made_the_inputs_and_the_targets(loss):
    model, x, teacher = perceptron(), examples()[0].requires_grad_(), torch.randn(4, 3)
    criterion = qn.QNormLoss(1, eps=1e-5, loss=loss)
    found, expected = (
        torch.autograd.grad(f(x, teacher.requires_grad_().softmax(1)), (x, teacher))
        for f in (partial(criterion, model), lambda x, y: nn.functional.cross_entropy(model(x), y))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match=r"x\.detach"):
        qn.QNormLoss(1, perturbation=qn.Spatial())(model, 1 * x, teacher.softmax(1))
