"""One call of each estimator as a user makes it, with no option that asks for speed."""

import functools

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.model.graphs import drop_kept_graphs

from . import eager_estimators as eager
from .bench_estimators import RHO, Q, assert_agree
from .floor import Recording
from .problems import untrained
from .timing import Contender, Stopwatch, Times, seconds

pytestmark = pytest.mark.filterwarnings("ignore:.*flags\\[")

NAMES = ["ps_hmc", "ps_hmc Paper", "mc", "pgd", "ps_mh", "attack", "failure_probability"]


def contenders(name, problem, is_long):
    """The settings, our call, and the same in plain torch. `is_long` keeps the default lengths."""
    eps, given = problem.eps, problem.arguments
    right = problem.labelled_by_itself().arguments
    (m, steps), draws, budget = ((100, 20), 2000, 400) if is_long else ((4, 10), 100, 100)
    call = functools.partial
    return {
        "ps_hmc": ("default", call(qn.ps_hmc, *given, Q, eps=eps), None),
        "ps_hmc Paper": (
            f"m={m}, L={steps}",
            call(qn.ps_hmc, *given, Q, eps=eps, method=qn.Paper(m, steps)),
            call(eager.ps_hmc, *given, Q, eps, m, steps, RHO),
        ),
        "mc": (
            f"m={draws}",
            call(qn.mc, *given, Q, eps=eps, m=draws),
            call(eager.mc, *given, Q, eps, draws),
        ),
        "pgd": (
            "50 steps",
            call(qn.pgd, *given, eps=eps, steps=50),
            call(eager.pgd, *given, eps, 50),
        ),
        "ps_mh": ("budget 100", call(qn.ps_mh, *given, Q, method=qn.Adaptive(100)), None),
        # In a ball so small that most examples hold out, and get their passes.
        "attack": (f"budget {budget}", call(qn.attack, *right, eps=1e-4, budget=budget), None),
        "failure_probability": (
            f"budget {budget}",
            call(qn.failure_probability, *right, eps=eps, method=qn.Adaptive(budget)),
            None,
        ),
    }[name]


@pytest.mark.parametrize("call", NAMES)
@pytest.mark.parametrize("network", ["mnist", "resnet50"])
def test_single_call(race, device, network, call, benchmark):
    if device.type != "cuda" and not benchmark.disabled:
        pytest.skip("needs a GPU")
    problem = untrained(network, device).in_channels_last()
    settings, estimate, rival = contenders(call, problem, network == "mnist" and problem.x.is_cuda)
    ours = functools.partial(estimate, seed=0)
    without_graphs = Recording(problem.model, ours)  # its hook rules them out
    others = {"floor": Times(without_graphs.least_seconds(device))}

    drop_kept_graphs()
    torch.cuda.empty_cache()
    watch, first = Stopwatch(device), ours()
    others["first call"] = Times(watch.read())
    assert_agree(first.value, without_graphs.result.value)
    if rival:
        seconds(lambda: eager.pgd(*problem.arguments, problem.eps, 2), device)  # to warm it up
        watch, values = Stopwatch(device), rival()
        others["eager"] = Times(watch.read())
        assert_agree(first.value, values)
    label = f"{call}, {settings}, {problem.name}{', as graphs' * first.settings['graphs']}"
    race(label, Contender(ours, device), others, seconds=0.5, rounds=1)
