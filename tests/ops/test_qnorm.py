import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qnorm_cuda.ops.qnorm import LogQNorm, RunningQNorm

POWERS = [0.01, 1, 30, 1e6]


def by_logsumexp(log_loss, powers):
    count = math.log(log_loss.shape[1])
    return torch.stack([((q * log_loss.double()).logsumexp(1) - count) / q for q in powers], 1)


def log_qnorm(log_loss, powers):
    return torch.stack([LogQNorm.apply(log_loss, q) for q in powers], 1)


def running_norm(backend, log_loss, powers):
    running = RunningQNorm(backend, len(log_loss), powers, log_loss.device)
    running.add(log_loss.detach())
    return running.log_value(log_loss.shape[1]).to(log_loss)


def test_value_and_gradient(runner):
    log_loss = (5 * torch.randn(2, 1500, device=runner.device)).requires_grad_()
    upstream = torch.randn(2, len(POWERS), device=runner.device)
    found, expected = log_qnorm(log_loss, POWERS), by_logsumexp(log_loss, POWERS)
    torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(running_norm(runner.backend, log_loss, POWERS), found)
    gradients = [torch.autograd.grad((v * upstream).sum(), log_loss)[0] for v in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-7)


def test_infinite_and_nan_inputs(runner):
    inf, nan, half = math.inf, math.nan, math.log(0.5) / 2
    rows = [[-inf, -inf], [inf, 0], [inf, inf], [-inf, 3], [nan, 3], [nan, nan]]
    log_loss = torch.tensor(rows, device=runner.device, requires_grad=True)
    found = log_qnorm(log_loss, [2, inf])
    expected = [[-inf, -inf], [inf, inf], [inf, inf], [3 + half, 3], [3 + half, 3], [-inf, -inf]]
    torch.testing.assert_close(found.cpu(), torch.tensor(expected))
    torch.testing.assert_close(running_norm(runner.backend, log_loss, [2, inf]), found)
    found[:, 0].backward(torch.ones_like(found[:, 0]))
    assert log_loss.grad.tolist() == [[0, 0], [1, 0], [0.5, 0.5], [0, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize("backend", ["native", "torch"])
@given(st.lists(st.lists(st.floats(-200, 50), min_size=1, max_size=5), min_size=1, max_size=4))
def test_chunks_merge_to_the_whole_and_the_norm_rises_with_q(backend, chunks):
    chunks = [torch.tensor([chunk], dtype=torch.float64) for chunk in chunks]
    running = RunningQNorm(backend, 1, POWERS, torch.device("cpu"))
    for chunk in chunks:
        running.add(chunk)
    log_value = running.log_value(sum(chunk.shape[1] for chunk in chunks))
    torch.testing.assert_close(log_value, by_logsumexp(torch.cat(chunks, 1), POWERS))
    assert (log_value.diff() >= -1e-9).all()
