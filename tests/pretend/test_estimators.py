"""Every estimator on the pretend GPU, against the CPU."""

import pytest
import torch

import qnorm_cuda as qn

from ..models import small_problem
from .calls import CALLS, FLAGS, LOSSES, assert_agree, moved, tensors_of
from .gpu import plain_cpu
from .tags import CUDA

pytestmark = pytest.mark.filterwarnings(FLAGS)
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@every_call
def test_it_agrees_with_the_cpu_and_no_step_waits(call, pretend):
    """Any other warning is an error too, such as a false one that TF32 makes the model random."""
    with plain_cpu():
        expected = call(*(problem := small_problem()))
    with pretend.counting_steps() as steps:
        found = call(*moved(problem, CUDA))
    assert_agree(found, expected)
    assert {tensor.device for tensor in tensors_of(found)} == {CUDA}
    assert found.backend == "native"
    assert any(name.startswith("qnorm_cuda::") for name in steps.launches)
    assert not steps.waits


@every_call
def test_graphs_and_the_default_device_change_nothing(call, default_gpu, request):
    with plain_cpu():
        expected = call(*(problem := small_problem()))
    found = call(*moved(problem, default_gpu), graphs=True)
    assert_agree(found, expected)
    assert {tensor.device for tensor in tensors_of(found)} == {default_gpu}
    if request.node.callspec.params["gpu"] == "pretend":
        assert request.getfixturevalue("pretend").recorder.replays > 0


@pytest.mark.parametrize("name", ["hmc", "mh-paper", "pgd"])
def test_the_twins_agree_with_the_cpu(name, pretend):
    with plain_cpu():
        expected = CALLS[name](*(problem := small_problem()))
    found = CALLS[name](*moved(problem, CUDA), backend="torch")
    assert_agree(found, expected)
    assert found.backend == "torch"


def test_data_on_the_host_goes_to_the_model(gpu):
    model, x, y = small_problem()
    expected = CALLS["pgd"](model, x, y)
    assert_agree(CALLS["pgd"](model.to(gpu), x, y), expected)


def test_a_search_in_bfloat16_agrees_with_a_full_one(pretend):
    problem = small_problem(CUDA)
    found, expected = (CALLS["pgd"](*problem, precision=each) for each in ("bf16", "full"))
    assert (found.log_value - expected.log_value).abs().max() < 0.01


def test_an_estimate_prints_and_bounds(gpu):
    found = qn.mc(*small_problem(gpu), 2, m=16)
    assert f"{float(found):.4g}" in repr(found)
    assert (found.lower_bound() < found.value).all()


@pytest.mark.parametrize("options", LOSSES.values(), ids=LOSSES)
def test_the_loss_and_its_gradient_agree_with_the_cpu(options, gpu, either_default):
    def loss_and_gradient(model, x, y):
        loss = qn.QNormLoss(**options, seed=0)(model, x, y)
        loss.backward()
        return loss.detach(), torch.cat([weight.grad.flatten() for weight in model.parameters()])

    with plain_cpu():
        problem = small_problem()
        expected = loss_and_gradient(*moved(problem, "cpu"))
    found = loss_and_gradient(*moved(problem, gpu))
    assert {tensor.device for tensor in found} == {gpu}
    torch.testing.assert_close([t.cpu() for t in found], list(expected), rtol=0.01, atol=0.005)


@pytest.mark.parametrize("name", ["adaptive", "worst", "paper", "paper-spatial"])
def test_no_step_of_the_loss_waits(name, pretend):
    with pretend.counting_steps() as steps:
        qn.QNormLoss(**LOSSES[name])(*small_problem(CUDA))
    assert steps.launches
    assert not steps.waits


def test_affine_warp_agrees_with_the_cpu(gpu, either_default):
    with plain_cpu():
        images, theta = torch.rand(2, 3, 8, 8), torch.randn(2, 2, 3)
        expected = qn.affine_warp(images, theta, (5, 7))
    found = qn.affine_warp(images.to(gpu), theta, (5, 7))
    assert found.device == gpu
    torch.testing.assert_close(found.cpu(), expected)
