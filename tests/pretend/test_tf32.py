"""Convolutions round to TF32 by default, which must not look like a random model."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import qnorm_cuda as qn


def sensitive_problem(device):
    """Wide enough for tensor cores, with logits so large that TF32 shows in the loss."""
    layers = nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(512, 4)
    model, x = nn.Sequential(*layers), torch.rand(8, 8, 8, 8)
    nn.init.normal_(model[-1].weight, std=5)
    return model.to(device), x.to(device), (torch.arange(8) % 4).to(device)


def test_tf32_moves_this_loss_by_more_than_a_random_model_may(pretend):
    problem = sensitive_problem("cuda")
    rounded = qn.mc(*problem, 1, m=1).clean_loss.log()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        full = qn.mc(*problem, 1, m=1).clean_loss.log()
    assert not torch.allclose(rounded, full, 1e-4, 1e-4)


@pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree)")
@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (qn.ps_hmc, {"q": 10, "method": qn.Adaptive(5)}),
        (qn.ps_mh, {"q": 10, "method": qn.Adaptive(5)}),
        (qn.mc, {"q": 1, "m": 2}),
        (qn.pgd, {"steps": 1}),
    ],
    ids=["ps_hmc", "ps_mh", "mc", "pgd"],
)
def test_only_a_random_model_is_called_random(estimator, options, batch_size, gpu):
    assert torch.backends.cudnn.allow_tf32
    model, x, y = sensitive_problem(gpu)
    call = functools.partial(estimator, x=x, y=y, batch_size=batch_size, **options)
    assert call(model).value.isfinite().all()
    is_fair = estimator is qn.mc
    with contextlib.nullcontext() if is_fair else pytest.raises(ValueError, match="is random"):
        call(lambda x: model(x + 0.01 * torch.randn_like(x)))
