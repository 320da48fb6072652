"""What users pass as x, y and settings, and what each estimator must do about it."""

import math

import pytest
import torch
from torch import nn

from ..models import small_cnn, small_problem
from .checks import assert_same


def test_normalised_input_is_refused_at_once(estimator):
    x = torch.linspace(-2.1, 2.6, 2 * 3 * 8 * 8).view(2, 3, 8, 8)
    with pytest.raises(ValueError, match=r"from -2\.1 to 2\.6.*inside the model.*per-channel"):
        estimator(lambda x: pytest.fail("the model ran"), x, torch.zeros(2))


def test_per_channel_bounds_and_eps(box_estimator, problem):
    model, x, y = problem
    mean, std = x.new_tensor([0.4, 0.5, 0.6]), x.new_tensor([0.2, 0.25, 0.3])
    normalised = (x - mean[:, None, None]) / std[:, None, None]
    eps, bounds = [0.5, 0, 0.1], (-mean / std, ((1 - mean) / std).tolist())
    worst = box_estimator(model, normalised, y, eps=eps, bounds=bounds).worst_input
    reach = (worst - normalised).abs().amax((0, 2, 3))
    torch.testing.assert_close(reach, x.new_tensor(eps), rtol=0.1, atol=0)
    pixels = worst * std[:, None, None] + mean[:, None, None]
    assert -1e-6 <= pixels.min() <= pixels.max() <= 1 + 1e-6


def test_eps_in_grey_levels_is_refused(box_estimator, problem):
    with pytest.raises(ValueError, match="8/255"):
        box_estimator(*problem, eps=8)


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: y.int(),
        lambda y: y.to(torch.uint8),
        lambda y: y.cpu(),
        lambda y: y.tolist(),
        lambda y: y[:, None],
        lambda y: nn.functional.one_hot(y, 4).float(),
    ],
)
def test_label_forms(estimator, problem, convert):
    model, x, y = problem
    assert_same(estimator(model, x, convert(y)), estimator(model, x, y))


def test_soft_labels(box_estimator, problem):
    model, x, _ = problem
    soft = torch.randn(4, 4, device=x.device).softmax(1)
    found = box_estimator(model, x, soft)
    expected = nn.functional.cross_entropy(model(x), soft, reduction="none")
    torch.testing.assert_close(found.clean_loss, expected)
    assert_same(
        found, box_estimator(model, x, soft, loss=nn.CrossEntropyLoss(reduction="none")), 0.01
    )


@pytest.mark.parametrize("label", [-100, 4, 1.5])
def test_a_bad_label_is_named_before_any_sampling(estimator, problem, label):
    model, x, _ = problem
    calls = []
    model.register_forward_hook(lambda *arguments: calls.append(None))
    with pytest.raises(ValueError, match=rf"y\[3\] is {label}"):
        estimator(model, x, torch.tensor([0, 1, 2, label]), batch_size=2)
    assert len(calls) == 1


def test_strided_input(estimator, problem):
    model, x, y = problem
    expected = estimator(model, x, y)
    assert_same(estimator(model, x.to(memory_format=torch.channels_last), y), expected)
    assert_same(estimator(model, x.repeat_interleave(2, dim=3)[..., ::2], y), expected)
    assert_same(
        estimator(model.to(memory_format=torch.channels_last), x.cpu().numpy(), y), expected
    )


@pytest.mark.parametrize("shape", [(2, 1, 128, 188), (1, 3, 8, 8), (0, 3, 8, 8)])
def test_image_shapes(estimator, device, shape):
    x, y = torch.rand(shape), torch.zeros(shape[0], dtype=torch.int64)
    found = estimator(small_cnn(channels=shape[1]).to(device), x, y)
    assert found.value.shape == found.flagged.shape == shape[:1]
    assert found.worst_input.shape == shape
    assert found.value.device == device
    assert (found.value > 0).all()
    assert f"{shape[0]} examples" in str(found)


def test_tables_without_bounds(box_estimator, device):
    x = 50 * torch.randn(5, 20, device=device)
    found = box_estimator(nn.Linear(20, 3).to(device), x, torch.zeros(5), eps=2, bounds=None)
    assert 1 < (found.worst_input - x).abs().max() <= 2.0001


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.tensor([[0.0], [math.nan]])}, r"x\[1\] contains NaN"),
        ({"x": torch.zeros(2, 1, dtype=torch.uint8)}, "x must be floating point, got torch.uint8"),
        ({"x": torch.zeros(2)}, r"x must be a batch.*\(2,\)"),
        ({"y": torch.zeros(3)}, r"x and y must have the same length.*\(2, 1\) and \(3,\)"),
        ({"y": torch.full((2, 3), 2.0)}, r"y\[0\] is not a soft label"),
        ({"bounds": (1, 0)}, r"bounds must.*\(1, 0\)"),
        ({"index": [0]}, "index must hold 2"),
        ({"index": [0, -1]}, r"index\[1\].*-1"),
        ({"batch_size": 0}, "batch_size must.*0"),
        ({"backend": "gpu"}, "backend must be one of.*'gpu'"),
        ({"seed": 1.5}, "seed must.*1.5"),
        ({"epsilon": 0.1}, "no argument 'epsilon'"),
        ({"loss": nn.CrossEntropyLoss()}, "reduction='none'"),
        ({"loss": lambda z, y: -z.exp().sum(1)}, "must be non-negative"),
    ],
)
def test_a_bad_argument_is_named_with_its_value(box_estimator, change, message):
    arguments = {"x": torch.zeros(2, 1), "y": torch.zeros(2, dtype=torch.int64)} | change
    with pytest.raises((TypeError, ValueError), match=message):
        box_estimator(nn.Linear(1, 3), **arguments)


@pytest.mark.parametrize("q", [0, -1, math.nan, [], [1, -2]])
def test_a_bad_q_is_named(q_estimator, q):
    with pytest.raises(ValueError, match="q must be a positive") as caught:
        q_estimator(*small_problem(), q=q)
    assert repr(q) in str(caught.value)


@pytest.mark.parametrize("eps", [-0.1, math.nan, math.inf, [0.1, 0.2]])
def test_a_bad_eps_is_named(box_estimator, eps):
    with pytest.raises(ValueError, match="eps must") as caught:
        box_estimator(*small_problem(), eps=eps)
    assert repr(eps) in str(caught.value)
