"""QNormLoss in the loops that people write."""

import copy
import functools
import io
import math

import pytest
import torch

import qnorm_cuda as qn

from ..models import Wrapped, small_problem

KINDS = {
    "tilt": {"method": qn.Adaptive(4)},
    "search": {"method": qn.Adaptive(30)},
    "mc": {"method": qn.MonteCarlo(3)},
    "paper": {"method": qn.Paper(m=3, L=2)},
    "spatial": {"perturbation": qn.Spatial()},
    "picked": {"perturbation": qn.Spatial(), "method": qn.Adaptive(3)},
}


@pytest.fixture(params=KINDS)
def make(request):
    return functools.partial(qn.QNormLoss, q=20, seed=0, **KINDS[request.param])


@pytest.fixture
def problem(device):
    return small_problem(device)


def gradients(value, model):
    model.zero_grad()
    value.backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


def test_it_samples_in_eval_mode_and_scores_once_in_the_callers(make, problem):
    inner, x, y = problem
    modes = []
    model = Wrapped(inner, lambda m, x: (modes.append(m.training), m(x))[1]).train()
    next(model.parameters()).grad = kept = torch.ones_like(inner[0].weight)
    value = make()(model, x, y)
    assert modes == [False] * (len(modes) - 1) + [True]
    assert inner[1].num_batches_tracked == 1
    assert (kept == 1).all()
    assert [p.grad for p in model.parameters()][1:] == [None] * 5
    assert all(gradient.any() for gradient in gradients(value, model)[2:])


def test_modes_are_restored_if_the_model_raises(make, problem):
    inner, x, y = problem
    model = Wrapped(inner, lambda m, x: m(x[:, :1])).train()
    inner[1].eval()
    with pytest.raises(RuntimeError, match="channels"):
        make()(model, x, y)
    assert [module.training for module in inner] == [True, False] + [True] * 5


def test_every_weight_gets_a_gradient_under_autocast(make, problem, device):
    model, x, y = problem
    with torch.autocast(device.type, torch.bfloat16):
        value = make()(model, x, y)
    assert value.dtype == torch.float32
    assert all(g.isfinite().all() and g.any() for g in gradients(value, model))


def test_accumulated_gradients_equal_the_whole_batchs(make, problem):
    model, x, y = problem
    whole = gradients(make()(model, x, y), model)
    model.zero_grad()
    for index in torch.arange(4).split(2):
        (make(reduction="sum")(model, x[index], y[index], index=index) / 4).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], whole, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("compiled", ["model", "step"])
def test_torch_compile(compiled):
    model, x, y = small_problem()
    expected = gradients(qn.QNormLoss(20, seed=0)(model, x, y), model)
    loss, compile = qn.QNormLoss(20, seed=0), functools.partial(torch.compile, backend="eager")
    if compiled == "model":
        value = loss(compile(model), x, y)
    else:
        value = compile(lambda x, y: 1 * loss(model, x, y))(x, y)
    torch.testing.assert_close(gradients(value, model), expected)


def test_chunks_change_nothing_without_batch_statistics(make, problem):
    model, x, y = problem
    losses = make(batch_size=3), make()
    for _ in range(2):  # only the first call looks at the model before the training forward
        found, expected = (gradients(loss(model, x, y), model) for loss in losses)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_chunks_bound_what_is_saved_for_the_backward():
    model, x, y = small_problem()

    def saved(**options):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: (sizes.append(t.numel()), t)[1], lambda t: t
        ):
            qn.QNormLoss(2, method=qn.MonteCarlo(64), **options)(model, x, y)
        return sum(sizes) - 64 * x.numel()  # the inputs themselves are always kept

    assert saved(batch_size=8) < saved() / 10


def test_each_chunk_counts_once_in_the_running_statistics(problem):
    inner, x, y = problem
    twin, chunks = copy.deepcopy(inner).train(), []
    model = Wrapped(inner, lambda m, x: (m.training and chunks.append(x.clone()), m(x))[1]).train()
    value = qn.QNormLoss(2, method=qn.MonteCarlo(3), batch_size=4)(model, x, y)
    for chunk in chunks:
        twin(chunk)
    value.backward()
    assert inner[1].num_batches_tracked == 3
    torch.testing.assert_close(inner.state_dict(), twin.state_dict())


