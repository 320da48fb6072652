"""Whatever a model does in eval mode, and whoever else has it, it comes back as it was."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, PerChannelMinMaxObserver

import qnorm_cuda as qn

from .calls import ESTIMATORS, EVERY, LOSSES, assert_close, examples, heard, log_values, perceptron

pytestmark = pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree)")


class Tally(nn.Module):
    """It replaces its buffer, where an observer writes into its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, features):
        self.rows = self.rows + len(features) * (not self.training)
        return features


class Cache(nn.Module):
    """As rotary embeddings keep theirs: a buffer, with its length beside it."""

    def __init__(self):
        super().__init__()
        self.length = 2
        self.register_buffer("table", torch.arange(2.0), persistent=False)

    def forward(self, features):
        if (length := features.shape[1]) > self.length:
            self.length, self.table = length, torch.arange(float(length))
        return features + self.table[:length].sin()


def assert_state(model, state):
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("layer", [FakeQuantize, lambda: PerChannelMinMaxObserver(1), Tally])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_buffers_that_change_in_eval_mode_are_put_back(name, layer):
    model = perceptron(layer())
    state = copy.deepcopy(model.state_dict())
    found, _ = heard(log_values, name, model, *examples())
    assert found.isfinite().all()
    assert_state(model, state)
    model(examples()[0])
    with pytest.raises(AssertionError):
        assert_state(model, state)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_leaves_only_what_its_training_forward_wrote(name):
    model = perceptron(Tally()).train()
    log_values(name, model, *examples())
    assert model[2].rows == 0


@pytest.mark.parametrize("name", EVERY)
def test_a_cache_still_matches_its_length_afterwards(name):
    model, (x, y) = perceptron(Cache()), examples()
    expected = copy.deepcopy(model)(x)
    log_values(name, model, x, y)
    assert torch.equal(model(x), expected)


def test_buffers_are_put_back_after_an_error():
    def stop(outputs, y):
        raise KeyError

    model = perceptron(Tally())
    with pytest.raises(KeyError):
        qn.pgd(model, *examples(), loss=stop)
    assert model[2].rows == 0


@pytest.fixture(scope="module")
def exported():
    """A trunk with a dynamic batch, and the same with a fixed batch of four."""
    trunk, (x, _) = perceptron(), examples()
    shapes = [({0: torch.export.Dim("batch")},), None]
    return [torch.export.export(trunk, (x,), dynamic_shapes=each).module() for each in shapes]


@pytest.mark.parametrize("name", ESTIMATORS)
def test_layers_around_an_exported_module_are_in_eval_mode(name, exported):
    (x, y), trunk = examples(), exported[0]
    model = nn.Sequential(nn.Dropout(), nn.Sequential(trunk, nn.Dropout()), nn.Dropout())
    modes = [part.training for part in model.modules()]
    assert_close(log_values(name, model, x, y), log_values(name, trunk, x, y))
    assert [part.training for part in model.modules()] == modes


@pytest.mark.parametrize("name", EVERY)
def test_a_fixed_batch_is_right_or_is_told_to_be_dynamic(name, exported):
    dynamic, fixed = exported
    x, y = examples()
    found, said = heard(log_values, name, fixed, x, y)
    if found is None:
        assert "dynamic batch" in said
    else:
        assert_close(found, log_values(name, dynamic, x, y))


@pytest.mark.parametrize("count", [1, 3])
def test_so_is_a_fixed_batch_of_another_size_than_x(count, exported):
    _, said = heard(qn.pgd, exported[1], *examples(count))
    assert "dynamic batch" in said


@pytest.mark.parametrize("shared", ["all", "a trunk"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_thread_that_leaves_first_does_not_end_anothers_eval_mode(name, shared):
    trunk, (x, y) = perceptron(nn.BatchNorm1d(8), nn.Dropout()), examples()
    first = nn.Sequential(trunk)
    second = first if shared == "all" else nn.Sequential(trunk)
    expected, state = log_values(name, trunk, x, y), copy.deepcopy(trunk.state_dict())
    first_is_in, second_is_in = threading.Event(), threading.Event()

    def overlap(*_):
        if threading.current_thread() is threading.main_thread():
            second_is_in.set()
            early.result(30)
        else:
            first_is_in.set()
            assert second_is_in.wait(30)

    first.train(), second.train()
    trunk.register_forward_pre_hook(overlap)
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(log_values, name, first, x, y)
        assert first_is_in.wait(30)
        assert_close(log_values(name, second, x, y), expected)
    assert_close(early.result(), expected)
    assert all(part.training for part in [*first.modules(), *second.modules()])
    assert_state(trunk, state)
