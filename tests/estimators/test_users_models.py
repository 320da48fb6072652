"""What users' models do, and what each estimator must do about it."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qnorm_cuda as qn

from ..models import Wrapped, small_problem
from .checks import assert_same


def test_train_mode_gives_the_eval_result_and_buffers_are_kept(estimator, problem):
    model, x, y = problem
    expected, state = estimator(model, x, y), copy.deepcopy(model.state_dict())
    assert_same(estimator(model.train(), x, y), expected)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("fails", [False, True])
def test_every_submodules_mode_is_restored(estimator, problem, fails):
    inner, x, y = problem
    calls = []

    def call(model, x):
        calls.append(None)
        if fails and len(calls) == 3:
            raise KeyError("mid-run")
        return model(x)

    model = Wrapped(inner, call).train()
    inner[1].eval()
    modes = [module.training for module in model.modules()]
    if fails:
        with pytest.raises(KeyError, match="mid-run"):
            estimator(model, x, y)
    else:
        estimator(model, x, y)
    assert [module.training for module in model.modules()] == modes
    assert torch.is_grad_enabled()
    assert torch.is_autocast_cache_enabled()


def test_weight_gradients_are_neither_touched_nor_computed(estimator, problem):
    model, x, y = problem
    first, *others = model.parameters()
    first.grad, computed = torch.ones_like(first), []
    for parameter in model.parameters():
        parameter.register_hook(computed.append)
    found = estimator(model, x.requires_grad_(), y)
    assert (first.grad == 1).all()
    assert all(p.grad is None and p.requires_grad for p in [*others, x])
    assert not computed
    assert not found.value.requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_under_no_grad_and_inference_mode(estimator, problem, mode):
    model, x, y = problem
    expected = estimator(model, x, y)
    with mode():
        assert_same(estimator(model, x.clone(), y.clone()), expected)
        assert_same(estimator(copy.deepcopy(model), x.clone(), y.clone()), expected)


@pytest.mark.parametrize("margin", [17, 40, 110])
def test_wide_margins(estimator, problem, margin):
    _, x, y = problem

    def model(x):
        return torch.stack([torch.full_like(x[:, 0, 0, 0], margin), x.mean((1, 2, 3)) - 0.5], 1)

    assert (estimator(model, x, 0 * y).log_value + margin).abs().max() < 0.15


@pytest.mark.parametrize("margin", [17, 40, 110])
def test_the_gradient_is_right_at_wide_margins(margin):
    v, x = torch.randn(10), torch.full((2, 10), 0.5)
    found = qn.pgd(lambda x: (x - 0.5) @ v - margin, x, torch.zeros(2), eps=0.1, steps=10)
    torch.testing.assert_close(found.worst_input, x + 0.1 * v.sign())


def test_a_final_softmax(estimator, problem):
    model, x, y = problem
    with_softmax = nn.Sequential(model, nn.Softmax(1))
    assert_same(estimator(with_softmax, x, y), estimator(model, x, y))
    assert_same(estimator(with_softmax, x, y, outputs="probabilities"), estimator(model, x, y))
    with pytest.raises(ValueError, match="not probabilities"):
        estimator(model, x, y, outputs="probabilities")


@pytest.mark.parametrize(
    "pack",
    [
        lambda z: (z,),
        lambda z: (z.sum(), z, None),
        lambda z: {"logits": z, "features": 2 * z},
        lambda z: {"out": z},
        lambda z: SimpleNamespace(logits=z),
        lambda z: z[:, :, None, None],
    ],
)
def test_packed_outputs(estimator, problem, pack):
    model, x, y = problem
    assert_same(estimator(Wrapped(model, lambda m, x: pack(m(x))), x, y), estimator(model, x, y))


@pytest.mark.parametrize("pack", [lambda z: (z, 2 * z), lambda z: {"a": z, "b": z}, lambda z: "z"])
def test_an_ambiguous_output_is_an_error(estimator, problem, pack):
    model, x, y = problem
    with pytest.raises(ValueError, match="ambiguous"):
        estimator(Wrapped(model, lambda m, x: pack(m(x))), x, y)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_output_means_binary_cross_entropy(estimator, device, shape):
    inner, x, y = small_problem(device, classes=1)
    model = Wrapped(inner, lambda m, x: m(x).view(shape))
    found = estimator(model, x, y.float())
    clean = nn.functional.binary_cross_entropy_with_logits(
        inner(x)[:, 0], y.float(), reduction="none"
    )
    torch.testing.assert_close(found.clean_loss, clean)
    two_classes = Wrapped(inner, lambda m, x: nn.functional.pad(m(x), (1, 0)))
    assert_same(found, estimator(two_classes, x, y))
    sigmoid = nn.Sequential(model, nn.Sigmoid())
    assert_same(estimator(sigmoid, x, y, outputs="probabilities"), found)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_dtypes(estimator, problem, dtype):
    model, x, y = problem
    expected = estimator(model, x, y)
    found = estimator(model.to(dtype), x.to(dtype), y)
    assert found.worst_input.dtype == torch.promote_types(dtype, torch.float32)
    assert_same(found, expected, tolerance=0.03)
    assert_same(estimator(model, x, y), expected, tolerance=0.03)


def test_autocast_leaves_later_training_whole(estimator, problem, device):
    model, x, y = problem
    expected = estimator(model, x, y)
    with torch.autocast(device.type, torch.bfloat16):
        found = estimator(model, x, y)
        nn.functional.cross_entropy(model(x), y).backward()
    assert found.worst_input.dtype == torch.float32
    assert_same(found, expected, tolerance=0.03)
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_model_that_writes_to_its_input(estimator, problem):
    model, x, y = problem
    before = x.clone()
    found = estimator(Wrapped(model, lambda m, x: m(x.sub_(0.5).mul_(2))), x, y)
    assert_same(found, estimator(Wrapped(model, lambda m, x: m((x - 0.5) * 2)), x, y))
    assert torch.equal(x, before)


@pytest.mark.parametrize("call", [lambda m, x: m(x.detach()), lambda m, x: m(x).detach()])
def test_a_model_that_detaches(gradient_estimator, problem, call):
    model, x, y = problem
    with pytest.raises(RuntimeError, match="mc and ps_mh need no gradient"):
        gradient_estimator(Wrapped(model, call), x, y)
    assert qn.mc(Wrapped(model, call), x, y, 1, m=4).value.isfinite().all()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_activation_checkpointing(gradient_estimator, problem):
    model, x, y = problem
    old, new = (
        Wrapped(model, lambda m, x, r=r: checkpoint(m, x, use_reentrant=r)) for r in (True, False)
    )
    assert_same(gradient_estimator(new, x, y), gradient_estimator(model, x, y))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        gradient_estimator(old, x, y)


def test_a_warning_points_at_the_callers_line(problem):
    with pytest.warns(qn.QNormWarning, match="precision=") as caught:
        qn.mc(*problem, 1, m=2, precision="bf16")
    assert caught[0].filename == __file__


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_pgd_leaves_a_bound_where_the_model_clamps(dtype):
    peaks, seen = torch.tensor([0.1, 0.9], dtype=dtype), []

    def model(x):
        seen.append(x.detach())
        return -20 * (x.clamp(0, 1) - peaks).abs().sum(1)

    x = torch.tensor([[0.0, 1.0]], dtype=dtype).expand(32, 2)
    qn.pgd(model, x, torch.zeros(32), eps=0.6, steps=7, seed=0)
    iterates = torch.stack(seen[3:])
    at_a_bound = ((iterates < 0.01) | (iterates > 0.99))[:-1]
    assert at_a_bound.any()
    assert (iterates[1:] != iterates[:-1])[at_a_bound].all()


def test_pgd_ends_on_the_bound_in_half_precision():
    x = torch.full((2, 4), 0.9, dtype=torch.bfloat16)
    found = qn.pgd(lambda x: x.sum(1), x, torch.zeros(2), eps=0.2, steps=200)
    assert (found.worst_input == 1).all()


def test_an_eps_finer_than_the_models_dtype_is_refused(box_estimator, problem):
    model, x, y = problem
    with pytest.raises(ValueError, match=r"bfloat16.*too coarse for eps"):
        box_estimator(model.bfloat16(), x, y, eps=1 / 255)


@pytest.mark.parametrize("classes", [1, 4])
def test_a_final_squeeze_works_in_a_batch_of_one(estimator, device, classes):
    model, x, y = small_problem(device, examples=3, classes=classes)
    squeezed = Wrapped(model, lambda m, x: m(x).squeeze())
    assert_same(estimator(squeezed, x, y, batch_size=2), estimator(model, x, y))


def test_a_model_that_reuses_its_output_buffer(estimator, problem):
    model, x, y = problem
    previous = []

    def call(model, x):
        if previous:
            previous.pop().data.neg_()
        previous.append(model(x))
        return previous[0]

    assert_same(estimator(Wrapped(model, call), x, y), estimator(model, x, y))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_frozen_scripts_and_lazy_modules(estimator):
    _, x, y = small_problem()
    lazy = nn.Sequential(nn.Flatten(), nn.LazyLinear(4))
    expected = estimator(lazy, x, y)
    assert_same(estimator(torch.jit.freeze(torch.jit.script(lazy.eval())), x, y), expected)


def test_a_recurrent_model_runs_without_cudnn(gradient_estimator, device):
    seen = []

    def call(lstm, x):
        seen.append(torch.backends.cudnn.enabled)
        return lstm(x)[0][:, -1]

    model = Wrapped(nn.LSTM(3, 4, batch_first=True).to(device), call)
    found = gradient_estimator(model, torch.rand(2, 5, 3), torch.zeros(2))
    assert (found.worst_loss > found.clean_loss).all()
    assert not any(seen)
    assert torch.backends.cudnn.enabled


def test_a_model_that_returns_an_array(problem):
    model, x, y = problem
    in_numpy = Wrapped(model, lambda m, x: m(x).cpu().numpy())
    assert_same(qn.mc(in_numpy, x, y, 1, m=8, seed=0), qn.mc(model, x, y, 1, m=8, seed=0))


def test_out_of_memory_halves_the_batch(estimator, device):
    model, x, y = small_problem(device, examples=7)

    def call(model, x):
        if len(x) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(x)

    with pytest.warns(qn.QNormWarning, match="Out of memory"):
        found = estimator(Wrapped(model, call), x, y)
    assert_same(found, estimator(model, x, y))


def test_out_of_memory_for_one_input_is_raised(estimator, problem):
    _, x, y = problem
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        estimator(lambda x: torch.empty(2**60, dtype=torch.uint8), x[:1], y[:1])


def test_a_cpu_model_never_initialises_cuda_and_the_import_is_light():
    program = """
