"""Whole estimators and training steps, against their floor and against plain torch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

import qnorm_cuda as qn

from . import eager_estimators as eager
from .floor import BesideFloor, Recording
from .peers import installed
from .problems import untrained

pytestmark = pytest.mark.filterwarnings("ignore:.*flags\\[")

Q, RHO = 100, 0.4


class Case(NamedTuple):
    """Each function returns every example's value."""

    label: str
    ours: Callable[..., Tensor]
    rivals: dict[str, Callable[[], Tensor]]


def paper(problem, long):
    m, steps = (3, 20) if long else (2, 10)
    return Case(
        f"ps_hmc Paper({m}, {steps})",
        estimator(qn.ps_hmc, problem, q=Q, eps=problem.eps, method=qn.Paper(m, steps)),
        {"eager": lambda: eager.ps_hmc(*problem.arguments, Q, problem.eps, m, steps, RHO)},
    )


def adaptive(problem, long):
    budget = 200 if long else 20
    ours = estimator(qn.ps_hmc, problem, q=Q, eps=problem.eps, method=qn.Adaptive(budget))
    return Case(f"ps_hmc Adaptive({budget})", ours, {})


def mc(problem, long):
    m = 64 if long else 16
    ours = estimator(qn.mc, problem, q=Q, eps=problem.eps, m=m)
    return Case(
        f"mc m={m}", ours, {"eager": lambda: eager.mc(*problem.arguments, Q, problem.eps, m)}
    )


def paper_walk(problem, long):
    m, steps = (3, 10) if long else (2, 10)
    ours = estimator(qn.ps_mh, problem, q=Q, method=qn.Paper(m, steps))
    rivals = {"eager": lambda: eager.ps_mh(*problem.arguments, Q, m, steps)}
    return Case(f"ps_mh Paper({m}, {steps})", ours, rivals)


def adaptive_walk(problem, long):
    budget = 100 if long else 20
    ours = estimator(qn.ps_mh, problem, q=Q, method=qn.Adaptive(budget))
    return Case(f"ps_mh Adaptive({budget})", ours, {})


def pgd(problem, long):
    steps = 30 if long else 6
    rivals = {
        "eager": lambda: eager.pgd(*problem.arguments, problem.eps, steps),
        "Foolbox": foolbox_pgd(problem, steps),
    }
    return Case(
        f"pgd {steps} steps",
        estimator(qn.pgd, problem, eps=problem.eps, steps=steps),
        installed(rivals),
    )


def attack(problem, long):
    """In a ball so small that most examples hold out, and get their passes."""
    budget = 200 if long else 20
    ours = estimator(qn.attack, problem.labelled_by_itself(), eps=1e-4, budget=budget)
    return Case(f"attack, budget {budget}", ours, {})


def failure(problem, long):
    method = qn.Adaptive(200 if long else 20)
    ours = estimator(
        qn.failure_probability, problem.labelled_by_itself(), eps=problem.eps, method=method
    )
    return Case(f"failure_probability Adaptive({method.budget})", ours, {})


def paper_training(problem, long):
    m, steps = (4, 2) if long else (2, 2)
    rival = functools.partial(
        eager.training_loss, *problem.arguments, Q, problem.eps, m, steps, RHO
    )
    ours = training_step(problem, qn.Paper(m, steps))
    return Case(
        f"training Paper({m}, {steps})", ours, {"eager": lambda: backward(problem, rival())}
    )


def adaptive_training(problem, long):
    return Case("training Adaptive(10)", training_step(problem, qn.Adaptive(10)), {})


def estimator(function, problem, **settings):
    return lambda **options: function(*problem.arguments, **settings, **options).value


def training_step(problem, method):
    """The loss and its backward, without the optimiser."""
    criterion = functools.cache(
        functools.partial(qn.QNormLoss, Q, eps=problem.eps, method=method, reduction="none")
    )

    def step(**options):
        return backward(problem, criterion(**options)(problem.model.train(), problem.x, problem.y))

    return step


def backward(problem, values):
    problem.model.zero_grad()
    values.mean().backward()
    return values.detach()


def foolbox_pgd(problem, steps):
    def attack():
        import foolbox

        wrapped = foolbox.PyTorchModel(problem.model, bounds=(0, 1), device=problem.x.device)
        attack = foolbox.attacks.LinfPGD(rel_stepsize=2.5 / steps, steps=steps)
        found = attack.run(wrapped, problem.x, problem.y, epsilon=problem.eps)
        with torch.no_grad():
            return eager.log_loss(problem.model, found, problem.y).exp()

    return attack


def assert_agree(found, expected):
    """Their random numbers differ, so the means must agree within sampling error."""
    gaps = (found / expected).log().nan_to_num(0, 0, 0)  # a chance may be 0
    assert gaps.mean().abs() < 5 * gaps.std() / len(gaps) ** 0.5 + 0.01


ESTIMATORS = [paper, adaptive, mc, paper_walk, adaptive_walk, pgd, attack, failure]
CASES = [*ESTIMATORS, paper_training, adaptive_training]
WHOLE_CALLS = {
    "ps_hmc": functools.partial(qn.ps_hmc, q=Q, eps=0.3),
    "ps_hmc Paper": functools.partial(qn.ps_hmc, q=Q, eps=0.3, method=qn.Paper()),
    "mc": functools.partial(qn.mc, q=Q, eps=0.3),
    "ps_mh": functools.partial(qn.ps_mh, q=Q),
    "pgd": functools.partial(qn.pgd, eps=0.3),
    "attack": functools.partial(qn.attack, eps=1e-4),
    "min_distance": functools.partial(qn.min_distance, norm=2),
    "failure_probability": functools.partial(qn.failure_probability, eps=0.03),
}


@pytest.mark.parametrize("make_case", CASES)
@pytest.mark.parametrize("network", ["mnist", "resnet"])
def test_estimator(race, device, network, make_case):
    problem = untrained(network, device).in_channels_last()
    is_small = network == "mnist"
    label, ours, rivals = make_case(problem, long=is_small)
    # Some have no rival, so all are also checked against the kernels' twins.
    few = problem._replace(x=problem.x[:1], y=problem.y[:1])
    twins = (make_case(few, long=False).ours(seed=0, backend=b) for b in ("native", "torch"))
    torch.testing.assert_close(*twins, rtol=0.01, atol=0)

    if make_case in (paper_training, adaptive_training):
        ours()  # only the first call probes the model
    first = Recording(problem.model, ours)
    timed = BesideFloor(first, first, device)
    others = {"floor": timed.floor}
    for name, rival in rivals.items():
        recording = Recording(problem.model, rival)
        assert_agree(recording.result, first.result)
        others[name] = BesideFloor(recording, first, device)
    race(f"{label}, {problem.name}", timed, others, seconds=6 if is_small else 0.5, rounds=1)


@pytest.mark.parametrize("call", WHOLE_CALLS)
def test_small_network(race, device, call):
    """A model so cheap that our own work shows, as it does on a GPU."""
    problem, threads = untrained("small", device).labelled_by_itself(), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        first = Recording(problem.model, lambda: WHOLE_CALLS[call](*problem.arguments, seed=0))
        assert not first.result.value.isnan().any()
        timed = BesideFloor(first, first, device)
        race(f"{call}, {problem.name}", timed, {"floor": timed.floor}, seconds=1.5)
    finally:
        torch.set_num_threads(threads)
