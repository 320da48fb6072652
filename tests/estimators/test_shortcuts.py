"""Compiling, bfloat16 and fuller stacks: each keeps the result, and leaves the model as it was."""

import math

import pytest
import torch
from torch import nn

import qnorm_cuda as qn
from bench.counting import PassCounter
from bench.exact import linear_modes
from qnorm_cuda.model import batching

from .. import models
from ..models import ESTIMATORS, Wrapped
from .checks import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree)")

SEARCHING = ["adaptive", "annealed", "pgd", "mh"]


class OwnClass(nn.Module):
    """Unlike a `Sequential`, it has no length."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x)


def small_problem(*arguments, **options):
    layers, x, y = models.small_problem(*arguments, **options)
    return OwnClass(layers).eval(), x, y


@pytest.fixture
def compilations(monkeypatch):
    """For each graph that torch.compile is given, how many inputs want a gradient."""
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(sum(torch.is_tensor(given) and given.requires_grad for given in inputs))
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda model: compile(model, backend=backend))
    return graphs


@pytest.mark.parametrize("name", ["adaptive", "mc"])
def test_compile_finds_no_weights_gradient_and_serves_later_calls(name, compilations):
    model, x, y = small_problem()
    model.layers[0].bias.requires_grad = False
    trainable = [p.requires_grad for p in model.parameters()]
    assert_same(ESTIMATORS[name](model, x, y, compile=True), ESTIMATORS[name](model, x, y))
    assert max(compilations) == (name == "adaptive")
    assert trainable == [p.requires_grad for p in model.parameters()]
    before = len(compilations)
    ESTIMATORS[name](model, x, y, compile=True)
    assert len(compilations) == before


def test_compile_in_training_and_evaluate(compilations):
    model, x, y = small_problem()
    values = [qn.QNormLoss(50, seed=0, compile=on)(model, x, y) for on in (True, False)]
    gradients = [torch.autograd.grad(value, model.layers[0].weight) for value in values]
    torch.testing.assert_close(*gradients)
    assert compilations == [1]
    data = x, model(x).argmax(1)
    qn.evaluate(model, data, 10, budget=5, draws=2, steps=2, progress=False, compile=True)
    assert len(compilations) > 1


def test_a_model_and_a_loss_that_the_user_compiled(compilations):
    model, x, y = small_problem()
    loss = nn.CrossEntropyLoss(reduction="none")
    found = ESTIMATORS["pgd"](torch.compile(model), x, y, loss=torch.compile(loss))
    assert_same(found, ESTIMATORS["pgd"](model, x, y, loss=loss))


def test_compile_takes_a_model_made_under_inference_mode(compilations):
    with torch.inference_mode():
        model, x, y = small_problem()
    assert_same(ESTIMATORS["pgd"](model, x, y, compile=True), ESTIMATORS["pgd"](model, x, y))
    assert all(p.requires_grad for p in model.parameters())


def test_a_failed_compilation_names_the_option_and_thaws_the_weights(monkeypatch):
    model, x, y = small_problem()
    compile = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda model: compile(model, backend=lambda *_: 1 / 0))
    with pytest.raises(RuntimeError, match="leave out compile=True"):
        qn.pgd(model, x, y, steps=2, compile=True)
    assert all(p.requires_grad for p in model.parameters())


@pytest.fixture
def native_bf16(monkeypatch):
    monkeypatch.setattr("qnorm_cuda.model.shortcuts.has_native_bf16", lambda device: True)


def misleading_in_bf16(model, x):
    logits = model(x)
    return logits if logits.dtype == torch.float32 else 50 * logits


@pytest.mark.usefixtures("native_bf16")
@pytest.mark.parametrize("name", SEARCHING)
def test_no_bf16_loss_reaches_a_result(name, device):
    model, x, y = small_problem(device)
    dtypes = set()
    model.register_forward_hook(lambda module, inputs, logits: dtypes.add(logits.dtype))
    counted = PassCounter(Wrapped(model, misleading_in_bf16))
    found = ESTIMATORS[name](counted, x, y, precision="bf16")
    assert dtypes == {torch.float32, torch.bfloat16}
    assert found.passes == counted.passes / len(x)
    at_worst = nn.functional.cross_entropy(model(found.worst_input), y, reduction="none")
    torch.testing.assert_close(found.worst_loss, at_worst)
    expected = ESTIMATORS[name](model, x, y)
    torch.testing.assert_close(found.log_value, expected.log_value, rtol=0, atol=0.1)


def confident_problem(outputs):
    """Logits of about 8 for class 0 and 0 for any other, which the worst input reverses."""
    layer, (_, x, y) = nn.Linear(3 * 8 * 8, outputs), small_problem()
    with torch.no_grad():
        layer.weight.zero_()[0] = torch.randn(3 * 8 * 8).sign() * 0.02
        layer.bias.zero_()[0] = 8
    options = {"eps": 4, "bounds": None, "steps": 10, "seed": 0, "precision": "bf16"}
    return nn.Sequential(nn.Flatten(), layer), x, y * 0 + (outputs == 1), options


@pytest.mark.usefixtures("native_bf16")
def test_a_users_loss_gets_float32_outputs():
    model, x, y, options = confident_problem(outputs=3)
    loss = nn.CrossEntropyLoss(weight=torch.ones(3), reduction="none")
    assert qn.pgd(model, x, y, loss=loss, **options).robust_accuracy == 0


@pytest.mark.usefixtures("native_bf16")
@pytest.mark.parametrize("how", [{"outputs": "probabilities"}, {"loss": lambda p, y: -p.log()}])
def test_probabilities_are_searched_at_full_precision(how):
    model, x, y, options = confident_problem(outputs=1)
    model.append(nn.Sigmoid())
    with pytest.warns(qn.QNormWarning, match="would round to 1"):
        assert qn.pgd(model, x, y, **how, **options).value.min() > 1
    rough, full = (qn.QNormLoss(100, seed=0, precision=p, **how) for p in ("bf16", "full"))
    with pytest.warns(qn.QNormWarning, match="would round to 1"):
        assert rough(model, x, y) == full(model, x, y)
    assert rough(model, x, y) == full(model, x, y)


@pytest.mark.usefixtures("native_bf16")
def test_a_failure_under_autocast_names_the_option():
    model, x, y = small_problem()
    through_numpy = Wrapped(model, lambda m, x: m(x) + torch.from_numpy(m(x).detach().numpy()))
    with pytest.raises(TypeError, match="precision='bf16'"):
        qn.pgd(through_numpy, x, y, steps=2, precision="bf16")


@pytest.mark.usefixtures("native_bf16")
def test_an_evaluation_is_not_resumed_at_another_precision(tmp_path):
    model, x, _ = small_problem()
    options = {"budget": 5, "draws": 2, "steps": 2, "progress": False, "out": tmp_path}
    qn.evaluate(model, (x, model(x).argmax(1)), 10, precision="bf16", **options)
    with pytest.raises(ValueError, match="precision"):
        qn.evaluate(model, (x, model(x).argmax(1)), 10, **options)


@pytest.mark.usefixtures("native_bf16")
def test_the_worst_transform_is_that_of_the_worst_input():
    model, x, y = small_problem()
    dim = qn.Transform(lambda images, u: images * u.view(-1, 1, 1, 1), dimensions=1)
    misleading = Wrapped(model, misleading_in_bf16)
    found = ESTIMATORS["mh"](misleading, x, y, perturbation=dim, precision="bf16")
    factor = found.worst_transform["parameters"].float().view(-1, 1, 1, 1)
    torch.testing.assert_close(found.worst_input, x * factor)


@pytest.mark.usefixtures("native_bf16")
@pytest.mark.parametrize("q", [10, 1000])
def test_a_bf16_search_still_gives_the_exact_answer(q):
    target = linear_modes(2)
    found = qn.ps_hmc(target.model, target.x, target.y, q, eps=0.3, seed=0, precision="bf16")
    assert ((found.log_value - target.log_z(q)).abs() < 5 * found.stderr + 1e-4).all()
    assert found.stderr.max() < 0.02


@pytest.mark.usefixtures("native_bf16")
@pytest.mark.parametrize("q", [50, math.inf])
def test_training_samples_in_bf16_and_scores_in_float32(q):
    model, x, y = small_problem()
    dtypes = []
    model.register_forward_hook(lambda module, inputs, logits: dtypes.append(logits.dtype))
    value = qn.QNormLoss(q, seed=0, precision="bf16")(model, x, y)
    assert dtypes[-2:] == [torch.bfloat16, torch.float32]
    torch.testing.assert_close(value, qn.QNormLoss(q, seed=0)(model, x, y), rtol=0.01, atol=0)


@pytest.mark.parametrize("spatial", [None, qn.Spatial()])
def test_evaluate_records_its_precision_and_warns_once_of_emulation(spatial, monkeypatch):
    monkeypatch.setattr("qnorm_cuda.model.shortcuts.has_native_bf16", lambda device: False)
    model, x, _ = small_problem()
    options = {"budget": 5, "draws": 2, "steps": 2, "progress": False, "perturbation": spatial}
    with pytest.warns(qn.QNormWarning, match="emulated") as caught:
        found = qn.evaluate(model, (x, model(x).argmax(1)), 10, precision="bf16", **options)
    assert len(caught) == 1
    assert found.settings["precision"] == "bf16"


def test_a_precision_that_can_do_nothing_is_reported():
    model, x, y = small_problem()
    for name in ("mc", "paper", "mh-paper"):
        with pytest.warns(qn.QNormWarning, match="scores every pass"):
            found = ESTIMATORS[name](model, x, y, precision="bf16")
        assert torch.equal(found.value, ESTIMATORS[name](model, x, y).value)
    with pytest.warns(qn.QNormWarning, match="only pass is the training forward"):
        qn.QNormLoss(10, method=qn.MonteCarlo(), precision="bf16")
    with pytest.raises(ValueError, match="for float32 models"):
        qn.pgd(model.double(), x, y, precision="bf16")


@pytest.mark.parametrize("option", [{"precision": "fp16"}, {"compile": "max-autotune"}])
def test_a_bad_option_is_named(option):
    problem = small_problem()
    for call in (
        lambda: qn.mc(*problem, 1, **option),
        lambda: qn.QNormLoss(1, **option),
        lambda: qn.evaluate(problem[0], problem[1:], **option),
    ):
        with pytest.raises((ValueError, TypeError), match=f"{next(iter(option))} must be"):
            call()


@pytest.mark.parametrize(
    ("estimator", "options"),
    [(qn.mc, {"m": 500}), (qn.ps_hmc, {}), (qn.ps_mh, {"method": qn.Adaptive(400)})],
)
def test_a_gpus_fuller_batches_change_no_result(estimator, options, monkeypatch):
    model, x, y = small_problem(examples=1)
    usual, filled = PassCounter(model), PassCounter(model)
    expected = estimator(usual, x, y, 1, seed=0, batch_size=16, **options)
    monkeypatch.setitem(batching.LIMITS, "cpu", batching.LIMITS["cuda"])
    assert_same(estimator(filled, x, y, 1, seed=0, **options), expected)
    assert usual.largest_batch <= 16 < 96 <= filled.largest_batch <= 1024
