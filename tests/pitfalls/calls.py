"""Every estimator and every kind of QNormLoss, behind one signature."""

import math
import warnings

import torch
from torch import nn

import qnorm_cuda as qn

from .. import models
from ..models import IN_A_BOX, quick

OTHER_NOISES = {
    "gaussian": quick(qn.ps_hmc, q=10, method=qn.Adaptive(20), perturbation=qn.Gaussian(0.05)),
    "l2": quick(qn.ps_hmc, q=10, method=qn.Adaptive(20), perturbation=qn.L2Ball(0.3)),
    "pgd-l2": quick(qn.pgd, steps=5, perturbation=qn.L2Ball(0.3)),
}
ESTIMATORS = models.ESTIMATORS | OTHER_NOISES
WITH_GRADIENT = [*models.WITH_GRADIENT, *OTHER_NOISES]
LOSSES = {
    "loss": {"q": 10},
    "loss-paper": {"q": 10, "method": qn.Paper(m=4, L=1)},
    "loss-worst": {"q": math.inf},
    "loss-mc": {"q": 2, "method": qn.MonteCarlo(4)},
    "loss-gaussian": {"q": 10, "perturbation": qn.Gaussian(0.05)},
    "loss-spatial": {"q": 10, "method": qn.Adaptive(6), "perturbation": qn.Spatial()},
}
EVERY = [*ESTIMATORS, *LOSSES]
BY_GRADIENT = [*WITH_GRADIENT, "loss", "loss-paper", "loss-worst", "loss-gaussian"]
IN_A_BALL = [*IN_A_BOX, *(name for name in LOSSES if "perturbation" not in LOSSES[name])]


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
