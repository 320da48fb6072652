import math

import mpmath
import pytest
import torch

from qnorm_cuda.ops.classes import log_ce


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-12)])
@pytest.mark.parametrize("margin", [-1000, -17, 0, 5, 17, 39, 41, 110, 1000])
def test_value_and_gradient_at_any_margin(runner, dtype, tolerance, margin):
    values = [0.5, float(margin), -1.25, 0.0]
    logits = torch.tensor([values], dtype=dtype, device=runner.device, requires_grad=True)
    log_loss = log_ce(runner.backend, logits, torch.tensor([1], device=runner.device))
    log_loss.backward()
    with mpmath.workdps(600):
        weights = [mpmath.exp(value) for value in values]
        loss = -mpmath.log(weights[1] / sum(weights))
        gradient = [float((w / sum(weights) - (i == 1)) / loss) for i, w in enumerate(weights)]
        assert log_loss.item() == pytest.approx(float(mpmath.log(loss)), rel=tolerance)
    assert logits.grad[0].tolist() == pytest.approx(gradient, rel=tolerance)


def test_masked_infinite_and_nan_logits(runner):
    inf, nan = math.inf, math.nan
    logits = [[0, 0, -inf], [0, -inf, -inf], [-inf, 0, 0], [0, inf, 0], [0, nan, 0], [0, 0, 0]]
    labels = torch.tensor([0, 0, 0, 0, 0, 3], device=runner.device)
    found = log_ce(runner.backend, torch.tensor(logits, device=runner.device), labels)
    expected = torch.tensor([math.log(math.log(2)), -inf, inf, inf, nan, nan])
    torch.testing.assert_close(found.cpu(), expected, equal_nan=True)
