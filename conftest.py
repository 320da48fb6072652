"""The devices that the tests and the benchmarks run on."""

import pytest
import torch

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.empty(0, device=request.param).device


def pytest_addoption(parser):
    parser.addoption(
        "--only-device", choices=DEVICES, help="run only the tests that take this device"
    )


def pytest_collection_modifyitems(config, items):
    def takes(item, device):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        return device in (chosen.get(name) for name in ("device", "gpu", "kernels", "runner"))

    if device := config.getoption("--only-device"):
        items[:] = [item for item in items if takes(item, device)]
