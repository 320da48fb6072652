"""Graphs last from call to call, and whatever the model does they give no other number."""

import contextlib
import functools
import gc
import random
import warnings
import weakref

import pytest
import torch
from torch import nn

import qnorm_cuda as qn

from ..emulator.graphs import freed_with_its_owner
from ..models import Wrapped, small_problem
from .calls import FLAGS, assert_agree
from .gpu import plain_cpu
from .internals import graphs

pytestmark = pytest.mark.filterwarnings(FLAGS)
attack = functools.partial(qn.pgd, steps=10, seed=0)


def is_replayed_and_right(*problem, **options):
    found = attack(*problem, **options)
    assert_agree(found, attack(*problem, **options | {"graphs": False}), 1e-4)
    return found.settings["graphs"]


@pytest.fixture
def captures(gpu, monkeypatch):
    """Weak references to the graphs that have been captured."""
    made, start = [], graphs.Graph.__init__

    def noting(graph, *arguments):
        start(graph, *arguments)
        made.append(weakref.ref(graph))

    monkeypatch.setattr(graphs.Graph, "__init__", noting)
    return made


@pytest.fixture
def real(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.fixture
def stray_copy(gpu, request):
    """As by a kernel on the legacy default stream, which runs in a capture but not in a replay."""
    is_real = request.node.callspec.params["gpu"] != "pretend"

    def copy(source):
        result = torch.zeros_like(source)
        with torch.cuda.stream(torch.cuda.default_stream()) if is_real else plain_cpu():
            return result.copy_(source)

    return copy


def through(forward, backward):
    class Through(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient)

    return Through.apply


@pytest.mark.parametrize("place", ["forward", "backward", "loss"])
def test_a_kernel_that_a_replay_leaves_out_rules_graphs_out(place, stray_copy, gpu):
    inner, x, y = small_problem(gpu)
    layer = through(
        *(stray_copy if place == way else torch.clone for way in ("forward", "backward"))
    )
    model, options = Wrapped(inner, lambda model, x: model(layer(x))), {}
    if place == "loss":
        options["loss"] = lambda z, y: through(stray_copy, torch.clone)(z).square().sum(1)
    assert not is_replayed_and_right(model, x, y, **options)
    with pytest.warns(qn.QNormWarning, match="cannot be captured"):
        assert not is_replayed_and_right(model, x, y, graphs=True, **options)


def test_no_graph_reads_a_cache_that_another_shape_has_freed(gpu):
    @functools.lru_cache(maxsize=1)
    def bias(rows):
        return freed_with_its_owner(torch.arange(4.0, device=gpu).repeat(rows, 1))

    inner, x, y = small_problem(gpu)
    model = Wrapped(inner, lambda model, x: model(x) + bias(len(x)))
    for rows in (4, 2, 4):
        assert is_replayed_and_right(model, x[:rows], y[:rows])


def test_a_cache_that_one_step_keeps_refilling_rules_graphs_out(gpu):
    bias = functools.lru_cache(maxsize=1)(lambda rows: torch.ones(rows, 4, device=gpu))
    inner, x, y = small_problem(gpu, examples=1)
    model = Wrapped(inner, lambda model, x: model(x) + bias(len(x)))
    with pytest.warns(qn.QNormWarning, match="keeps new tensors"):
        attack(Wrapped(model, lambda m, x: m(x) + m(x.repeat(2, 1, 1, 1))[:1]), x, y, graphs=True)


def test_a_change_that_only_the_backward_sees_is_noticed(gpu):
    (inner, x, y), sign = small_problem(gpu), [1]
    layer = through(torch.clone, lambda gradient: sign[0] * gradient)
    model = Wrapped(inner, lambda model, x: model(layer(x)))
    assert is_replayed_and_right(model, x, y)
    sign[0] = -1
    assert not is_replayed_and_right(model, x, y)


@pytest.mark.parametrize("choice", ["auto", True])
def test_ten_calls_capture_once_and_then_run_one_forward_to_check(choice, gpu, captures):
    (inner, x, y), forwards = small_problem(gpu), []
    model = Wrapped(inner, lambda model, x: (forwards.append(None), model(x))[1])
    for _ in range(10):
        forwards.clear()
        assert attack(model, x, y, graphs=choice).settings["graphs"]
    assert len(captures) == 1
    replayed = len(forwards)
    forwards.clear()
    attack(model, x, y, graphs=False)
    assert len(forwards) - replayed == 8  # nine steps were replayed


def test_no_step_of_the_default_method_is_captured_twice(gpu, captures):
    problem = small_problem(gpu)
    for seed in range(4):
        qn.ps_hmc(*problem, 50, method=qn.Adaptive(60), seed=seed)
    assert captures
    assert all(graph() for graph in captures)


def test_new_values_in_the_weights_need_no_new_graph(gpu, captures):
    model, x, y = small_problem(gpu)
    for _ in range(2):
        assert is_replayed_and_right(model, x, y)
        model[0].weight.data.neg_()
    assert len(captures) == 1


@pytest.mark.parametrize("change", ["weight", "attribute", "layer", "closure"])
def test_a_changed_model_gets_a_new_graph(change, gpu, captures):
    (inner, x, y), limit = small_problem(gpu), [100.0]
    model = Wrapped(inner, lambda model, x: model(x).clamp(max=limit[0]))
    attack(model, x, y)
    if change == "weight":
        inner[0].weight = nn.Parameter(-inner[0].weight)
    elif change == "attribute":
        inner[1].eps = 0.5
    elif change == "layer":
        inner[2] = nn.Sigmoid()
    else:
        limit[0] = 99.0  # no output comes near it, so comparing values would not tell
    is_replayed_and_right(model, x, y)
    assert is_replayed_and_right(model, x, y)
    assert [graph() is not None for graph in captures] == [False, True]


@pytest.mark.parametrize("owner", ["model", "call", "loss"])
def test_graphs_end_with_their_owner_without_the_collector(owner, gpu, captures):
    model, x, y = small_problem(gpu)
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()
        if owner == "model":
            attack(model, x, y)
            assert captures[0]()
            del model
        elif owner == "call":
            attack(model.forward, x, y, graphs=True)
        else:
            qn.QNormLoss(50, graphs=True)(model.forward, x, y)
        assert [graph() for graph in captures] == [None]


def test_kept_graphs_stay_within_their_number_and_their_memory(pretend, captures, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 3)
    model, x, y = small_problem("cuda", examples=6)
    for rows in range(1, 7):
        attack(model, x[:rows], y[:rows])
    assert [graph() is not None for graph in captures] == [False] * 3 + [True] * 3

    pretend.recorder.memory = 0.6 * graphs.KEPT_SHARE * pretend.recorder.capacity
    other = small_problem("cuda")
    attack(*other)
    assert [graph() is not None for graph in captures] == [False] * 6 + [True]


@pytest.mark.parametrize("gpu", ["pretend"], indirect=True)
@pytest.mark.parametrize("name", ["_foreach_copy_", "_version", "_global_forward_hooks"])
def test_a_torch_without_a_private_name_gives_the_same_answer(name, gpu, monkeypatch):
    expected = attack(*(problem := small_problem(gpu)), graphs=False)
    if name == "_version":
        monkeypatch.setattr(torch.Tensor, name, property(), raising=False)
    elif name == "_foreach_copy_":
        monkeypatch.delattr(torch, name)
    else:
        monkeypatch.setattr(graphs, "HOOKS", ("_renamed_hooks",))
    found = attack(*problem)
    assert found.settings["graphs"] == (name == "_foreach_copy_")
    assert_agree(found, expected, 0)


def test_memory_is_flat_over_changing_batch_sizes(real):
    model, x, y = small_problem(real, examples=64)
    sizes, reserved = random.Random(0), []
    for _ in range(200):
        rows = sizes.randint(1, len(x))
        assert attack(model, x[:rows], y[:rows]).settings["graphs"]
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[100:]) <= max(reserved[:100]) + (8 << 20)


