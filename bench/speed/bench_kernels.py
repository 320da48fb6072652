"""Each kernel against a plain copy, eager torch, torch.compile of that, and outside peers."""

import functools
import itertools
import math

import pytest
import torch

from qnorm_cuda.ops import OPERATORS
from qnorm_cuda.ops.selfcheck import compare_with_twin, copy_to, example_arguments

from . import eager_kernels
from .kernel_checks import (
    KernelRandom,
    assert_same,
    assert_same_distribution,
    cloned,
    kernel_results,
)
from .kernel_inputs import make_arguments
from .peers import PEERS
from .timing import Contender

SHAPES = [(128, 1, 28, 28), (128, 3, 32, 32), (8, 3, 224, 224), (64, 3, 224, 224)]
OWN_SHAPES = {"log_cross_entropy": [(128, 1, 1, 10), *SHAPES], "walk_step": [(128, 16, 1, 5)]}
ROTATED_BYTES = 1 << 27  # inputs are rotated until they pass this, or number MOST_ROTATED
MOST_ROTATED = {"cpu": 4, "cuda": 64}

# The batch-sized arrays that a kernel must read or write at the least.
ARRAYS_MOVED = {
    "hmc_leapfrog": 7,
    "hmc_turn": 9,
    "pgd_step": 5,
    "box_uniform": 3,
    "tilt_draw": 4,
    "tilt_log_density": 4,
    "tilt_update": 7,
    "anneal_turn": 14,
    "log_cross_entropy": 2,
    "qnorm_accumulate": 1,
    "keep_worst": 2,
    "affine_warp": 2,
    "spatial_warp": 2,
    "walk_step": 10,
}
STREAMING = ("hmc_", "pgd_", "box_", "tilt_", "anneal_")


def label(shape):
    return f"{shape[0]}×{math.prod(shape[1:]):,}"


def in_rotation(works):
    turns = itertools.cycle(works)
    return lambda: next(turns)()


def plain_copy(elements, device):
    """Moves as many bytes as a kernel that reads or writes so many floats."""
    source, destination = torch.ones(2, elements // 2, device=device)
    return lambda: destination.copy_(source)


def bound(name, function, arguments, positional=False):
    def work():
        if name == "keep_worst":
            arguments["log_loss"].add_(1)  # or there would be no new record to keep
        return function("native", *arguments.values()) if positional else function(**arguments)

    return work


def check(name, arguments, eager, compiled):
    expected = kernel_results(name, arguments)
    if "counter" in arguments:  # `walk_step` moves it on before it draws
        random = KernelRandom(expected["counter"])
        assert_same(eager(**cloned(arguments), random=random), expected)
    if name.endswith("_turn"):
        # A whole row follows its one verdict, so that must not be left to chance here.
        arguments = arguments | {"temperature": arguments["temperature"] * 1e-6}
        expected = kernel_results(name, arguments)
    agree = assert_same_distribution if "counter" in arguments else assert_same
    for rival in (eager, compiled):
        agree(rival(**cloned(arguments)), expected)
    for peer in PEERS.get(name, {}).values():
        assert_same(peer(**arguments)(), expected)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        pytest.param(name, shape, id=f"{name}-{label(shape)}".replace("×", "x"))
        for name in ARRAYS_MOVED
        for shape in OWN_SHAPES.get(name, SHAPES)
    ],
)
def test_kernel(race, device, name, shape):
    torch.compiler.reset()
    torch.manual_seed(1000)  # no set of arguments has this seed, or the noise would follow them
    elements = ARRAYS_MOVED[name] * math.prod(shape)
    count = min(math.ceil(ROTATED_BYTES / 4 / elements), MOST_ROTATED[device.type])
    sets = [make_arguments(name, shape, device, seed) for seed in range(count)]
    eager = getattr(eager_kernels, name)
    compiled = torch.compile(eager, fullgraph=True, dynamic=False)
    check(name, sets[0], eager, compiled)

    others = {
        "copy": [plain_copy(elements, device) for _ in sets],
        "eager": [bound(name, eager, each) for each in sets],
        "compiled": [bound(name, compiled, each) for each in sets],
    }
    others |= {key: [peer(**each) for each in sets] for key, peer in PEERS.get(name, {}).items()}
    ours = [bound(name, OPERATORS[name], each, positional=True) for each in sets]
    race(
        f"{name} {label(shape)}",
        Contender(in_rotation(ours), device),
        {key: Contender(in_rotation(works), device) for key, works in others.items()},
        seconds=0.6,
    )


@pytest.mark.parametrize("name", [name for name in ARRAYS_MOVED if name.startswith(STREAMING)])
@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[-1]], ids=["small", "large"])
def test_bandwidth(race, device, name, shape):
    """Against a copy alone, which needs no compiling."""
    arguments = make_arguments(name, shape, device, seed=0)
    ours = bound(name, OPERATORS[name], arguments, positional=True)
    copy = plain_copy(ARRAYS_MOVED[name] * math.prod(shape), device)
    others = {"copy": Contender(copy, device)}
    race(f"{name} {label(shape)}", Contender(ours, device), others, seconds=0.1, rounds=5)


@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - ARRAYS_MOVED.keys()))
def test_kernel_against_its_twin(race, device, name):
    """Those with no rival written for them. A twin is slow where it makes random numbers."""
    operator = OPERATORS[name]
    arguments = example_arguments(operator, torch.float32, B=128, D=784)
    compare_with_twin(operator, arguments, device)
    ours, twin = (
        Contender(functools.partial(operator, backend, *copy_to(arguments, device)), device)
        for backend in ("native", "torch")
    )
    race(f"{name}, 128 examples", ours, {"twin": twin}, seconds=0.2)