def test_the_random_state_is_in_the_state_dict(make, problem):
    loss, file = make(seed=None), io.BytesIO()
    first, generator = loss(*problem), torch.get_rng_state()
    torch.save(loss.state_dict(), file)
    second = loss(*problem)
    assert first != second
    assert torch.equal(generator, torch.get_rng_state())
    resumed = make(seed=99)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert resumed(*problem) == second


def test_a_stored_state_of_version_1_loads_and_a_later_one_is_refused():
    problem, loss, resumed = small_problem(), qn.QNormLoss(5, seed=7), qn.QNormLoss(5)
    resumed.load_state_dict({"_extra_state": torch.tensor([1, 7, 2])})
    assert resumed(*problem) == [loss(*problem) for _ in range(3)][-1]
    with pytest.raises(ValueError, match="upgrade qnorm_cuda"):
        resumed.load_state_dict({"_extra_state": torch.tensor([3, 7, 2])})


def test_q_can_be_scheduled_or_assigned():
    problem = small_problem()
    scheduled, assigned = qn.QNormLoss(lambda calls: 10**calls, seed=0), qn.QNormLoss(1, seed=0)
    for assigned.q in (1, 10, 100):
        assert scheduled(*problem) == assigned(*problem)


def test_no_grad_gives_the_value_alone(make, problem):
    with torch.inference_mode():
        value = make()(*problem)
    assert not value.requires_grad
    assert value == make()(*problem)


def test_odd_batches_labels_and_outputs(make, problem):
    model, x, y = problem
    expected = make()(model, x, y)
    packed = Wrapped(model, lambda m, x: {"logits": m(x.mul_(2) / 2)})
    strided = x.to(memory_format=torch.channels_last)
    torch.testing.assert_close(make()(packed, strided, y.byte().cpu()), expected)
    torch.testing.assert_close(make()(model, x, torch.eye(4)[y.cpu()]), expected, rtol=0.05, atol=0)
    assert make(reduction="none")(model, x[:1], y[:1]).shape == (1,)
    assert make()(model, x[:0], y[:0]) == 0


def test_a_wide_margin_still_gives_a_gradient(make):
    model, x, y = small_problem(classes=2)
    model[-1].bias.data = torch.tensor([40.0, 0.0])
    value = make()(model, x, 0 * y)
    assert value.log().item() == pytest.approx(-40, abs=1)
    assert gradients(value, model)[-1][1] == pytest.approx(value.item(), rel=1e-4, abs=0)


def test_nan_in_the_training_forward_is_not_hidden(make, problem):
    inner, x, y = problem
    model = Wrapped(inner, lambda m, x: m(x) * (math.nan if m.training else 1)).train()
    assert make()(model, x, y).isnan()


def test_sampling_halves_its_batch_when_memory_runs_out(problem):
    inner, x, y = problem

    def call(model, x):
        if x.requires_grad and len(x) > 2:
            raise torch.OutOfMemoryError
        return model(x)

    with pytest.warns(qn.QNormWarning, match="Out of memory"):
        found = qn.QNormLoss(20, seed=0)(Wrapped(inner, call), x, y)
    torch.testing.assert_close(found, qn.QNormLoss(20, seed=0)(inner, x, y))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, y: qn.QNormLoss(0), "q must be a positive number"),
        (lambda m, x, y: qn.QNormLoss([1, 2]), "takes one q"),
        (lambda m, x, y: qn.QNormLoss(1, eps=0.1, perturbation=qn.Spatial()), "not both"),
        (lambda m, x, y: qn.QNormLoss(1, method="mc"), "MonteCarlo"),
        (lambda m, x, y: qn.QNormLoss(1, reduction="max"), "'mean', 'sum', 'none'"),
        (lambda m, x, y: qn.QNormLoss(1, eps=-1)(m, x, y), "eps must be"),
        (lambda m, x, y: qn.QNormLoss(1)(m, 4 * x - 2, y), "normalise inside the model"),
        (lambda m, x, y: qn.QNormLoss(1)(m, x, y - 100), r"y\[0\] is -100"),
        (lambda m, x, y: qn.QNormLoss(1)(x, y, m), "QNormLoss takes .model, x, y."),
        (lambda m, x, y: qn.QNormLoss(1)(lambda x: m(x.detach()), x, y), "MonteCarlo"),
        (lambda m, x, y: qn.QNormLoss(1, loss=lambda z, y: -z[:, 0].exp())(m, x, y), "negative"),
        (lambda m, x, y: qn.ps_hmc(m, x, y, 1, method=qn.MonteCarlo()), "method must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call(*small_problem())
