"""By default, steps are replayed as graphs only where the caller cannot tell but by the clock."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import nn

import qnorm_cuda as qn

from ..models import Wrapped, small_problem
from .calls import FLAGS, assert_agree

pytestmark = pytest.mark.filterwarnings(FLAGS)
LONG = {"steps": 20, "seed": 0}


class Counted(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.calls = model, 0

    def forward(self, x):
        self.calls += 1
        return self.model(x)


def hooked(model):
    model[0].register_forward_hook(lambda *_: None)
    return model


def test_a_plain_module_is_replayed(gpu):
    problem = small_problem(gpu)
    found, expected = qn.pgd(*problem, **LONG), qn.pgd(*problem, **LONG, graphs=False)
    assert (found.settings["graphs"], expected.settings["graphs"]) == (True, False)
    assert_agree(found, expected)


@pytest.mark.parametrize(
    "change",
    [
        hooked,
        Counted,
        lambda model: lambda x: model(x),
        lambda model: Wrapped(model, lambda m, x: m(x) if x.max().item() < 9 else None),
    ],
    ids=["hook", "counter", "function", "host read"],
)
def test_a_model_whose_python_may_matter_runs_as_written(change, gpu):
    model, x, y = small_problem(gpu)
    expected = qn.pgd(model, x, y, **LONG, graphs=False)
    found = qn.pgd(change(model), x, y, **LONG)
    assert not found.settings["graphs"]
    assert_agree(found, expected)


@pytest.mark.parametrize(
    "options", [{"steps": 6}, {"loss": lambda z, y: z.square().sum(1)}], ids=["short", "own loss"]
)
def test_a_short_run_or_a_users_loss_gets_none(options, gpu):
    assert not qn.pgd(*small_problem(gpu), **LONG | options).settings["graphs"]


def test_a_loss_remembers_that_its_model_counts_calls(gpu):
    model, x, y = small_problem(gpu)
    counted = {choice: Counted(model) for choice in ("auto", False)}
    for choice, each in counted.items():
        loss = qn.QNormLoss(50, method=qn.Adaptive(16), graphs=choice)
        for _ in range(2):
            loss(each, x, y)
    assert counted["auto"].calls >= counted[False].calls  # a replay would skip some


def test_another_thread_gets_none(device):
    with ThreadPoolExecutor() as pool:
        found = pool.submit(qn.pgd, *small_problem(device), **LONG).result()
    assert not found.settings["graphs"]


def test_a_step_that_keeps_the_device_busy_gets_none(pretend):
    pretend.recorder.is_host_bound, problem = False, small_problem("cuda")
    found = qn.pgd(*problem, **LONG)
    assert not pretend.recorder.tapes
    assert_agree(found, qn.pgd(*problem, **LONG, graphs=False), 0)
