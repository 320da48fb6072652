"""channels_last: it keeps the result and the model, and gives way where it would not."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qnorm_cuda as qn
from bench.counting import PassCounter
from qnorm_cuda.target import layout

from ..models import ESTIMATORS, Wrapped, small_problem
from .checks import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree)")


class TwoConvolutions(nn.Module):
    def __init__(self, between=torch.tanh):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 5, 3)
        self.last, self.between, self.layouts = nn.Linear(80, 4), between, []

    def forward(self, x):
        features = self.first(x)
        self.layouts.append("own" if features.is_contiguous() else "channels_last")
        return self.last(self.second(self.between(features)).view(len(x), -1))


def in_own_layout(estimator, model, x, y):
    """A function hides the model's layers."""
    return estimator(lambda x: model(x), x, y)


def test_channels_last_keeps_the_result_and_the_model(estimator):
    model, (_, x, y) = TwoConvolutions(), small_problem()
    weights = [(p, p.data_ptr(), p.stride()) for p in model.parameters()]
    found = estimator(counted := PassCounter(model), x, y)
    assert model.layouts[0] == "own"
    assert set(model.layouts[1:]) == {"channels_last"}
    assert found.passes == counted.passes / len(x)
    assert weights == [(p, p.data_ptr(), p.stride()) for p in model.parameters()]
    assert_same(found, in_own_layout(estimator, model, x, y))


class ContiguousBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features):
        return 2 * features

    @staticmethod
    def backward(ctx, upstream):
        assert upstream.is_contiguous()
        return 2 * upstream


def refuses(features):
    if not features.is_contiguous():
        raise ValueError("no")
    return features


def reads_memory_in_order(features):
    return features.as_strided(features.shape, torch.empty(features.shape).stride()).tanh()


class RawBackward(ContiguousBackward):
    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream.as_strided(upstream.shape, torch.empty(upstream.shape).stride())


def clamps_through_a_view(features):
    features.view(len(features), -1).clamp_(-100, 100)  # to no effect at the clean input
    return features


@pytest.mark.parametrize(
    "between",
    [
        refuses,
        reads_memory_in_order,
        ContiguousBackward.apply,
        RawBackward.apply,
        clamps_through_a_view,
    ],
)
def test_a_model_that_needs_its_own_layout_gets_it(between):
    model, (_, x, y) = TwoConvolutions(between), small_problem()
    found = ESTIMATORS["pgd"](model, x, y)
    assert model.layouts.count("channels_last") <= 2
    assert_same(found, in_own_layout(ESTIMATORS["pgd"], model, x, y))

    model.layouts.clear()
    criterion = qn.QNormLoss(10, seed=0)
    for _ in range(3):
        criterion(model, x, y)
    assert model.layouts.count("channels_last") <= 2


def test_each_model_that_a_loss_meets_is_probed_and_the_loss_can_be_pickled():
    (_, x, y), criterion = small_problem(), qn.QNormLoss(10, seed=0)
    willing, refusing = TwoConvolutions(), TwoConvolutions(refuses)
    for model in (willing, refusing, willing, refusing):
        criterion(model, x, y)
    assert refusing.layouts.count("channels_last") == 1 < willing.layouts.count("channels_last")
    copies = criterion, pickle.loads(pickle.dumps(criterion)), copy.deepcopy(criterion)
    assert len({each(refusing, x, y).item() for each in copies}) == 1


def test_a_change_that_the_clean_loss_hides_is_noticed():
    model, (_, x, y) = TwoConvolutions(reads_memory_in_order), small_problem()
    qn.mc(model, x, y, 1, m=4, loss=lambda logits, y: (logits[:, 0] - 50).relu())
    assert model.layouts.count("channels_last") == 1


def rescales_its_weight(model, x):
    model.first.weight.data = model.first.weight / model.first.weight.norm() * (1 + x.mean())
    return model(x)


def looks_first(model, x):
    with torch.inference_mode():
        model(x)
    return model(x)


@pytest.mark.parametrize("forward", [rescales_its_weight, looks_first])
def test_the_copies_of_the_weights_stay_usable(forward):
    model, (_, x, y) = Wrapped(TwoConvolutions(), forward), small_problem()
    found, expected = ESTIMATORS["pgd"](model, x, y), in_own_layout(ESTIMATORS["pgd"], model, x, y)
    torch.testing.assert_close(found.value, expected.value)


class NormOfTokens(nn.BatchNorm2d):
    """As in convolutional transformers, which go from images to tokens and back."""

    def forward(self, features):
        tokens = super().forward(features).flatten(2).transpose(1, 2)
        tokens = nn.functional.layer_norm(tokens, tokens.shape[2:])
        return tokens.transpose(1, 2).unflatten(2, features.shape[2:]).contiguous()


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("norm", [nn.InstanceNorm2d, nn.BatchNorm2d, NormOfTokens])
def test_a_lone_example_gets_the_gradient_that_it_has_in_a_batch(norm, hidden):
    model, (_, x, y) = TwoConvolutions(nn.Sequential(norm(4), nn.Tanh())).eval(), small_problem()
    given = (lambda x: model(x)) if hidden else model
    alone, together = (qn.pgd(given, x[:n], y[:n], steps=5, seed=0).value[0] for n in (1, 2))
    torch.testing.assert_close(alone, together, rtol=1e-3, atol=0)


def test_a_batch_too_small_to_gain_keeps_the_layout_until_a_larger_one_comes(monkeypatch):
    monkeypatch.setattr(layout, "WEIGHTS_PER_ELEMENT", 1)
    model, (_, x, y) = TwoConvolutions(), small_problem()
    criterion, seen = qn.QNormLoss(10, seed=0), []
    for examples in (1, 4, 1, 4):
        model.layouts.clear()
        criterion(model, x[:examples], y[:examples])
        seen.append(("channels_last" in model.layouts, len(model.layouts)))
    # The second call probes the model again, in the layout that is new to it.
    assert seen == [(False, 12), (True, 12), (False, 10), (True, 10)]


def test_a_checkpointed_model_gives_the_same_result():
    inner, (_, x, y) = TwoConvolutions(), small_problem()
    model = Wrapped(inner, lambda m, x: checkpoint(m, x, use_reentrant=False))
    assert_same(ESTIMATORS["pgd"](model, x, y), in_own_layout(ESTIMATORS["pgd"], inner, x, y))


def test_an_error_that_is_not_about_the_layout_is_raised():
    def fails_once(features):
        if len(model.layouts) == 4:
            raise RuntimeError("a fault of its own")
        return features

    model, (_, x, y) = TwoConvolutions(fails_once), small_problem()
    with pytest.raises(RuntimeError, match="of its own"):
        ESTIMATORS["pgd"](model, x, y)


def test_training_samples_with_the_current_weights():
    start, (_, x, y) = TwoConvolutions(), small_problem()
    models = [copy.deepcopy(start) for _ in range(2)]
    for model, called in zip(models, (models[0], lambda x: models[1](x)), strict=True):
        criterion, optimiser = qn.QNormLoss(100, seed=0), torch.optim.SGD(model.parameters(), 1)
        for _ in range(3):
            optimiser.zero_grad()
            criterion(called, x, y).backward()
            optimiser.step()
    assert models[0].layouts[-2:] == ["channels_last", "own"]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-3, atol=1e-4)