def test_a_users_graph_and_ours_outlast_each_others_neighbours(real):
    weight, result = torch.randn(2, 512, 512, device=real)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):  # so that its cuBLAS workspace lies outside its pool
        torch.mm(weight, weight)
    with torch.cuda.graph(users := torch.cuda.CUDAGraph(), stream=stream):
        torch.mm(weight, weight, out=result)

    ours = small_problem(real)
    for _ in range(3):
        assert is_replayed_and_right(*small_problem(real))  # these graphs end at once
        assert is_replayed_and_right(*ours)
        torch.cuda.empty_cache()
        users.replay()
        torch.testing.assert_close(result, weight @ weight)


@pytest.mark.parametrize(
    "on_the_host",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 2],
        lambda x: torch.tensor([1.0], device=x.device),
        lambda x: torch.cuda.synchronize(),
    ],
    ids=["item", "mask", "copy", "wait"],
)
def test_cuda_works_as_before_after_a_refused_capture(on_the_host, real):
    inner, x, y = small_problem(real)
    model = Wrapped(inner, lambda model, x: (on_the_host(x), model(x))[1])
    with warnings.catch_warnings(action="error"):
        assert not is_replayed_and_right(model, x, y)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(2, device=real).sum() > 0
    assert torch.ones(8, pin_memory=True).to(real, non_blocking=True).sum() == 8

    torch.empty(1 << 30, dtype=torch.uint8, device=real)
    before = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert before - torch.cuda.memory_reserved() >= 1 << 30
    assert is_replayed_and_right(inner, x, y)


def test_a_call_on_another_stream_gets_graphs_of_its_own(real):
    problem, aside = small_problem(real), torch.cuda.Stream()
    expected = attack(*problem)
    with torch.cuda.stream(aside):
        found = attack(*problem)
    aside.synchronize()
    assert found.settings["graphs"]
    assert_agree(found, expected, 1e-4)


def test_a_compiled_model_is_replayed_and_not_compiled_again(real):
    (model, x, y), compilations = small_problem(real), []
    compiled = torch.compile(model, backend=lambda graph, _: compilations.append(graph) or graph)
    attack(compiled, x, y)
    before = len(compilations)
    assert is_replayed_and_right(compiled, x, y, graphs=True)
    assert len(compilations) == before
