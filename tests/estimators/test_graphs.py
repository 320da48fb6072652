"""Steps replayed as graphs: emulated on the CPU, and for real where there is a GPU."""

import copy

import pytest
import torch
from torch import nn

import qnorm_cuda as qn
from qnorm_cuda.methods import chains
from qnorm_cuda.model import graphs
from qnorm_cuda.model.model import InOwnMode
from qnorm_cuda.model.problem import Problem

from ..emulator.graphs import EmulatedRecorder
from ..models import Wrapped, quick, small_problem
from .checks import assert_same, score_by

pytestmark = pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree)", "ignore:.*bfloat16")

BRIGHTNESS = qn.Transform(lambda images, u: images * u.view(-1, 1, 1, 1), dimensions=1)
LONG_ENOUGH = {
    "fit": quick(qn.ps_hmc, q=[1, 20], method=qn.Adaptive(80)),
    "annealed": quick(qn.ps_hmc, q=50, method=qn.Adaptive(170)),
    "paper": quick(qn.ps_hmc, q=[1, 100], method=qn.Paper(m=8, L=2)),
    "mc": quick(qn.mc, q=[1, 5], m=403),
    "mc-spatial": quick(qn.mc, q=2, m=403, perturbation=qn.Spatial()),
    "mh": quick(qn.ps_mh, q=20, method=qn.Adaptive(60)),
    "mh-paper": quick(qn.ps_mh, q=[1, 100], method=qn.Paper(m=8, L=2)),
    "pgd": quick(qn.pgd, steps=8, restarts=2),
    "released": quick(qn.pgd, steps=8, variant="released"),
}
every_sampler = pytest.mark.parametrize("estimator", LONG_ENOUGH.values(), ids=LONG_ENOUGH)


@pytest.fixture
def recorder(monkeypatch):
    emulated = EmulatedRecorder()
    monkeypatch.setitem(graphs.RECORDERS, "cpu", lambda device: emulated)
    return emulated


def assert_identical(found, expected):
    names = ("log_value", "worst_input", "worst_transform", "diagnostics", "flags", "passes")
    pair = ([getattr(estimate, name) for name in names] for estimate in (found, expected))
    torch.testing.assert_close(*pair, rtol=0, atol=0, equal_nan=True)


@every_sampler
def test_a_replay_gives_the_same_bits_and_our_code_allocates_nothing(estimator, recorder):
    problem = small_problem()
    assert_identical(estimator(*problem, graphs=True), estimator(*problem))
    assert recorder.replays > 0
    assert [line for tape in recorder.tapes for line in tape.allocations] == []


