"""Whole estimators on real digits, with the pretend GPU running the emulated .cu kernels."""

import pytest
import torch
from torch import nn

import qnorm_cuda as qn

from ..emulator.build import emulated_kernels
from .calls import FLAGS, assert_agree, moved
from .gpu import PretendGpu
from .internals import noting_kernels, packaged_digits

pytestmark = pytest.mark.filterwarnings(FLAGS)
EXAMPLES = 8


@pytest.fixture(scope="module")
def problem(digits_read_once):
    """With no convolution, so that TF32 cannot hide a difference between the kernels."""
    torch.manual_seed(0)
    images, labels = packaged_digits()
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 32), nn.Tanh(), nn.Linear(32, 10))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for x, y in zip(images[500:].split(100), labels[500:].split(100), strict=True):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    assert (model(images[:500]).argmax(1) == labels[:500]).float().mean() > 0.8
    return model, images[:EXAMPLES], labels[:EXAMPLES]


@pytest.mark.parametrize(
    ("estimator", "options", "chief_kernel"),
    [
        (qn.ps_hmc, {"eps": 0.1, "method": qn.Adaptive(170)}, "fit_step"),
        (qn.ps_hmc, {"eps": 0.1, "method": qn.Adaptive(400)}, "anneal_turn"),
        (qn.ps_mh, {"method": qn.Adaptive(60)}, "walk_step"),
    ],
    ids=["weighed", "annealed", "ps_mh"],
)
def test_the_cuda_kernels_agree_with_the_cpus(estimator, options, chief_kernel, problem, request):
    expected = estimator(*problem, 100, seed=0, **options)
    request.getfixturevalue("emulated")
    with PretendGpu() as pretend, pretend.counting_steps() as steps, noting_kernels() as launched:
        found = estimator(*moved(problem, "cuda"), 100, seed=0, **options)
        assert_agree(found, expected, 1e-4)
    assert set() < set(launched) <= set(emulated_kernels().values())
    assert any(chief_kernel in name for name in steps.launches)
