"""Tilts that `QNormLoss` keeps from epoch to epoch, against a loss whose best tilt is known."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import kl_div

import qnorm_cuda as qn
from qnorm_cuda.methods import kept

from ..models import small_problem

EXAMPLES, SIZE, Q, EPS = 64, 24, 10, 0.25
FROZEN = Path(__file__).parent / "frozen"


class Exponent(nn.Module):
    """With `exponential`, the log-loss is y · input, so the best tilt is q · eps · y."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.scale * x.flatten(1)


def exponential(outputs, y):
    return (outputs * y).sum(1).exp()


def linear_problem(device="cpu", **options):
    slopes = torch.randn(EXAMPLES, SIZE, generator=torch.Generator().manual_seed(0))
    options = {"eps": None if "perturbation" in options else EPS, "examples": EXAMPLES} | options
    loss = qn.QNormLoss(Q, method=qn.Adaptive(2), loss=exponential, bounds=None, seed=0, **options)
    x = torch.zeros(EXAMPLES, SIZE, device=device)
    return loss, Exponent().to(device), x, slopes.to(device)


def epochs(count, loss, model, x, y):
    for _ in range(count):
        for rows in torch.randperm(len(x)).split(EXAMPLES // 2):
            loss(model, x[rows], y[rows], index=rows).sum().backward()


def tilts(loss):
    return loss.state_dict()["tilts"].float()


def error_in_slopes(loss, y):
    return float((tilts(loss) - y).norm() / y.norm())


@pytest.mark.parametrize("examples", [EXAMPLES, None], ids=["kept", "fresh is wrong"])
def test_two_passes_reach_the_exact_value(examples, device):
    loss, *problem = linear_problem(device, examples=examples, reduction="none")
    epochs(15, loss, *problem)
    tilt = Q * EPS * problem[2].double()
    exact = (tilt.sinh() / tilt).log().sum(1) / Q
    gap = loss(*problem, index=range(EXAMPLES)).detach().log() - exact
    assert (gap.abs().max() < 0.01) == bool(examples)


def test_weights_are_unbiased_while_the_tilts_are_still_poor():
    x, y = torch.zeros(4000, 3), torch.tensor([0.6, -0.3, 0.1]).expand(4000, 3)
    options = {"loss": exponential, "bounds": None, "reduction": "none", "seed": 1}
    loss = qn.QNormLoss(Q, eps=EPS, method=qn.Adaptive(2), examples=4000, **options)
    powers = loss(Exponent(), x, y, index=range(4000)).detach().double() ** Q
    exact = ((Q * EPS * y[0]).sinh() / (Q * EPS * y[0])).prod()
    limit = 4 * powers.std() / 4000**0.5
    assert abs(powers.mean() - exact) < limit
    unweighted = exponential(loss.last_inputs[:, 0], y) ** Q
    assert abs(unweighted.mean() - exact) > limit


@pytest.mark.parametrize("noise", [qn.Gaussian(EPS), qn.L2Ball(1.0)], ids=repr)
def test_other_noises_approach_the_estimators_value(noise, device):
    loss, *problem = linear_problem(device, perturbation=noise, reduction="none")
    epochs(12, loss, *problem)
    found = loss(*problem, index=range(EXAMPLES)).detach()
    expected = qn.ps_hmc(*problem, Q, perturbation=noise, loss=exponential, bounds=None, seed=0)
    assert abs((found / expected.value).log().mean()) < 0.05


@pytest.mark.parametrize("factor", [1, 65536, 1e-6])
@pytest.mark.parametrize("batch_size", [None, 10])
def test_the_backward_is_one_more_step_whatever_scales_the_loss(factor, batch_size):
    loss, model, x, y = linear_problem(batch_size=batch_size)
    value = loss(model, x, y, index=range(EXAMPLES))
    assert error_in_slopes(loss, y) == pytest.approx(kept.MEMORY**0.5, rel=0.02)
    (factor * value).backward()
    assert error_in_slopes(loss, y) == pytest.approx(kept.MEMORY, rel=0.02)


@pytest.mark.parametrize("factor", [0, math.inf, math.nan])
def test_a_backward_with_no_gradient_to_give_leaves_them(factor):
    loss, model, x, y = linear_problem()
    value = loss(model, x, y, index=range(EXAMPLES))
    before = tilts(loss)
    (factor * value).backward()
    assert before.any()
    assert torch.equal(tilts(loss), before)


def test_a_backward_to_the_weights_alone_still_keeps_the_search():
    loss, model, x, y = linear_problem()
    for _ in range(25):
        torch.autograd.grad(loss(model, x, y, index=range(EXAMPLES)), model.scale)
    assert error_in_slopes(loss, y) < 0.02


@given(seed=st.integers(0, 2**32), padded=st.integers(0, 5))
def test_a_tilt_follows_its_values_through_any_rearrangement(seed, padded):
    generator, (loss, model, x, y) = torch.Generator().manual_seed(seed), linear_problem()
    loss.load_state_dict(loss.state_dict() | {"tilts": y})
    source = torch.rand(x.shape, generator=generator).argsort(1)
    seen = y.gather(1, source)
    source[:, :padded], seen[:, :padded] = -1, 9
    loss(model, x, seen, index=range(EXAMPLES), source=source).backward()
    assert error_in_slopes(loss, y) < 0.01
    loss(model, x, seen, index=range(EXAMPLES)).backward()
    assert error_in_slopes(loss, y) > 0.2


def test_validation_and_other_rows_are_left_alone():
    loss, model, x, y = linear_problem()
    loss(model, x[:3], y[:3], index=[5, 9, 2]).backward()
    before = tilts(loss)
    assert before.any(1).nonzero()[:, 0].tolist() == [2, 5, 9]
    loss(model, x, y, advance=False).backward()
    with torch.no_grad():
        loss(model, x, y, index=range(EXAMPLES))
    assert torch.equal(tilts(loss), before)


@pytest.mark.parametrize("q", [1000, math.inf])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_restored_loss_goes_on_with_the_same_bits(q, autocast, device):
    model, x, y = small_problem(device)

    def step(loss):
        torch.manual_seed(0)  # for the dropout
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            value = loss(copy.deepcopy(model).train(), x, y, index=range(len(x)))
        value.backward()
        return value.item()

    step(first := qn.QNormLoss(q, eps=0.1, examples=len(x)))
    restored = nn.ModuleDict({"loss": qn.QNormLoss(q, eps=0.1, examples=len(x))}).half()
    restored.load_state_dict(nn.ModuleDict({"loss": first}).state_dict())
    others = restored["loss"], pickle.loads(pickle.dumps(first))
    assert first.state_dict()["tilts"].itemsize == 2
    expected = step(first), step(first)
    for other in others:
        assert (step(other), step(other)) == pytest.approx(expected, rel=1e-3 * x.is_cuda, abs=0)


def test_states_of_both_versions_load():
    loss, *_, y = linear_problem()
    loss.load_state_dict(stored := torch.load(FROZEN / "loss-state-2.pth"))
    assert error_in_slopes(loss, y) < 0.05
    with pytest.raises(ValueError, match="examples=64"):
        qn.QNormLoss(Q).load_state_dict(stored)
    loss.load_state_dict(torch.load(FROZEN / "run-1" / "checkpoint.pth")["objective"])
    assert list(loss.state_dict()) == ["_extra_state"]


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({}, {"index": None}, "each call needs index="),
        ({"examples": 10}, {}, "index holds 63, but examples=10"),
        ({"examples": 0}, {}, "examples must be"),
        ({}, {"source": torch.zeros(EXAMPLES, SIZE)}, "source must be whole numbers"),
        ({}, {"perturbation": qn.L2Ball(1.0)}, "the same shape and kind of noise"),
        ({"perturbation": qn.Spatial()}, {}, "leave it out for .* under Spatial"),
    ],
)
def test_misuse_is_named(options, call, message):
    def two_calls():
        loss, *problem = linear_problem(**options)
        loss(*problem, index=range(EXAMPLES))
        loss(*problem, **{"index": range(EXAMPLES)} | call)

    with pytest.raises(ValueError, match=message):
        two_calls()