def test_a_lone_chain_replays_too(recorder, monkeypatch):
    score_by(monkeypatch, chains=1)
    model = torch.nn.Sequential(torch.nn.Linear(5000, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    problem = model, torch.rand(2, 5000), torch.arange(2), 1000
    assert_identical(*(qn.ps_hmc(*problem, graphs=each, seed=0) for each in (True, False)))
    assert recorder.replays > 100
    assert [line for tape in recorder.tapes for line in tape.allocations] == []


@every_sampler
def test_later_batches_reuse_the_graphs(estimator, recorder):
    model, x, y = small_problem(examples=20)
    shared, captures = graphs.Graphs(), []
    for index in torch.arange(20).split(4):
        found = estimator(model, x[index], y[index], index=index, graphs=shared)
        captures.append(len(recorder.tapes))
    assert_identical(found, estimator(model, x[index], y[index], index=index))
    assert captures[-1] == captures[-2] > 0


def test_the_batches_of_one_call_share_a_graph(recorder):
    estimator, problem = LONG_ENOUGH["paper"], small_problem(examples=9)
    assert_identical(*(estimator(*problem, batch_size=4, graphs=on) for on in (True, False)))
    assert len(recorder.tapes) == 2  # one for the batches of four, and one for the rest


def test_a_step_that_counts_on_the_host_is_caught(recorder, monkeypatch):
    steps = iter(range(1, 10**6))
    monkeypatch.setattr(chains, "advance", lambda counter: counter[..., 2].fill_(next(steps)))
    replayed = LONG_ENOUGH["paper"](*(problem := small_problem()), graphs=True)
    steps = iter(range(1, 10**6))
    assert not torch.equal(replayed.log_value, LONG_ENOUGH["paper"](*problem).log_value)


def test_a_step_that_allocates_is_caught(recorder, monkeypatch):
    monkeypatch.setattr(Problem, "inputs_at", lambda self, points, _=None: points.clone())
    monkeypatch.setattr("tests.emulator.graphs.USERS_CODE", ("torch.nn", "torch.autograd"))
    LONG_ENOUGH["pgd"](*small_problem(), graphs=True)
    assert "qnorm_cuda.model.problem" in recorder.tapes[0].allocations[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x, y, **o: qn.ps_hmc(m, x, torch.eye(4)[y] * 0.9 + 0.025, 50, **o),
        lambda m, x, y, **o: qn.pgd(m, x, y, steps=8, loss=lambda z, y: z.square().sum(1), **o),
        lambda m, x, y, **o: qn.mc(m, x, y, 2, m=403, perturbation=BRIGHTNESS, **o),
        lambda m, x, y, **o: qn.pgd(m, x, y, steps=8, restarts=2, batch_size=3, **o),
        lambda m, x, y, **o: qn.pgd(m, x, y, steps=8, precision="bf16", **o),
    ],
    ids=["soft labels", "own loss", "own transform", "chunks", "bf16"],
)
def test_users_own_pieces_are_replayed_too(call, recorder):
    problem = small_problem()
    assert_identical(call(*problem, seed=0, graphs=True), call(*problem, seed=0))
    assert recorder.replays > 0


@pytest.mark.parametrize("method", [qn.Adaptive(6), qn.Paper(m=5, L=1)], ids=str)
def test_training_keeps_one_graph_while_the_weights_and_q_change(method, recorder):
    start, x, y = small_problem()
    models = {on: copy.deepcopy(start).train() for on in (True, False)}
    for on, model in models.items():
        torch.manual_seed(0)
        loss = qn.QNormLoss(lambda calls: 2**calls, method=method, seed=0, graphs=on)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(4):
            optimiser.zero_grad()
            loss(model, x, y).backward()
            optimiser.step()
    torch.testing.assert_close(*(model.state_dict() for model in models.values()), rtol=0, atol=0)
    assert len(recorder.tapes) == 1


def test_a_check_counts_nothing_twice_in_running_statistics(recorder):
    start, x, y = small_problem()
    start[3] = nn.Identity()  # no dropout
    models = {on: copy.deepcopy(start).train() for on in (graphs.Graphs(), False)}
    for on, model in models.items():
        for _ in range(2):
            LONG_ENOUGH["released"](InOwnMode(model), x, y, graphs=on)
    torch.testing.assert_close(*(model.state_dict() for model in models.values()), rtol=0, atol=0)
    assert len(recorder.tapes) == 1 < recorder.replays


def test_evaluate_keeps_its_graphs_from_batch_to_batch(recorder):
    model, x, _ = small_problem(examples=6)
    options = {"budget": 5, "draws": 2, "steps": 5, "batch_size": 2, "progress": False}
    data = x, model(x).argmax(1)
    found, expected = (qn.evaluate(model, data, 10, graphs=on, **options) for on in (True, False))
    torch.testing.assert_close(found.examples, expected.examples, rtol=0, atol=0)
    assert 0 < len(recorder.tapes) < recorder.replays


def test_another_model_or_moved_weights_get_new_graphs(recorder):
    model, x, y = small_problem()
    replayed, eager = (qn.QNormLoss(50, seed=0, graphs=on) for on in (True, False))
    for change in (lambda m: m, copy.deepcopy, nn.Module.double):
        model = change(model)
        assert replayed(model, x, y) == eager(model, x, y)
    assert len(recorder.tapes) == 3
    assert copy.deepcopy(replayed)(model, x, y) == eager(model, x, y)


@every_sampler
def test_a_model_that_reads_on_the_host_runs_eagerly_with_one_warning(estimator, recorder):
    inner, x, y = small_problem()
    model = Wrapped(inner, lambda m, x: m(x) if x.max().item() < 9 else None)
    with pytest.warns(qn.QNormWarning, match="cannot be captured") as caught:
        found = estimator(model, x, y, graphs=True)
    assert len(caught) == 1
    assert_identical(found, estimator(model, x, y))


def test_graphs_off_a_gpu_get_a_warning():
    with pytest.warns(qn.QNormWarning, match="graphs=True needs CUDA"):
        qn.pgd(*small_problem(), steps=2, graphs=True)


@every_sampler
def test_real_graphs(estimator, device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    problem = small_problem(device, examples=9)
    assert_same(*(estimator(*problem, batch_size=4, graphs=on) for on in (True, False)), 1e-2)
