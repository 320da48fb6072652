"""The pretend GPU itself. What takes `gpu` is checked against a real one, where there is one."""

import copy

import pytest
import torch
from torch import nn

MIXTURES = {
    "sum": lambda there, here: there + here,
    "cat": lambda there, here: torch.cat([there, here]),
    "indices": lambda there, here: here[there.long()],
    "written scalar": lambda there, here: here[0].add_(there[0]),
}
WAITS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: torch.ones(3).to(x),
    "from Python": lambda x: x.new_tensor([1, 2]),
    "mask": lambda x: x[x > 0],
    "host indices": lambda x: x[torch.arange(2)],
    "copy": lambda x: x.copy_(torch.ones(3)),
}


def test_results_stay_on_the_device_until_they_are_moved(gpu):
    x = torch.ones(3, device=gpu)
    made = [x[1:], x * torch.tensor(2.0), x.new_zeros(1), x.double(), copy.deepcopy(x)]
    assert {tensor.device for tensor in [*made, torch.ones(1).to(x)]} == {gpu}
    assert x.cpu().is_cpu
    assert torch.ones(1).is_cpu


def test_a_gradient_is_where_its_tensor_is(gpu):
    x, layer = torch.ones(3, requires_grad=True), nn.Linear(3, 1).to(gpu)
    layer(x.to(gpu)).sum().backward()
    assert (x.grad.device.type, layer.weight.grad.device) == ("cpu", gpu)


def test_the_default_device_applies_unless_another_is_named(default_gpu):
    assert torch.get_default_device() == torch.ones(1).device == default_gpu
    assert torch.as_tensor(torch.ones(1, device="cpu")).device == default_gpu
    with torch.device("cpu"):
        assert torch.ones(1).is_cpu
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randperm(3, generator=torch.Generator())


@pytest.mark.parametrize("mix", MIXTURES.values(), ids=MIXTURES)
def test_mixed_devices_are_refused(mix, gpu):
    with pytest.raises(RuntimeError, match="device"):
        mix(torch.ones(3, device=gpu), torch.ones(3))


def test_numpy_is_refused(gpu):
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        torch.ones(3, device=gpu).numpy()


def test_a_division_or_a_mean_multiplies_by_the_reciprocal(gpu):
    there, here = torch.ones(41, device=gpu), torch.ones(41)
    assert here.sum() / 41 == here.mean() == 1
    assert there.sum() / 41 < 1
    assert there.mean() < 1
    assert there.sum() / there.sum() == 1


def test_convolutions_round_to_tf32_unless_that_is_turned_off(pretend):
    x = torch.full((1, 1, 1, 1), 1 + 2**-12, device="cuda")
    assert torch.conv2d(x, torch.ones_like(x)).item() == 1
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert torch.conv2d(x, torch.ones_like(x)).item() == 1 + 2**-12


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_each_kind_of_wait_is_counted(wait, pretend):
    x = torch.ones(3, device="cuda")
    with pretend.counting() as counts:
        wait(x)
    assert counts.waits.total() == 1


def test_launches_leave_out_views_allocations_and_the_hosts_work(pretend):
    with pretend.counting() as counts:
        x = torch.ones(4, device="cuda")
        torch.empty_like(x).copy_((x + 1 + 1).view(2, 2).flatten())
        torch.ones(4).sum().item()
    assert counts.launches == {"aten::ones": 1, "aten::add": 2, "aten::copy_": 1}
    assert not counts.waits