import sys, torch
def refuse(*a, **k): raise SystemExit("CUDA was touched")
torch.cuda._lazy_init = torch.cuda.current_stream = torch.cuda.current_device = refuse
from tests.models import ESTIMATORS, small_problem
assert not {"matplotlib", "mlxtend", "scipy", "torchvision"} & set(sys.modules)
for estimator in ESTIMATORS.values():
    estimator(*small_problem(), seed=None)
assert not torch.cuda.is_initialized()
unneeded = "api.archive api.plots api.tables model.graphs model.recorder model.witness".split()
assert not {f"qnorm_cuda.{name}" for name in unneeded} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class NormOfTokens(nn.BatchNorm2d):
    """As in convolutional transformers, which go from images to tokens and back."""

    def forward(self, features):
        tokens = super().forward(features).flatten(2).transpose(1, 2)
        tokens = nn.functional.layer_norm(tokens, tokens.shape[2:])
        return tokens.transpose(1, 2).unflatten(2, features.shape[2:]).contiguous()


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("norm", [nn.InstanceNorm2d, nn.BatchNorm2d, NormOfTokens])
def test_a_lone_example_gets_the_gradient_that_it_has_in_a_batch(norm, hidden):
    layers = nn.Conv2d(3, 4, 3), norm(4), nn.Tanh(), nn.Conv2d(4, 4, 6), nn.Flatten()
    model = nn.Sequential(*layers).eval().to(memory_format=torch.channels_last)
    _, x, y = small_problem()
    given = (lambda x: model(x)) if hidden else model
    alone, together = (qn.pgd(given, x[:n], y[:n], steps=5, seed=0).value[0] for n in (1, 2))
    torch.testing.assert_close(alone, together, rtol=1e-3, atol=0)
