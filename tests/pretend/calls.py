"""A short call of each estimator by each of its methods, and how two results are compared."""

import copy
import math

import torch

import qnorm_cuda as qn

from ..models import quick

BRIGHTNESS = qn.Transform(lambda images, u: images * u.view(-1, 1, 1, 1), dimensions=1)
# Each is long enough for a graph to be replayed.
CALLS = {
    "hmc": quick(qn.ps_hmc, q=[1, 20], method=qn.Adaptive(60)),
    "hmc-annealed": quick(qn.ps_hmc, q=50, method=qn.Adaptive(170)),
    "hmc-worst": quick(qn.ps_hmc, q=math.inf, method=qn.Adaptive(50)),
    "hmc-paper": quick(qn.ps_hmc, q=[1, 100], method=qn.Paper(m=7, L=2)),
    "mh": quick(qn.ps_mh, q=[2, 20, math.inf], method=qn.Adaptive(60)),
    "mh-transform": quick(qn.ps_mh, q=20, method=qn.Adaptive(60), perturbation=BRIGHTNESS),
    "mh-paper": quick(qn.ps_mh, q=[1, 100], method=qn.Paper(m=7, L=2)),
    "mh-paper-transform": quick(qn.ps_mh, q=9, method=qn.Paper(m=7, L=2), perturbation=BRIGHTNESS),
    "mc": quick(qn.mc, q=[1, 5], m=24, batch_size=16),
    "mc-spatial": quick(qn.mc, q=2, m=24, batch_size=16, perturbation=qn.Spatial()),
    "pgd": quick(qn.pgd, steps=6, restarts=2),
    "pgd-released": quick(qn.pgd, steps=6, variant="released"),
}
LOSSES = {
    "adaptive": {"q": 50, "method": qn.Adaptive(6)},
    "worst": {"q": math.inf, "method": qn.Adaptive(4)},
    "paper": {"q": 10, "method": qn.Paper(m=4, L=1)},
    "mc": {"q": 2, "method": qn.MonteCarlo(4)},
    "mc-in-chunks": {"q": 2, "method": qn.MonteCarlo(4), "batch_size": 8},
    "mc-spatial": {"q": 2, "method": qn.MonteCarlo(4), "perturbation": qn.Spatial()},
    "adaptive-spatial": {"q": 20, "method": qn.Adaptive(10), "perturbation": qn.Spatial()},
    "paper-spatial": {"q": 10, "method": qn.Paper(m=4, L=1), "perturbation": qn.Spatial()},
}
FLAGS = "ignore:ps_.*(rising|disagree)"  # such small budgets earn them
TOLERANCE = 5e-3  # of a log-loss, which TF32 moves by up to 1e-3


def moved(problem, device):
    model, x, y = problem
    return copy.deepcopy(model).to(device), x.to(device), y.to(device)


def tensors_of(estimate):
    fields = vars(estimate).values()
    values = [v for f in fields for v in (f.values() if isinstance(f, dict) else [f])]
    return [value for value in values if isinstance(value, torch.Tensor)]


def assert_agree(found, expected, tolerance=TOLERANCE):
    assert found.log_value.isfinite().all()
    assert found.passes == expected.passes
    pair = (estimate.log_value.cpu() for estimate in (found, expected))
    torch.testing.assert_close(*pair, rtol=0, atol=tolerance)
