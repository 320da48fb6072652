"""Targets for `ps_mh`: exact ones, and networks whose spatial transforms are enumerated."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import qnorm_cuda as qn

from .enumeration import log_z, looked_up, loss_table
from .exact import Awkward, chain, peak, ripples
from .store import remembered
from .suite import COPIES, load_case

IMAGES, ANGLES = 8, 30
# By family: the arguments of the targets that the flags were calibrated on, and of those held out.
FAMILIES: dict[str, tuple[Callable[..., Awkward], list[tuple], list[tuple]]] = {
    "chain": (chain, [(3, 0.5), (6, 0.3), (8, 0.1)], [(5, 0.25), (7, 0.15)]),
    "peak": (peak, [(2, 1), (6, 0.5)], [(3, 2), (8, 0.2)]),
    "ripples": (ripples, [(2, 0.3), (5, 0.1), (6, 0.05, 2)], [(3, 0.15, 3), (7, 0.06, 4)]),
}
NETWORKS = ("cnn-a-mnist", "two-layer"), ("cnn-a-cifar", "mnist")


@dataclass(frozen=True)
class WalkCase:
    problem: tuple
    options: dict[str, Any]
    log_z: Callable[[float], Tensor]

    def estimate(self, q: float, method: qn.Adaptive, seed: int) -> qn.Estimate:
        return qn.ps_mh(*self.problem, q, method=method, seed=seed, **self.options)


def walk_families(data: Path, out: Path, held_out: bool) -> Iterator[tuple[str, WalkCase]]:
    for family, (make, *sets) in FAMILIES.items():
        for arguments in sets[held_out]:
            target = make(*arguments)
            problem = target.model, target.x.repeat(COPIES, 1), target.y.repeat(COPIES)
            cube = qn.Transform(lambda x, parameters: parameters.to(x), target.x.shape[1])
            yield family, WalkCase(problem, {"perturbation": cube}, target.log_z)
    for name in NETWORKS[held_out]:
        tables = remembered(out, f"{name} tables", functools.partial(enumerated, name, data))
        repeats = COPIES // IMAGES
        truth = functools.partial(log_z, tables.repeat(repeats, 1, 1, 1, 1, 1))
        yield name, WalkCase(*looked_up(tables, repeats), truth)


def enumerated(name: str, data: Path) -> Tensor:
    case = load_case(name, data)
    margin = (32 - case.x.shape[-1]) // 2  # the enumeration is of 32×32 images
    model, x = nn.Sequential(nn.ZeroPad2d(-margin), case.model), nn.ZeroPad2d(margin)(case.x)
    return torch.stack([loss_table(model, x[i], case.y[i], ANGLES) for i in range(IMAGES)])
