"""`min_distance` against linear models, whose distances are known exactly."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qnorm_cuda as qn
from bench.counting import PassCounter
from qnorm_cuda.model import graphs

from ..emulator.graphs import EmulatedRecorder
from ..models import Wrapped, small_problem
from .test_attack import BLIND, exact_margin, linear_problem, predicted

NORMS = pytest.mark.parametrize("norm", [2, math.inf])


def exact_distance(model, x, y, norm):
    """By bisection: in the ℓ∞ ball cut to [0, 1], or in the ℓ2 ball with no bounds."""
    low, high = torch.zeros(len(x), 1), torch.full((len(x), 1), 10.0)
    for _ in range(40):
        is_broken = exact_margin(model, x, y, middle := (low + high) / 2, norm)[:, None] > 0
        low, high = low.where(is_broken, middle), middle.where(is_broken, high)
    return high[:, 0].double()


def bounds_for(norm):
    return None if norm == 2 else (0, 1)


@NORMS
@pytest.mark.parametrize("outputs", [1, 10, 100])
def test_it_is_exact_on_linear_models(outputs, norm, device):
    model, x, y = linear_problem(outputs, examples=12)
    exact = exact_distance(model, x, y, norm)
    found = qn.min_distance(model.to(device), x, y, norm=norm, bounds=bounds_for(norm), seed=0)
    torch.testing.assert_close(found.value.cpu(), exact, rtol=0.01, atol=0)


@pytest.mark.parametrize("distance", [1e-4, 1e5])
def test_a_boundary_is_found_at_any_scale(distance):
    x, y = torch.zeros(2, 9), torch.zeros(2).long()
    found = qn.min_distance(lambda v: v[:, :1] - distance, x, y, bounds=None, budget=200)
    assert found.value.tolist() == pytest.approx([distance] * 2, rel=0.01)


@settings(max_examples=10)
@given(budget=st.integers(5, 200), classes=st.integers(1, 12), norm=st.sampled_from([2, math.inf]))
@pytest.mark.filterwarnings("ignore:.*not_found")
def test_the_worst_input_proves_the_distance(budget, classes, norm):
    torch.manual_seed(budget)
    model, x, y = linear_problem(classes, examples=4)
    y[0], counted = y[0] == 0, PassCounter(model)
    found = qn.min_distance(counted, x, y, norm=norm, budget=budget)
    is_found = ~found.flags["not_found"]
    distance = (found.worst_input - x).flatten(1).norm(norm, dim=1).where(is_found, math.inf)
    torch.testing.assert_close(found.value.float(), distance)
    assert found.value[0] == 0
    assert torch.equal(predicted(model, found.worst_input) != y, is_found)
    assert torch.equal(found.worst_input, found.worst_input.clamp(0, 1))
    assert found.diagnostics["passes"].max() <= budget
    assert found.passes == pytest.approx(counted.passes / len(x))


@NORMS
def test_a_class_that_the_bounds_keep_out_of_reach_is_not_found(norm):
    x, y = torch.rand(2, 5), torch.zeros(2).long()
    with pytest.warns(qn.QNormWarning, match="not_found"):
        found = qn.min_distance(lambda v: v[:, :1] - 2, x, y, norm=norm, budget=100)
    assert found.value.isinf().all()
    assert torch.equal(found.worst_input, x)


def test_a_target_is_reached_where_two_boundaries_meet():
    def model(v):
        return torch.cat([0 * v[:, :1], v[:, :1] - 0.1, v[:, 1:] - 0.4], dim=1)

    x, y = torch.tensor([[0.3, 0.0], [0.0, 0.1]]), torch.tensor([1, 0])
    found = qn.min_distance(model, x, y, target=2, budget=400, seed=0)
    assert found.value.tolist() == pytest.approx([math.hypot(0.2, 0.4), 0.3], rel=0.01)
    assert model(found.worst_input).argmax(1).tolist() == [2, 2]


def test_one_lucky_draw_brings_no_boundary_nearer():
    x, y = torch.zeros(16, 4), torch.zeros(16).long()

    def model(v):
        return v[:, :1] - 0.5 + 0.1 * torch.randn_like(v[:, :1])

    found = qn.min_distance(model, x, y, repeats=16, budget=100)
    assert 0.48 < found.value.median() < 0.6


@NORMS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_is_wrong_in_the_models_own_dtype(dtype, norm):
    model, x, _ = linear_problem(3, examples=8)
    model, x = model.to(dtype), x.to(dtype)
    found = qn.min_distance(model, x, y := predicted(model, x), norm=norm, budget=100, seed=0)
    assert torch.equal(found.worst_input.to(dtype).float(), found.worst_input)
    assert (predicted(model, found.worst_input.to(dtype)) != y).all()


@pytest.mark.parametrize("name", ["rounded", "detached"])
def test_with_no_gradient_it_goes_on_with_forwards_and_warns(name):
    model, x, y = linear_problem(2, examples=8)
    with pytest.warns(qn.QNormWarning, match="straight-through"):
        found = qn.min_distance(Wrapped(model, BLIND[name]), x, y, norm=math.inf, budget=300)
    assert found.flags["no_gradient"].all()
    assert (found.value < 1.2 * exact_distance(model, x, y, math.inf) + 1 / 255).all()


@NORMS
def test_batching_and_graphs_change_nothing(norm, monkeypatch):
    monkeypatch.setitem(graphs.RECORDERS, "cpu", lambda device: EmulatedRecorder())
    model, x, y = linear_problem(3, examples=4)
    model, x, options = model.double(), x.double(), {"norm": norm, "budget": 60, "seed": 0}
    whole = qn.min_distance(model, x, y, graphs=False, **options)
    part = qn.min_distance(model, x[2:], y[2:], index=[2, 3], graphs=True, **options)
    torch.testing.assert_close(part.worst_input, whole.worst_input[2:])
    assert part.settings["graphs"]


def test_a_result_with_a_target_is_saved_and_shown(tmp_path):
    model, x, y = linear_problem(3, examples=4)
    found = qn.min_distance(model, x, y, target=[0, 1, 2, 0], budget=50)
    found.save(tmp_path / "distance.npz")
    assert torch.equal(qn.load(tmp_path / "distance.npz").value, found.value)
    assert "median distance" in repr(found)
    assert qn.min_distance(model, x[:0], y[:0]).value.shape == (0,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": 1}, "2 or math.inf"),
        ({"eps": 0.1}, "no argument 'eps'"),
        ({"loss": torch.nn.functional.cross_entropy}, "leave loss= out"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qn.min_distance(*small_problem(), **options)
