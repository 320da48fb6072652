"""Going below the floor: each shortcut against the same call without it."""

import contextlib
import copy
import functools

import pytest
import torch
from torch.nn.functional import cosine_similarity

import qnorm_cuda as qn
from qnorm_cuda.api.arguments import DEFAULTS
from qnorm_cuda.api.session import Session
from qnorm_cuda.model.shortcuts import has_native_bf16
from qnorm_cuda.model.state import Scratch
from qnorm_cuda.perturbations.linf import LinfBall

from .problems import untrained
from .timing import Contender

every_network = pytest.mark.parametrize("network", ["mnist", "resnet"])


def full_call(network, device):
    """As many examples as a model call holds on a CPU."""
    return untrained(network, device, 32 if (network, device.type) == ("resnet", "cpu") else 128)


@contextlib.contextmanager
def one_pass(case, **options):
    """A sampler's call of the model. Whole estimates are too long to time in close turns."""
    session = Session(*case.arguments, LinfBall(case.eps), (0, 1), DEFAULTS | options)
    with session.model.sampling():
        problem, scratch = session.open(slice(0, len(case.x)), uses_gradient=True), Scratch()
        with problem.searching():
            yield lambda: problem(problem.x[:, None], scratch, gradient=True)


def race_passes(race, device, label, problem, ours, least_cosine=0.999):
    with one_pass(problem._replace(model=copy.deepcopy(problem.model))) as plain, ours as faster:
        found, expected = faster(), plain()
        torch.testing.assert_close(found.log_loss, expected.log_loss, rtol=0, atol=0.02)
        assert cosine_similarity(found.gradient, expected.gradient, -1).mean() > least_cosine
        others = {"without": Contender(plain, device)}
        race(
            f"a pass with {label}, {problem.name}",
            Contender(faster, device),
            others,
            seconds=3,
            rounds=7,
        )


@every_network
def test_channels_last(race, device, network):
    problem = full_call(network, device)
    race_passes(race, device, "channels_last", problem, one_pass(problem.in_channels_last()))


@every_network
def test_compile(race, device, network):
    torch.compiler.reset()
    problem = full_call(network, device)
    race_passes(race, device, "compile=True", problem, one_pass(problem, compile=True))


@every_network
def test_bf16(race, device, network):
    if not has_native_bf16(device):
        pytest.skip("bfloat16 would be emulated")
    problem = full_call(network, device)
    rough = one_pass(problem, precision="bf16")
    race_passes(race, device, 'precision="bf16"', problem, rough, least_cosine=0.9)


@pytest.mark.parametrize("batch_size", [None, 256])
def test_stacking(race, device, batch_size):
    problem = untrained("mnist", device, examples=1)
    call = functools.partial(qn.mc, *problem.arguments, 1, eps=problem.eps, m=256, seed=0)
    stacked, singly = (functools.partial(call, batch_size=size) for size in (batch_size, 1))
    torch.testing.assert_close(stacked().value, singly().value)
    label = f"mc with {batch_size=}, {problem.name}"
    race(label, Contender(stacked, device), {"unstacked": Contender(singly, device)}, seconds=1)
