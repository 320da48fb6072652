"""The check tells random, stateful and row-mixing models apart, and spares ordinary ones."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import has_torch_function

import qnorm_cuda as qn

from ..models import ESTIMATORS, Wrapped
from ..pretend.arithmetic import to_tf32
from .calls import EVERY, examples, heard, log_values, perceptron

VERDICTS = {"random": "is random", "stateful": "keeps state", "mixing": "other rows"}


def verdicts(said):
    return [kind for kind, words in VERDICTS.items() if words in said]


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Leaky(nn.Module):
    """A spiking neuron's potential, which stays from call to call unless it `resets`."""

    def __init__(self, resets=False):
        super().__init__()
        self.potential, self.resets = 0.0, resets

    def forward(self, current):
        potential = current + (0 if self.resets else 0.9 * self.potential)
        self.potential = potential.detach()
        return potential


class Drifting(nn.Module):
    """Its state has one shape at any batch size."""

    offset = 0.0

    def forward(self, features):
        self.offset += 0.1
        return features + self.offset


FAULTS = {
    "dropout": ("random", lambda: Layer(nn.functional.dropout)),
    "numpy": ("random", lambda: Layer(lambda h: h + np.random.rand())),
    "python": ("random", lambda: Layer(lambda h: h + random.random())),
    "spiking": ("stateful", Leaky),
    "drifting": ("stateful", Drifting),
    "centring": ("mixing", lambda: Layer(lambda h: h - h.mean(0))),
    "attention": ("mixing", lambda: Layer(lambda h: h + (h @ h.T).softmax(1) @ h)),
    "norm": ("mixing", lambda: nn.BatchNorm1d(8, track_running_stats=False)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", EVERY)
def test_each_fault_gets_its_own_name(name, fault):
    kind, layer = FAULTS[fault]
    found, said = heard(log_values, name, perceptron(layer()), *examples())
    # Plain draws of a random model are fair, and MonteCarlo's training makes no call of its own.
    is_fair = name == "loss-mc" or (kind == "random" and name.startswith("mc"))
    is_fair &= fault != "spiking"  # it fails by itself on another number of rows
    assert verdicts(said) == [kind] * (not is_fair)
    assert (found is not None) == is_fair


def test_plain_draws_average_over_a_models_own_noise():
    x, y = torch.full((8, 1), 0.5), torch.zeros(8)
    found = qn.mc(lambda x: x + torch.randn_like(x), x, y, 1, loss=lambda z, y: z.square())
    assert float(found) == pytest.approx(1.25, rel=0.05)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "norm"])
def test_and_in_the_smallest_batches(fault, count):
    kind, layer = FAULTS[fault]
    _, said = heard(qn.pgd, perceptron(layer()), *examples(count), steps=1, eps=0.3)
    assert verdicts(said) == [kind]


def test_batch_statistics_are_named_where_one_row_cannot_run():
    _, said = heard(qn.pgd, perceptron(FAULTS["norm"][1]()), *examples(1))
    assert "running statistics" in said


def test_evaluate_tells_a_spiking_model_to_reset_too():
    options = {"budget": 5, "draws": 2, "steps": 1, "progress": False}
    _, said = heard(qn.evaluate, perceptron(Leaky()), examples(), **options)
    assert "reset" in said


@pytest.mark.parametrize("name", EVERY)
def test_a_spiking_model_is_told_to_reset_and_that_cures_it(name):
    _, said = heard(log_values, name, perceptron(Leaky()), *examples())
    assert "reset" in said or name == "loss-mc"
    found, said = heard(log_values, name, perceptron(Leaky(resets=True)), *examples())
    assert found.isfinite().all()
    assert not verdicts(said)


def ordinary(kind):
    if kind == "convolutional":
        first = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()
        layers = *first, nn.Conv2d(32, 12, 3, padding=1), nn.GroupNorm(2, 12)
    else:
        block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        layers = nn.Flatten(2), nn.Linear(16, 64), block
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(192, 3)).eval()
    model[-1].weight.data *= 30  # confident, so that rounding shows in the loss
    return model


def rounded_by_place(model, rounding):
    """As on a GPU, where the order of a sum depends on the batch's size and the row's tile."""

    def jitter(layer, inputs, outputs):
        places = torch.arange(outputs.numel()).view_as(outputs) + len(outputs)
        rounded = rounding(outputs.detach() * (1 + 1e-4 * places.sin()))
        return outputs + (rounded - outputs).detach()

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(jitter)
    return model


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x).float()


PRECISIONS = {
    "float16": lambda model: model.half(),
    "bfloat16": lambda model: model.bfloat16(),
    "autocast within": lambda model: Wrapped(model, under_autocast).eval(),
    "bfloat16 by place": lambda model: rounded_by_place(model, lambda t: t.bfloat16().float()),
    "TF32 by place": lambda model: rounded_by_place(model, to_tf32),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("kind", ["convolutional", "transformer"])
def test_rounding_raises_no_alarm(kind, precision):
    model = PRECISIONS[precision](ordinary(kind))
    for count, batch_size in [(1, None), (2, None), (7, None), (7, 3)]:
        for name in ("pgd", "mc", "loss"):
            options = {"eps": 0.1, "batch_size": batch_size}
            found, said = heard(log_values, name, model, *examples(count), **options)
            assert said == ""
            assert found.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fault", ["dropout", "spiking", "norm"])
def test_half_precision_hides_no_fault(fault, dtype):
    kind, layer = FAULTS[fault]
    _, said = heard(ESTIMATORS["pgd"], perceptron(layer()).to(dtype), *examples(), eps=0.1)
    assert verdicts(said) == [kind]


@pytest.mark.parametrize(("count", "rows"), [(1, [1, 2]), (2, [2, 2]), (9, [9, 9])])
def test_the_check_of_a_sound_model_is_two_forwards(count, rows):
    model, seen = perceptron(), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    found = qn.mc(model, *examples(count), 1, m=1)
    assert seen == [*rows, count]
    assert found.passes == sum(seen) / count / 2


def test_a_loss_checks_each_model_once_and_then_leaves_it_unwatched():
    criterion, seen = qn.QNormLoss(torch.inf, method=qn.Adaptive(3)), []
    for model in perceptron(), perceptron():
        model.register_forward_pre_hook(lambda _, x: seen.append(has_torch_function(x)))
        for expected in [True] + 4 * [False], 3 * [False]:
            seen.clear()
            criterion(model, *examples())
            assert seen == expected
