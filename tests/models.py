"""Small models, and quick calls of every estimator."""

import functools

import torch
from torch import nn

import qnorm_cuda as qn


def small_cnn(channels=3, classes=4):
    return nn.Sequential(
        nn.Conv2d(channels, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.Tanh(),
        nn.Dropout(0.3),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, classes),
    )


def small_problem(device="cpu", examples=4, classes=4):
    model = small_cnn(classes=classes).eval().to(device)
    x, y = torch.rand(examples, 3, 8, 8), torch.arange(examples) % max(classes, 2)
    return model, x.to(device), y.to(device)


class Wrapped(nn.Module):
    """A model with its forward replaced by `call(model, x)`."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


def quick(estimator, **defaults):
    return functools.partial(estimator, **{"seed": 0} | defaults)


ESTIMATORS = {
    "adaptive": quick(qn.ps_hmc, q=10, method=qn.Adaptive(40)),
    "annealed": quick(qn.ps_hmc, q=50, method=qn.Adaptive(170)),
    "paper": quick(qn.ps_hmc, q=10, method=qn.Paper(m=6, L=2)),
    "mc": quick(qn.mc, q=2, m=24),
    "pgd": quick(qn.pgd, steps=5),
    "mh": quick(qn.ps_mh, q=20, method=qn.Adaptive(60)),
    "mh-paper": quick(qn.ps_mh, q=10, method=qn.Paper(m=6, L=2)),
    "mc-spatial": quick(qn.mc, q=2, m=24, perturbation=qn.Spatial()),
}
WITH_GRADIENT = ["adaptive", "annealed", "paper", "pgd"]
WITH_Q = [name for name in ESTIMATORS if name != "pgd"]
IN_A_BOX = [*WITH_GRADIENT, "mc"]
