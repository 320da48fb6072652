"""That a contender does the same work as the kernel, before either is timed."""

import torch
from torch import Tensor

from qnorm_cuda.ops import OPERATORS
from qnorm_cuda.ops.random import metropolis_accepts, normals, uniforms

from .kernel_inputs import Arguments

TOLERANCE = 2e-3
MOST_DIFFERENT = 0.005  # a share: nearest-pixel rounding and reflections have ties
CHECKED = 20_000  # about so many values of each result are compared


class KernelRandom:
    """The kernel's own random numbers, for the eager code to use in place of torch's."""

    def __init__(self, counter: Tensor) -> None:
        self.counter = counter

    def uniform(self, like: Tensor) -> Tensor:
        return uniforms(self.counter, like.shape[-1], like.dtype)

    def normal(self, like: Tensor) -> Tensor:
        return normals(self.counter, like.shape[-1], like.dtype)

    def accepts(self, energy_change: Tensor) -> Tensor:
        return metropolis_accepts(self.counter, energy_change)


def cloned(arguments: Arguments) -> Arguments:
    return {name: v.clone() if torch.is_tensor(v) else v for name, v in arguments.items()}


def kernel_results(name: str, arguments: Arguments) -> Arguments:
    results = cloned(arguments)
    OPERATORS[name]("native", *results.values())
    if name == "qnorm_accumulate":
        peak, mass = results["sums"].unbind(-1)
        results["log_value"] = peak + mass.log() / results["q"]
    return results


def _pairs(found: Arguments, expected: Arguments) -> list[tuple[str, Tensor, Tensor]]:
    pairs = []
    for name, actual in found.items():
        wanted = expected[name]
        if wanted.numel() != actual.numel():
            wanted = wanted.sum(-1)  # over the kernel's tiles
        every = 1 + 2 * (actual.numel() // CHECKED // 2)
        pairs.append((name, *(t.detach().flatten()[::every].double() for t in (actual, wanted))))
    return pairs


def assert_same(found: Arguments, expected: Arguments) -> None:
    for name, actual, wanted in _pairs(found, expected):
        slack = TOLERANCE * wanted.abs().mean()
        different = 1 - torch.isclose(actual, wanted, TOLERANCE, slack).double().mean()
        assert different <= MOST_DIFFERENT, f"{different:.1%} of {name} differs"


def assert_same_distribution(found: Arguments, expected: Arguments) -> None:
    """For results of other random numbers, which the mean and the spread must still agree on."""
    for name, actual, wanted in _pairs(found, expected):
        slack = 6 * wanted.std() * (2 / len(wanted)) ** 0.5 + TOLERANCE * wanted.abs().mean()
        assert abs(actual.mean() - wanted.mean()) <= slack, f"the mean of {name} differs"
        assert abs(actual.std() - wanted.std()) <= 2 * slack, f"the spread of {name} differs"
