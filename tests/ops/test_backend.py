"""Choosing a backend. The emulated CUDA kernels stand in for the first use of a GPU."""

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.ops import backend, native

from ..models import small_problem


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    monkeypatch.setattr(backend, "needs_selfcheck", lambda device: True)
    backend.native_obstacle.cache_clear()
    yield
    backend.native_obstacle.cache_clear()


def cannot_launch(*arguments):
    raise RuntimeError("CUDA: no kernel image is available")


def not_built(*arguments):
    raise native.KernelsUnavailable("no kernels were built")


def test_kernels_that_pass_are_used_and_checked_once(emulated, monkeypatch):
    problem, state = small_problem(), torch.get_rng_state()
    assert qn.mc(*problem, 1, m=4, seed=0).backend == "native"
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr(backend, "check_kernels", cannot_launch)
    assert qn.mc(*problem, 1, m=4).backend == "native"


def test_the_check_is_blind_to_torchs_global_settings():
    with torch.device("meta"), torch.autocast("cpu", torch.bfloat16):
        assert backend.native_obstacle(torch.device("cpu")) is None


def test_a_device_without_float64_is_refused():
    with pytest.raises(ValueError, match="move the model to the CPU"):
        backend.choose_backend("auto", torch.device("mps"))


@pytest.mark.parametrize(
    ("find_kernel", "cause"),
    [
        (lambda *a: cannot_launch, "do not launch.*no kernel image"),
        (lambda *a: lambda *a: None, "and its twin differ in"),
        (not_built, "no kernels were built"),
    ],
)
def test_auto_warns_and_native_raises(monkeypatch, find_kernel, cause):
    monkeypatch.setattr(native, "find_kernel", find_kernel)
    problem = small_problem()
    with pytest.warns(qn.QNormWarning, match=cause):
        fallen_back = qn.mc(*problem, 1, m=4, seed=0)
    assert fallen_back.backend == "torch"
    assert torch.equal(fallen_back.value, qn.mc(*problem, 1, m=4, seed=0, backend="torch").value)
    with pytest.raises(RuntimeError, match=cause):
        qn.mc(*problem, 1, m=4, backend="native")
