"""Faults inside a sampler's step that a CPU lets through, and the pretend GPU must not."""

import contextlib

import pytest
import torch

import qnorm_cuda as qn

from ..models import Wrapped, small_problem
from .calls import CALLS, FLAGS, assert_agree
from .internals import around_each_step

pytestmark = pytest.mark.filterwarnings(FLAGS)
some_samplers = pytest.mark.parametrize("name", ["hmc-paper", "mh-paper", "pgd"])


@contextlib.contextmanager
def faulty_problem(fault, device):
    """Its model passes its input through `fault`, but only while a step is running."""
    steps = []

    @contextlib.contextmanager
    def stepping():
        steps.append(None)
        yield
        steps.pop()

    torch.manual_seed(0)
    model, x, y = small_problem(device)
    with around_each_step(stepping):
        yield Wrapped(model, lambda model, x: model(fault(x) if steps else x)), x, y


def forget_the_device(x):
    return x + torch.zeros(x.shape)


def read_on_the_host(x):
    return x if x.isfinite().all() else x.nan_to_num()


@some_samplers
def test_a_mixed_device_is_caught(name, pretend):
    expected = CALLS[name](*small_problem())
    with faulty_problem(forget_the_device, "cpu") as problem:
        assert_agree(CALLS[name](*problem), expected)
    with (
        faulty_problem(forget_the_device, "cuda") as problem,
        pytest.raises(RuntimeError, match="found cuda:0 and cpu"),
    ):
        CALLS[name](*problem)


@some_samplers
def test_a_wait_is_caught(name, pretend):
    with faulty_problem(read_on_the_host, "cuda") as problem, pretend.counting_steps() as steps:
        CALLS[name](*problem)
    assert steps.waits.total() >= 5
    assert all(line.startswith("qnorm_cuda.") for line in steps.waits)


def test_a_wait_stops_a_capture(pretend):
    model, x, y = small_problem("cuda")
    waiting = Wrapped(model, lambda model, x: model(read_on_the_host(x)))
    with pytest.warns(qn.QNormWarning, match="cannot be captured"):
        CALLS["pgd"](waiting, x, y, graphs=True)
    assert pretend.recorder.replays == 0
