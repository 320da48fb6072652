"""Going below the floor: each shortcut against the same call without it."""

import functools

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.target.caller import has_native_bf16

from .problems import untrained
from .timing import Contender

pytestmark = pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree|stuck)")


def race_pair(race, device, case, with_it, without):
    torch.testing.assert_close(with_it().log_value, without().log_value, rtol=0, atol=0.02)
    race(case, Contender(with_it, device), {"without": Contender(without, device)}, seconds=4)


def short_chain(problem, **options):
    model, x, y = problem.arguments
    settings = {"eps": problem.eps, "method": qn.Paper(2, 10), "seed": 0}
    return functools.partial(
        qn.ps_hmc, options.pop("model", model), x, y, 100, **settings | options
    )


@pytest.mark.parametrize("network", ["mnist", "resnet"])
def test_channels_last(race, device, network):
    """On a GPU the estimators leave the layout alone, so this shows what converting would gain."""
    problem = untrained(network, device)
    ours = short_chain(problem if device.type == "cpu" else problem.in_channels_last())
    hidden = problem.model.forward  # a function has no layers to find
    without = short_chain(problem, model=lambda x: hidden(x))
    race_pair(race, device, f"channels_last, {problem.name}", ours, without)


@pytest.mark.parametrize("network", ["mnist", "resnet"])
def test_compile(race, device, network):
    torch.compiler.reset()
    problem = untrained(network, device)
    pair = (short_chain(problem, compile=on) for on in (True, False))
    race_pair(race, device, f"compile=True, {problem.name}", *pair)


@pytest.mark.parametrize("network", ["mnist", "resnet"])
def test_bf16(race, device, network):
    if not has_native_bf16(device):
        pytest.skip("bfloat16 would be emulated")
    problem = untrained(network, device)
    call = functools.partial(
        qn.ps_hmc, *problem.arguments, 100, eps=problem.eps, method=qn.Adaptive(30), seed=0
    )
    rough = functools.partial(call, precision="bf16")
    race_pair(race, device, f'precision="bf16", {problem.name}', rough, call)


@pytest.mark.parametrize("batch_size", [None, 256])
def test_stacking(race, device, batch_size):
    problem = untrained("mnist", device, examples=1)
    call = functools.partial(qn.mc, *problem.arguments, 1, eps=problem.eps, m=256, seed=0)
    pair = (functools.partial(call, batch_size=size) for size in (batch_size, 1))
    race_pair(race, device, f"stacked draws, {batch_size=}, {problem.name}", *pair)
