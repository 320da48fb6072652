"""Every estimator and every kind of QNormLoss, behind one signature."""

import math
import warnings

import torch
from torch import nn

import qnorm_cuda as qn

from ..models import ESTIMATORS, IN_A_BOX, WITH_GRADIENT

LOSSES = {
    "loss": {"q": 10},
    "loss-paper": {"q": 10, "method": qn.Paper(m=4, L=1)},
    "loss-worst": {"q": math.inf},
    "loss-mc": {"q": 2, "method": qn.MonteCarlo(4)},
    "loss-spatial": {"q": 10, "method": qn.Adaptive(6), "perturbation": qn.Spatial()},
}
EVERY = [*ESTIMATORS, *LOSSES]
BY_GRADIENT = [*WITH_GRADIENT, "loss", "loss-paper", "loss-worst"]
IN_A_BALL = [*IN_A_BOX, *(name for name in LOSSES if name != "loss-spatial")]


def log_values(name, model, x, y, extra=None, **options):
    if name in ESTIMATORS:
        return ESTIMATORS[name](model, x, y, extra=extra, **options).log_value
    index = options.pop("index", None)
    loss = qn.QNormLoss(**LOSSES[name] | options, reduction="none", seed=0)
    return loss(model, x, y, extra=extra, index=index).detach().log()


def heard(call, *arguments, **options):
    """The result, or None if the call raised; and the text of its warnings and its error."""
    result, said = None, []
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = call(*arguments, **options)
        except (RuntimeError, ValueError, AssertionError) as error:
            said = [str(error), *getattr(error, "__notes__", [])]
    said += [str(each.message) for each in caught if each.category is qn.QNormWarning]
    return result, " ".join(said)


def assert_close(found, expected, tolerance=1e-3):
    assert found.isfinite().all()
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def perceptron(*middle):
    """For `examples`, with these layers between its two linear ones."""
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 8), *middle, nn.Tanh(), nn.Linear(8, 3)).eval()


def examples(count=4):
    return torch.rand(count, 3, 4, 4), torch.arange(count) % 3
