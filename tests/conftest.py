import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from conftest import DEVICES
from qnorm_cuda.ops import native

from .data import write_binary_batches, write_idx
from .emulator.build import emulated_kernels
from .pretend.gpu import PretendGpu

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

EMULATED = ["emulated-forward", "emulated-reverse"]


class Runner(NamedTuple):
    backend: str
    device: torch.device


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_runner(name, monkeypatch):
    if name in EMULATED:
        kernels = emulated_kernels()
        monkeypatch.setenv("QNORM_EMULATOR_ORDER", name.removeprefix("emulated-"))
        monkeypatch.setattr(
            native,
            "find_kernel",
            lambda op, device, dtype: kernels[f"cuda.{op}.{native.DTYPE_NAMES[dtype]}"],
        )
    device = torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")
    return Runner("torch" if name == "twin" else "native", device)


@pytest.fixture(params=DEVICES + EMULATED)
def kernels(request, monkeypatch):
    """Each set of native kernels."""
    return make_runner(request.param, monkeypatch)


@pytest.fixture(params=["twin", *DEVICES, "emulated-reverse"])
def runner(request, monkeypatch):
    """Each implementation, the twin included."""
    return make_runner(request.param, monkeypatch)


@pytest.fixture
def emulated(monkeypatch):
    return make_runner("emulated-forward", monkeypatch)


@pytest.fixture
def pretend():
    """The pretend GPU, which is "cuda" for the length of the test."""
    with PretendGpu() as pretend:
        yield pretend


@pytest.fixture(params=["pretend", *DEVICES[1:]])
def gpu(request):
    """The device of the pretend GPU, and of a real one where there is one."""
    if request.param == "pretend":
        request.getfixturevalue("pretend")
    return torch.device("cuda", 0)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder with 40 training and 10 test images of each data set."""
    return write_binary_batches(write_idx(tmp_path_factory.mktemp("data")))
