"""`attack` against linear models, whose robustness is known exactly."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qnorm_cuda as qn
from bench.counting import PassCounter
from qnorm_cuda.methods.rules import pursuit
from qnorm_cuda.model import graphs

from ..emulator.graphs import EmulatedRecorder
from ..models import Wrapped, small_problem
from ..pretend.gpu import plain_cpu
from ..pretend.tags import CUDA

EPS = 0.03


def linear_problem(outputs, examples=48, shape=(1, 6, 6)):
    layer = nn.Linear(torch.Size(shape).numel(), outputs)
    layer.bias.data = -layer.weight.data.sum(1) / 2
    model, x = nn.Sequential(nn.Flatten(), layer), torch.rand(examples, *shape)
    return model, x, predicted(model, x)


def two_sided(scores):
    return torch.cat([0 * scores, scores], 1) if scores.shape[1] == 1 else scores


@torch.no_grad()
def predicted(model, x):
    return two_sided(model(x)).argmax(1)


@torch.no_grad()
def exact_margin(model, x, y, eps, norm=torch.inf):
    """In the ℓ∞ ball cut to [0, 1], or in the ℓ2 ball with no bounds."""
    weight, logits, x = two_sided(model[1].weight.T).T, two_sided(model(x)), x.flatten(1)
    slope = weight - weight[y, None]
    if norm == 2:
        gain = eps * slope.norm(dim=2)
    else:
        down, up = (((x + side).clamp(0, 1) - x)[:, None] for side in (-eps, eps))
        gain = (slope * up.where(slope > 0, down)).sum(2)
    margins = logits - logits.gather(1, y[:, None]) + gain
    return margins.scatter(1, y[:, None], -torch.inf).amax(1)


def assert_exact(found, margin):
    robust = found.diagnostics["robust"].cpu()
    assert 0 < robust.sum() < len(robust)
    assert torch.equal(robust, margin <= 0)
    torch.testing.assert_close(
        found.diagnostics["margin"].cpu()[robust], margin[robust], atol=5e-4, rtol=0
    )


@pytest.mark.parametrize("outputs", [1, 2, 3, 1000])
def test_it_breaks_exactly_the_examples_that_can_be_broken(outputs, device):
    model, x, y = linear_problem(outputs)
    margin = exact_margin(model, x, y, EPS)
    assert_exact(qn.attack(model.to(device), x, y, eps=EPS, seed=0), margin)


def test_the_l2_ball_is_exact_too(runner):
    model, x, y = linear_problem(4, examples=8)
    margin = exact_margin(model, x, y, 0.15, norm=2)
    options = {"perturbation": qn.L2Ball(0.15), "bounds": None, "backend": runner.backend}
    assert_exact(qn.attack(model.to(runner.device), x, y, budget=100, seed=0, **options), margin)


def hidden_rival():
    """Class 1 is nearest at x and cannot win. Class 2 is far, and can."""
    layer = nn.Linear(8, 3)
    layer.weight.data = torch.tensor([[0.0] * 8, [0.1] * 8, [10.0, -10.0] * 4])
    layer.bias.data = torch.tensor([0, -0.6, -7.0])
    return layer, torch.full((2, 8), 0.5), torch.zeros(2, dtype=torch.int64)


def test_it_races_the_rivals_and_a_variant_that_does_not_fails(monkeypatch):
    assert qn.attack(*hidden_rival(), eps=0.1).robust_accuracy == 0
    ranked = pursuit.rank_rivals
    monkeypatch.setattr(pursuit, "rank_rivals", lambda *given: [t[:, :1] for t in ranked(*given)])
    assert qn.attack(*hidden_rival(), eps=0.1).robust_accuracy == 1


def test_a_steep_class_is_found_among_a_hundred_nearer_ones():
    layer = nn.Linear(60, 100)
    layer.weight.data *= 0.1
    layer.weight.data[-1] = torch.randn(60).sign()
    layer.bias.data = -torch.linspace(1, 5, 100)
    layer.bias.data[0] = 0
    found = qn.attack(layer, torch.zeros(4, 60), torch.zeros(4).long(), eps=0.1, bounds=None)
    assert found.diagnostics["predicted"].tolist() == [99] * 4


def test_wide_noise_crosses_thresholds_that_no_gradient_in_the_l2_ball_shows():
    x, y = torch.zeros(8, 200), torch.zeros(8).long()

    def model(x):
        """The first coordinate has no effect below 0.5, and breaks it at 0.75."""
        return (x[:, :1] - 0.5).relu() - 0.25 + 1e-3 * x[:, 1:].mean(1, keepdim=True)

    assert qn.pgd(model, x, y, perturbation=qn.L2Ball(1.0)).robust_accuracy == 1
    assert qn.attack(model, x, y, perturbation=qn.L2Ball(1.0), seed=0).robust_accuracy == 0


def test_fine_ripples_do_not_pass_for_robustness():
    model, x, y = linear_problem(3, examples=16, shape=(100,))
    rippled = Wrapped(model, lambda model, x: model(x + 1e-4 * (1e5 * x).sin()))
    with pytest.warns(qn.QNormWarning, match="ripples"):
        found = qn.attack(rippled, x, y, eps=0.02, budget=200, seed=0)
    robust = found.diagnostics["robust"]
    assert robust.any()
    assert found.flags["no_gradient"][robust].all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("ball", [qn.LinfBall(0.07), qn.L2Ball(0.3)], ids=["linf", "l2"])
def test_the_worst_input_is_allowed_in_the_models_own_dtype(ball, dtype):
    model, x, _ = linear_problem(3, examples=16)
    model, x = model.to(dtype), x.clamp(0.11, 0.89).to(dtype)
    y, norm = predicted(model, x), 2 if isinstance(ball, qn.L2Ball) else torch.inf
    found = qn.attack(model, x, y, perturbation=ball, bounds=(0.1, 0.9), budget=40, seed=0)
    seen = found.worst_input.to(dtype)
    assert torch.equal(seen.float(), found.worst_input)
    assert ((seen.float() - x).flatten(1).norm(norm, dim=1) <= ball.eps).all()
    assert ((seen.float() >= 0.1) & (seen.float() <= 0.9)).all()
    assert torch.equal(predicted(model, seen) == y, found.diagnostics["robust"])


def test_a_target_must_beat_every_class_and_not_only_the_true_one(device):
    """Class 2 wins where x0 > 0.6 and x0 > x1 + 0.1, and class 1 where x1 is large."""
    layer = nn.Linear(2, 3)
    layer.weight.data = torch.tensor([[0.0, 0], [0, 1], [1, 0]])
    layer.bias.data = torch.tensor([0, -0.5, -0.6])
    x = torch.tensor([[0.55, 0.1], [0.45, 0.45], [0.55, 0.62], [0.55, 0.7], [0.8, 0.1]])
    y, target = torch.zeros(5).long(), torch.full((5,), 2)
    found = qn.attack(layer.to(device), x, y, eps=0.1, target=target, budget=100, batch_size=2)
    assert found.diagnostics["robust"].tolist() == [False, True, False, True, False]
    assert torch.equal(found.diagnostics["predicted"] != 2, found.diagnostics["robust"])
    assert found.diagnostics["margin"][[1, 3]].tolist() == pytest.approx([-0.05] * 2, abs=1e-3)


def test_a_random_model_is_attacked_on_average_and_judged_by_fresh_calls():
    model, x, y = linear_problem(2, examples=96)
    noisy = PassCounter(Wrapped(model, lambda model, x: model(x + 0.1 * torch.randn_like(x))))
    with pytest.raises(ValueError, match="repeats="):
        qn.attack(noisy, x, y, eps=EPS)
    noisy.passes = 0
    found = qn.attack(noisy, x, y, eps=EPS, repeats=16, budget=30)
    assert found.passes == pytest.approx(noisy.passes / len(x))
    assert found.diagnostics["passes"].max() <= 16 * 30

    def accuracy(margin):
        spread = 0.1 * model[1].weight.diff(dim=0).norm().item()
        return torch.special.ndtr(-margin / spread).mean().item()

    reached = accuracy(exact_margin(model, found.worst_input, y, 0))
    assert reached == pytest.approx(accuracy(exact_margin(model, x, y, EPS)), abs=0.015)
    assert found.robust_accuracy == pytest.approx(reached, abs=0.035)  # 3 standard errors


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_the_scale_of_the_logits_changes_no_bit(scale):
    model, x, _ = small_problem()
    scaled = Wrapped(model, lambda model, x: scale * model(x))
    found, expected = (
        qn.attack(each, x, predicted(model, x), eps=0.2, budget=300, seed=0)
        for each in (scaled, model)
    )
    assert torch.equal(found.worst_input, expected.worst_input)


@settings(max_examples=12)
@given(
    budget=st.integers(5, 400),
    classes=st.integers(1, 12),
    examples=st.integers(1, 5),
    ball=st.sampled_from([qn.LinfBall(0.1), qn.LinfBall(0.4, clamp=True), qn.L2Ball(1.5)]),
)
def test_the_worst_input_is_allowed_and_proves_the_verdict(budget, classes, examples, ball):
    torch.manual_seed(budget)
    model, x, _ = small_problem(examples=examples, classes=classes)
    counted, y = PassCounter(model), predicted(model, x)
    found = qn.attack(counted, x, y, perturbation=ball, budget=budget)
    norm = 2 if isinstance(ball, qn.L2Ball) else torch.inf
    assert ((found.worst_input - x).flatten(1).norm(norm, dim=1) <= ball.eps).all()
    assert torch.equal(found.worst_input, found.worst_input.clamp(0, 1))
    assert torch.equal(predicted(model, found.worst_input) == y, found.diagnostics["robust"])
    assert found.diagnostics["passes"].max() <= budget
    assert found.passes == pytest.approx(counted.passes / examples)
    assert found.passes == pytest.approx(float(found.diagnostics["passes"].mean()))


def passes_on_a_mean(size):
    wrong, broken, close, far = 0.6, 0.45, 0.395, 0.2
    x = torch.tensor([wrong, broken, close, far])[:, None].expand(-1, size)
    found = qn.attack(lambda x: x.mean(1, keepdim=True) - 0.5, x, torch.zeros(4).long(), eps=0.1)
    assert found.diagnostics["robust"].tolist() == [False, False, True, True]
    assert found.diagnostics["predicted"].tolist() == [1, 1, 0, 0]
    assert torch.equal(found.worst_input[0], x[0])
    return found.diagnostics["passes"].tolist()


def test_passes_go_to_the_close_calls():
    assert passes_on_a_mean(784) == [1.5, 13.5, 986.5, 166.5]


def test_with_few_coordinates_even_a_far_example_gets_many_starts():
    assert passes_on_a_mean(4)[3] > 700


def test_batching_changes_nothing():
    model, x, y = linear_problem(5, examples=12)
    model, x, eps = model.double(), x.double(), torch.rand(12, 1, 1, 1) / 10
    whole = qn.attack(model, x, y, eps=eps, seed=0)
    part = qn.attack(model, x[7:], y[7:], eps=eps[7:], seed=0, index=range(7, 12), batch_size=2)
    torch.testing.assert_close(part.worst_input, whole.worst_input[7:])
    assert torch.equal(part.diagnostics["passes"], whole.diagnostics["passes"][7:])


def test_masks_and_side_inputs_follow_their_examples_as_others_drop_out():
    model, x, y = linear_problem(3)
    shift, eps = torch.randn(len(x), 3) / 20, 2 * EPS * (torch.rand_like(x) < 0.5)
    found = qn.attack(lambda x, shift: model(x) + shift, x, y, eps=eps, extra={"shift": shift})
    robust = found.diagnostics["robust"]
    assert 0 < robust.sum() < len(x)
    assert ((found.worst_input - x).abs() <= eps * (1 + 1e-5)).all()
    assert torch.equal((model(found.worst_input) + shift).argmax(1) == y, robust)


BLIND = {
    "rounded": lambda model, x: model((255 * x + 0.5).long() / 255),
    "detached": lambda model, x: model(x.detach()).detach(),
    "nan": lambda model, x: model(x + 0 * torch.where(x > 2, (x - 2).sqrt(), 0)),
}


@pytest.mark.parametrize("shape", [(1, 6, 6), (3, 12), (36,)])
@pytest.mark.parametrize("call", BLIND.values(), ids=BLIND)
def test_with_no_gradient_it_goes_on_with_forwards_and_warns(call, shape):
    model, x, y = linear_problem(2, examples=16, shape=shape)
    with pytest.warns(qn.QNormWarning, match="straight-through"):
        found = qn.attack(Wrapped(model, call), x, y, eps=EPS, budget=250, seed=0)
    margin = exact_margin(model, x, y, EPS)
    is_clear = margin.abs() > 0.01  # rounding moves the margins by a little
    assert torch.equal(found.diagnostics["robust"][is_clear], margin[is_clear] < 0)
    assert found.flags["no_gradient"].all()
    assert found.diagnostics["passes"].max() <= 250


def test_a_constant_model_is_robust_and_quiet_and_ties_go_as_argmax_has_them():
    found = qn.attack(lambda x: 0 * x[:, :3], torch.rand(3, 5), torch.arange(3), budget=20)
    assert found.diagnostics["robust"].tolist() == [True, False, False]


def test_a_nan_is_a_wrong_answer():
    def model(x):
        return torch.stack([1 + 0 * x[:, 0], x[:, 0] + 0 * (0.55 - x[:, 0]).sqrt()], dim=1)

    with pytest.warns(qn.QNormWarning, match="NaN"):
        found = qn.attack(model, torch.tensor([[0.5], [0.2]]), torch.tensor([0, 0]), eps=0.1)
    assert found.diagnostics["robust"].tolist() == [False, True]
    assert model(found.worst_input)[0].isnan().any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"perturbation": qn.Gaussian(0.1)}, "unbounded"),
        ({"perturbation": qn.Spatial()}, "ps_mh"),
        ({"budget": 2}, "at least 5"),
        ({"budget": 10**12}, "limit"),
        ({"repeats": 0}, "at least 1"),
        ({"target": 4}, "0 to 3"),
        ({"target": -1}, "0 to 3"),
        ({"target": [1, 2]}, "each of the 4 examples"),
        ({"target": 1.5}, "must be a class"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qn.attack(*small_problem(), **options)


def test_a_regression_is_sent_to_pgd():
    model, x, _ = small_problem()
    with pytest.raises(ValueError, match="use pgd"):
        qn.attack(model, x, torch.rand(4, 4), loss=lambda out, y: (out - y).square().sum(1))


def test_no_examples():
    model, x, y = small_problem()
    assert qn.attack(model, x[:0], y[:0]).worst_input.shape == x[:0].shape


@pytest.mark.filterwarnings("ignore:.*bfloat16")
def test_a_rough_search_still_gives_the_exact_verdict():
    model, x, y = linear_problem(3)
    found = qn.attack(model, x, y, eps=EPS, budget=100, precision="bf16")
    assert torch.equal(predicted(model, found.worst_input) == y, found.diagnostics["robust"])
    assert found.robust_accuracy == pytest.approx(
        (exact_margin(model, x, y, EPS) <= 0).double().mean()
    )


@pytest.mark.parametrize("ball", [qn.LinfBall(EPS), qn.L2Ball(0.15)], ids=["linf", "l2"])
def test_graphs_change_no_bit(ball, monkeypatch):
    recorder, problem = EmulatedRecorder(), linear_problem(3, examples=6)
    monkeypatch.setitem(graphs.RECORDERS, "cpu", lambda device: recorder)
    found, expected = (
        qn.attack(*problem, perturbation=ball, budget=200, seed=0, graphs=on)
        for on in (True, False)
    )
    assert torch.equal(found.worst_input, expected.worst_input)
    assert found.passes == pytest.approx(expected.passes)
    assert recorder.replays > 0


@pytest.mark.filterwarnings("ignore:.*straight-through")
@pytest.mark.parametrize("call", [nn.Module.__call__, BLIND["rounded"]], ids=["climb", "windows"])
def test_no_step_waits_for_the_gpu(call, pretend):
    with plain_cpu():
        model, x, y = linear_problem(3, examples=6)
        expected = qn.attack(Wrapped(model, call), x, y, eps=EPS, budget=60, seed=0)
    with pretend.counting_steps() as steps:
        found = qn.attack(Wrapped(model, call).to(CUDA), x, y, eps=EPS, budget=60, seed=0)
    assert found.diagnostics["robust"].tolist() == expected.diagnostics["robust"].tolist()
    assert found.worst_input.device == CUDA
    assert "qnorm_cuda::box_attack" in steps.launches
    assert not steps.waits
