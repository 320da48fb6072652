"""How long the default method takes to reach a value, beside the published estimator's one run."""

import functools

import pytest

import qnorm_cuda as qn

from ..exact import linear_modes
from .problems import Problem, trained_on_digits
from .timing import Contender, Stopwatch, Times

pytestmark = pytest.mark.filterwarnings("ignore:ps_.*(rising|disagree)")

BUDGETS = (5, 10, 20, 40, 80, 160, 320)
REFERENCE_BUDGET = 600
SEEDS = (1, 2)  # a budget counts if it is enough with each


def call(problem, q, method, seed=0):
    return qn.ps_hmc(*problem.arguments, q, eps=problem.eps, method=method, seed=seed)


@functools.cache
def problem_and_truth(name, q, device):
    """On the network, a far longer run stands for the truth, which it can only be below."""
    if name == "digits":
        problem = trained_on_digits(device)
        return problem, float(call(problem, q, qn.Adaptive(REFERENCE_BUDGET)))
    target = linear_modes(2)
    truth = float(target.log_z(q).exp().mean())
    arguments = (part.to(device) for part in (target.model, target.x, target.y))
    return Problem("exact two-mode target, batch 8", *arguments, target.eps), truth


@functools.cache
def published_run(name, q, device):
    problem, _ = problem_and_truth(name, q, device)
    watch = Stopwatch(device)
    return float(call(problem, q, qn.Paper(m=100, L=20))), Times(watch.read())


@pytest.mark.parametrize("goal", ["truth", "Paper"])
@pytest.mark.parametrize("q", [100, 1000])
@pytest.mark.parametrize("target", ["exact", "digits"])
def test_time_to_reach(race, device, target, q, goal):
    problem, truth = problem_and_truth(target, q, device)
    published, its_time = published_run(target, q, device)
    value = 0.95 * truth if goal == "truth" else published
    for budget in BUDGETS:
        method = qn.Adaptive(budget)
        if all(float(call(problem, q, method, seed)) > value for seed in SEEDS):
            break
    else:
        pytest.fail(f"no budget reaches {value:.3g}")

    aim = f"95% of Z_{q}" if goal == "truth" else f"Paper's Z_{q} ({published / truth:.0%})"
    ours = Contender(lambda: call(problem, q, method, SEEDS[0]), device)
    race(f"{aim} at budget {budget}, {problem.name}", ours, {"Paper": its_time}, seconds=0.5)
