"""A softmax, a sigmoid, a rounding or a function around a network changes none of its figures."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qnorm_cuda as qn

from ..models import Wrapped, quick
from .calls import BY_GRADIENT, EVERY, assert_close, examples, heard, log_values, perceptron

pytestmark = pytest.mark.filterwarnings("ignore:.*(rising|disagree|few_draws)")

RISKS = {
    "attack": quick(qn.attack, budget=20),
    "failure": quick(qn.failure_probability, eps=0.3, method=qn.Adaptive(100)),
    "cvar": quick(qn.cvar, method=qn.Adaptive(100)),
}
QUICK = {"q": [10], "budget": 10, "draws": 4, "steps": 2, "attack_budget": 5, "progress": False}
ENDINGS = {
    "softmax": (3, lambda z: z.softmax(-1)),
    "module": (3, nn.Softmax(dim=1)),
    "in a dict": (3, lambda z: {"scores": torch.softmax(input=z, dim=1).float()}),
    "as a map": (3, lambda z: z[..., None, None].softmax(1).squeeze()),
    "sigmoids": (3, torch.sigmoid),
    "sigmoid": (1, lambda z: z.sigmoid().view(-1)),
}
HIDDEN_ENDINGS = {
    "by hand": (3, lambda z: z.exp() / z.exp().sum(1, keepdim=True)),
    "ensemble": (3, lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2),
    "one column": (2, lambda z: z.softmax(1)[:, 1]),
    "clamped": (1, lambda z: z.sigmoid().clamp(1e-7, 1)),
    "in place": (1, lambda z: z.clone().sigmoid_()),
    "sigmoid by hand": (1, lambda z: 1 / (1 + (-z).exp())),
}


def network(classes=3, scale=1.0):
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, classes)).eval()
    model[1].weight.data *= scale
    return model


def figures(name, model, x, y):
    return RISKS[name](model, x, y).log_value if name in RISKS else log_values(name, model, x, y)


def means(model, x, y):
    found, _ = heard(qn.evaluate, model, (x, y), **QUICK)
    return [m.value for m in (found.clean_accuracy, found.z[10], found.robust_accuracy)]


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.parametrize("name", [*EVERY, *RISKS])
def test_an_ending_is_read_by_its_logits(name, classes):
    model, (x, y) = network(classes), examples()
    ended = nn.Sequential(model, nn.Sigmoid() if classes == 1 else nn.Softmax(1))
    assert torch.equal(figures(name, ended, x, y % 2), figures(name, model, x, y % 2))


@given(st.sampled_from(list(ENDINGS)), st.floats(0.01, 1000), st.integers(1, 5))
def test_however_it_is_written_and_however_it_saturates(ending, scale, count):
    (classes, end), (x, y) = ENDINGS[ending], examples(count)
    model = network(classes, scale)
    ended = log_values("pgd", lambda x: end(model(x)), x, y % 2)
    assert torch.equal(ended, log_values("pgd", model, x, y % 2))


@pytest.mark.parametrize("ending", ["softmax", "sigmoid"])
def test_and_in_evaluate(ending):
    (classes, end), (x, y) = ENDINGS[ending], examples(8)
    model = network(classes, 5)
    assert means(lambda x: end(model(x)), x, y % 2) == means(model, x, y % 2)


@pytest.mark.parametrize("method", [qn.Adaptive(4), qn.MonteCarlo(2)])
@pytest.mark.parametrize("only_in_eval", [False, True])
def test_and_at_every_step_of_training(method, only_in_eval):
    def gradient(model):
        criterion = qn.QNormLoss(10, method=method, seed=0, batch_size=3)
        total = sum(criterion(model, x, y) for _ in range(3))
        return torch.autograd.grad(total, plain[1].weight)[0]

    plain, (x, y) = network(), examples()
    ended = Wrapped(plain, lambda m, x: m(x) if only_in_eval and m.training else m(x).softmax(1))
    assert torch.equal(gradient(ended.train()), gradient(plain))


def test_one_loss_serves_models_with_and_without_an_ending():
    plain, (x, y), criterion = network(), examples(), qn.QNormLoss(2, method=qn.MonteCarlo(2))
    models = [plain, nn.Sequential(plain, nn.Softmax(1))] * 2
    assert len({criterion(model, x, y, advance=False).item() for model in models}) == 1


def test_and_in_a_compiled_or_exported_model():
    plain, (x, y) = network(), examples()
    ended, shapes = nn.Sequential(plain, nn.Softmax(1)), ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(ended, (x,), dynamic_shapes=shapes).module()
    for model in exported, torch.compile(ended, backend="aot_eager"):
        assert_close(log_values("pgd", model, x, y), log_values("pgd", plain, x, y))


def test_a_users_loss_gets_the_probabilities_and_the_verdict_comes_from_the_logits():
    def loss(chances, y):
        return nn.functional.binary_cross_entropy(chances[:, 0], y.float(), reduction="none")

    plain, (x, _) = network(1, 5), examples(8)
    plain[1].bias.data -= plain(x).mean().item()
    y = (plain(x)[:, 0] > 0).long()
    found = qn.pgd(nn.Sequential(plain, nn.Sigmoid()), x, y, eps=1e-3, steps=3, loss=loss, seed=0)
    expected = qn.pgd(plain, x, y, eps=1e-3, steps=3, seed=0)
    assert_close(found.log_value, expected.log_value)
    assert found.robust_accuracy == expected.robust_accuracy > 0.5


@pytest.mark.parametrize("ending", HIDDEN_ENDINGS)
@pytest.mark.parametrize("name", ["adaptive", "mc", "loss-mc"])
def test_probabilities_with_no_logits_in_reach_are_refused_until_they_are_named(name, ending):
    (classes, end), (x, y) = HIDDEN_ENDINGS[ending], examples(8)
    model = Wrapped(network(classes), lambda m, x: end(m(x)))
    with pytest.raises(ValueError, match="outputs='probabilities'"):
        log_values(name, model, x, y % 2)
    assert log_values(name, model, x, y % 2, outputs="probabilities").isfinite().all()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("classes", [1, 3])
def test_and_so_are_those_from_torchscript(classes):
    ended = nn.Sequential(network(classes), nn.Sigmoid() if classes == 1 else nn.Softmax(1))
    x, y = examples(2)
    with pytest.raises(ValueError, match="outputs='probabilities'"):
        qn.mc(torch.jit.trace(ended, x), x, y, 1, m=2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("count", [1, 2, 7, 20])
@pytest.mark.parametrize("ending", ["in NumPy", "overflowing", "fussy", "by hand"])
def test_and_those_from_a_sigmoid_that_is_never_seen_however_few_the_examples(ending, count):
    def fussy(x):
        assert x.min() >= 0
        return 1 / (1 + np.exp(-linear(x).numpy()))

    bounded, linear = nn.Sequential(perceptron(), nn.Linear(3, 1)), network(1)
    model = {
        "in NumPy": lambda x: 1 / (1 + np.exp(-bounded(x).numpy())),
        "overflowing": lambda x: (odds := np.exp(linear(x).numpy())) / (1 + odds),
        "fussy": fussy,
        "by hand": lambda x: 1 / (1 + (-linear(x)).exp()),
    }[ending]
    x, y = examples(count)
    with pytest.raises(ValueError, match="outputs='probabilities'"):
        qn.mc(model, x, y % 2, 1, m=2)


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize(
    "logits",
    [
        lambda x: x[:, 0, 0, :1],
        lambda x: x[:, 0, 0, :3],
        lambda x: torch.stack([x[:, 0, 0, 0], 1 - x[:, 0, 0, 0]], dim=1),
        lambda x: 0 * x[:, 0, 0, :1] + 0.5,
        lambda x: x[:, 0, 0].softmax(1).mul_(5),
        lambda x: x[:, 0, 0].log_softmax(1),
    ],
)
def test_true_logits_may_look_like_probabilities(logits, count):
    x, y = examples(count)
    scores = nn.functional.pad(logits(x), (int(logits(x).shape[1] == 1), 0))
    expected = nn.functional.cross_entropy(scores, y % 2, reduction="none")
    torch.testing.assert_close(qn.mc(logits, x, y % 2, 1, m=2).clean_loss, expected)


def straight_through(step):
    return lambda x: x + (step(x) - x).detach()


@pytest.mark.parametrize("name", [*BY_GRADIENT, *RISKS])
def test_a_rounding_is_searched_straight_through(name):
    model, (x, y) = network(scale=3), examples()
    found, expected = (
        figures(name, Wrapped(model, lambda m, x, f=f: m(f(256 * x) / 256)), x, y)
        for f in (torch.round, straight_through(torch.round))
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0.05)


@given(st.sampled_from([torch.round, torch.floor, torch.ceil, torch.trunc]), st.integers(64, 4096))
def test_whichever_it_is_and_with_a_weak_path_around_it(step, levels):
    model, other, (x, y) = network(scale=3), network(scale=0.01), examples(8)
    found = qn.pgd(lambda x: model(step(levels * x) / levels) + other(x), x, y, eps=0.1, steps=10)
    assert float(found) == pytest.approx(float(qn.pgd(model, x, y, eps=0.1, steps=10)), rel=0.1)


@pytest.mark.parametrize("clamp", [lambda x: x.clamp(0, 1), lambda x: x.clamp_min(0).clip(max=1)])
@pytest.mark.parametrize("step", [torch.round, straight_through(torch.round)])
def test_and_where_it_puts_the_input_on_a_clamps_limit(clamp, step):
    model, (x, y) = network(scale=3), examples()
    found = log_values("pgd", lambda x: model(clamp(step(x))), 0.1 + 0.8 * x.round(), y, eps=0.5)
    assert_close(found, log_values("pgd", model, x.round(), y, eps=1.0), 0.1)


BUDGETED = {
    "ps_hmc": lambda *problem, budget: qn.ps_hmc(*problem, 10, method=qn.Adaptive(budget)),
    "attack": lambda *problem, budget: qn.attack(*problem, eps=1e-3, budget=budget),
    "min_distance": qn.min_distance,
    "cvar": lambda *problem, budget: qn.cvar(*problem, method=qn.Adaptive(budget)),
}


@pytest.mark.filterwarnings("ignore::qnorm_cuda.QNormWarning")
@pytest.mark.parametrize("name", BUDGETED)
def test_looking_into_a_rounding_comes_out_of_the_budget(name):
    model, (x, _) = Wrapped(network(), lambda m, x: m((4096 * x).round() / 4096)), examples(8)
    for budget in 26, 40:
        assert BUDGETED[name](model, x, model(x).argmax(1), budget=budget).passes <= budget


def test_and_in_evaluate_too():
    model, (x, _) = network(scale=3), examples(8)
    y = model(x).argmax(1)
    rounded = means(lambda x: model((4096 * x).round() / 4096), x, y)
    assert rounded == pytest.approx(means(model, x, y), rel=0.01)


def test_a_rounding_whose_true_gradient_is_right_keeps_it():
    model, (x, y) = network(scale=3), examples()
    found = log_values("pgd", lambda x: model((x / 2 + 3.25) - (x / 2 + 3.25).floor()), x, y)
    assert_close(found, log_values("pgd", lambda x: model(x / 2 + 0.25), x, y))


def test_a_graph_can_replay_a_rounding_and_an_ending(pretend):
    def run(graphs):
        return qn.pgd(model, x.to("cuda"), y.to("cuda"), steps=20, graphs=graphs, seed=0)

    model = Wrapped(network(), lambda m, x: m((256 * x).round() / 256).softmax(1)).to("cuda")
    x, y = examples()
    with pretend.counting_steps() as steps:
        expected = run(graphs=False)
    assert not steps.waits
    found = run(graphs=True)
    assert found.settings["graphs"]
    assert_close(found.log_value, expected.log_value)


class Holder:
    def __init__(self, module):
        self.modules = [module]

    def __call__(self, x):
        return self.modules[0](x)


@pytest.mark.parametrize("hide", [Holder, lambda m: Wrapped(Holder(m), lambda m, x: m(x))])
@pytest.mark.parametrize("name", [*EVERY, *RISKS])
def test_a_hidden_module_in_train_mode_is_treated_as_any_other(name, hide):
    shown, (x, y) = perceptron(nn.BatchNorm1d(8), nn.Dropout()).train(), examples()
    hidden, found = copy.deepcopy(shown), []
    for model in shown, hide(hidden):
        torch.manual_seed(1)  # for dropout in a training forward
        found.append(figures(name, model, x, y))
    assert torch.equal(*found)
    assert all(part.training for part in hidden.modules())
    torch.testing.assert_close(hidden.state_dict(), shown.state_dict(), rtol=0, atol=0)


def test_and_in_evaluate_and_at_every_step_of_training():
    shown, (x, y) = perceptron(nn.BatchNorm1d(8)).train(), examples()
    hidden, found = copy.deepcopy(shown), []
    for model in shown, Holder(hidden):
        found.append(means(model, x, y))
        criterion = qn.QNormLoss(math.inf, seed=0, batch_size=2)
        for _ in range(3):
            criterion(model, x, y).backward()
    assert found[0] == found[1]
    torch.testing.assert_close(hidden.state_dict(), shown.state_dict(), rtol=0, atol=0)