def test_tilts_that_cannot_fit_are_refused(device):
    x, y = torch.zeros(2, 10_000, device=device), torch.zeros(2, dtype=torch.long, device=device)
    with pytest.raises(ValueError, match=r"take 18,626\.5 GiB.*leave out examples="):
        qn.QNormLoss(10, examples=10**9)(nn.Linear(10_000, 2).to(device), x, y, index=[0, 1])


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}, {"method": qn.MonteCarlo(3)}])
def test_the_last_inputs_and_logits_belong_together(options):
    model, x, y = small_problem()
    (loss := qn.QNormLoss(100, eps=0.1, **options))(model.eval(), x, y)
    assert 0.05 < (loss.last_inputs - x[:, None]).abs().max() <= 0.1 + 1e-6
    assert not loss.last_inputs.requires_grad
    assert not loss.last_logits.requires_grad
    torch.testing.assert_close(
        loss.last_logits.flatten(0, 1), model(loss.last_inputs.flatten(0, 1))
    )


@pytest.mark.filterwarnings("ignore:QNormLoss.*mere noise")
@pytest.mark.parametrize("examples", [None, 99])
@pytest.mark.parametrize("eps", [0.1, 1e-4], ids=["wide", "the divergence rounds below 0"])
def test_trades_has_the_gradient_of_its_two_sides(examples, eps):
    def divergence(logits, clean):
        return kl_div(logits.log_softmax(1), clean, reduction="none", log_target=True).sum(1)

    model, x, _ = small_problem()
    weights = list(model.eval().parameters())
    loss = qn.QNormLoss(math.inf, eps=eps, loss=divergence, examples=examples, seed=0)
    value = loss(model, x, model(x).log_softmax(1), index=range(len(x)))
    by_hand = divergence(model(loss.last_inputs[:, 0]), model(x).log_softmax(1)).relu().mean()
    assert value.item() == pytest.approx(by_hand.item(), abs=1e-7)
    found, expected = (torch.autograd.grad(each, weights) for each in (value, by_hand))
    torch.testing.assert_close(found, expected)
    assert loss.last_logits.shape[:2] == (len(x), 1)


def test_validation_fits_as_long_as_a_loss_that_keeps_nothing():
    model, x, y = small_problem()
    keeping, plain = (qn.QNormLoss(100, eps=0.1, examples=count, seed=0) for count in (9, None))
    assert keeping(model.eval(), x, y, advance=False) == plain(model, x, y)
