"""Each fused kernel against the same work in idiomatic eager torch."""

import math

import pytest
import torch

from qnorm_cuda.ops import OPERATORS
from qnorm_cuda.ops.selfcheck import copy_to, example_arguments

SHAPES = [(128, 784), (128, 3072), (2, 150_528)]


def eager_leapfrog(position, momentum, gradient, lower, upper, step_size, temperature):
    lower, upper, step_size = lower[:, None], upper[:, None], step_size[..., None]
    momentum.addcmul_(gradient, step_size * temperature[..., None])
    width = upper - lower
    phase = (position.addcmul(momentum, step_size) - lower).remainder_(2 * width)
    mirrored = phase > width
    torch.add(lower, torch.where(mirrored, 2 * width - phase, phase), out=position)
    torch.where(mirrored, -momentum, momentum, out=momentum)


def eager_uniform(position, lower, upper, counter):
    torch.lerp(lower[:, None], upper[:, None], position.uniform_(), out=position)


def eager_pgd(position, gradient, lower, upper, stride):
    position.addcmul_(gradient.sign(), stride).clamp_(lower[:, None], upper[:, None])


def eager_qnorm(log_loss, q, sums, tile_sums):
    q = q.to(log_loss.dtype)
    return ((q[:, None] * log_loss[:, None]).logsumexp(-1) - math.log(log_loss.shape[1])) / q


EAGER = {
    "hmc_leapfrog": eager_leapfrog,
    "box_uniform": eager_uniform,
    "pgd_step": eager_pgd,
    "qnorm_accumulate": eager_qnorm,
}


@pytest.mark.parametrize("contender", ["fused", "eager"])
@pytest.mark.parametrize(("examples", "size"), SHAPES)
@pytest.mark.parametrize("name", EAGER)
@pytest.mark.benchmark(max_time=0.4)
def test_kernel(measure, device, name, examples, size, contender):
    operator = OPERATORS[name]
    arguments = copy_to(example_arguments(operator, torch.float32, B=examples, K=1, D=size), device)
    step = operator.native if contender == "fused" else EAGER[name]
    measure(f"{name} {examples}×{size}", contender, lambda: step(*arguments))


@pytest.mark.parametrize("name", ["hmc_leapfrog", "pgd_step"])
def test_the_eager_version_does_the_same_work(benchmark, device, name):
    arguments = example_arguments(OPERATORS[name], torch.float64)
    fused, eager = copy_to(arguments, device), copy_to(arguments, device)
    OPERATORS[name].native(*fused)
    benchmark.pedantic(EAGER[name], eager)  # so that --benchmark-only runs this check
    torch.testing.assert_close(fused, eager)
