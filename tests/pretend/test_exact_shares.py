"""CUDA divides by n as a * (1 / n), and 41 * (1 / 41) is under 1 in float32; 49's in float64."""

import pytest
import torch

import qnorm_cuda as qn

from ..evaluation.helpers import Colours, quick, tinted

pytestmark = pytest.mark.parametrize("count", [41, 49])


def robust_problem(examples, device):
    return Colours().to(device), *(tensor.to(device) for tensor in tinted(examples))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_right_on_every_draw_is_an_accuracy_of_one(count, dtype, gpu):
    model, x, y = robust_problem(3, gpu)
    found = qn.mc(model.to(dtype), x.to(dtype), y, 1, m=count)
    assert found.diagnostics["accuracy"].tolist() == [1, 1, 1]


def test_robust_on_every_example_is_an_accuracy_of_one(count, gpu):
    assert qn.pgd(*robust_problem(count, gpu), steps=2).robust_accuracy == 1


def test_evaluate_finds_a_robust_model_robust(count, gpu):
    model, *data = robust_problem(count, gpu)
    found = quick(model, tuple(data), q=1, draws=count)
    shares = found.clean_accuracy, found.random_accuracy, found.robust_accuracy
    assert [share.value for share in shares] == [1, 1, 1]
