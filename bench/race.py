"""A race on the clock at equal strength, on an adversarially trained MNIST network.

python -m bench.race OUTSIDE [--images 100] [--races ...]

Each peer runs once at its usual settings. Ours runs at its default budget, and then at the least of
a few budgets that is as strong. Every result is judged from outside, after the clock has stopped.
"""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import qnorm_cuda as qn

from . import attack, distance, outside
from .speed import eager_estimators
from .speed.timing import keep_freed_memory

EPS, Q, SAMPLED_IMAGES = 0.3, 1000, 16
BUDGETS = (5, 10, 20, 40, 80, 160, 320, 640)


class Race(NamedTuple):
    figure: str
    judge: Callable[[Tensor], float]
    sign: int  # 1 where a higher figure is stronger
    peer: Callable[[], Tensor]
    ours: Callable[..., Tensor]  # of a budget, or none for the default


def foolbox_pgd(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    import foolbox

    peer = foolbox.attacks.LinfPGD(rel_stepsize=2.5 / 100, steps=100).repeat(10)
    return peer(foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu"), x, y, epsilons=EPS)[1]


def races(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, Race]:
    def robust_accuracy(found: Tensor) -> float:
        case = attack.Case(model, x, y, qn.LinfBall(EPS))
        return float(attack.judged(lambda case: found, case)["robust"].double().mean())

    def median_distance(norm: float, found: Tensor) -> float:
        return float(distance.judged(lambda *given: found, model, x, y, norm)["distance"].median())

    def attacked(**budget: Any) -> Tensor:
        return qn.attack(model, x, y, eps=EPS, seed=0, **budget).worst_input

    def nearest(norm: float, **budget: Any) -> Tensor:
        return qn.min_distance(model, x, y, norm=norm, seed=0, **budget).worst_input

    def sampled(**budget: Any) -> Tensor:
        return qn.ps_hmc(*few, Q, eps=EPS, method=qn.Adaptive(**budget), seed=0).value

    few = model, x[:SAMPLED_IMAGES], y[:SAMPLED_IMAGES]
    by_accuracy = "robust accuracy", robust_accuracy, -1
    autoattack = partial(attack.autoattack(), attack.Case(model, x, y, qn.LinfBall(EPS)))
    paper = partial(eager_estimators.ps_hmc, *few, Q, EPS, 100, 20, 0.2)
    found = {
        "AutoAttack": Race(*by_accuracy, autoattack, attacked),
        "PGD": Race(*by_accuracy, partial(foolbox_pgd, model, x, y), attacked),
        "paper": Race(f"mean Z_{Q}", lambda value: float(value.mean()), 1, paper, sampled),
    }
    for name, norm in (("FMN-l2", 2), ("FMN-linf", math.inf)):
        peer = partial(distance.ATTACKS["FMN"], model, x, y, norm)
        judge = partial(median_distance, norm)
        found[name] = Race("median distance", judge, -1, peer, partial(nearest, norm))
    return found


def timed(race: Race, work: Callable[[], Tensor]) -> tuple[float, float]:
    began, result = time.perf_counter(), work()
    seconds = time.perf_counter() - began
    return race.judge(result), seconds


def run(name: str, race: Race) -> None:
    bar, its_seconds = timed(race, race.peer)
    print(f"| {name} | {race.figure} {bar:.4g} | {its_seconds:.3g} s | |", flush=True)
    race.ours(budget=BUDGETS[0])  # to load what it needs
    results = {"default budget": timed(race, race.ours)}
    for budget in BUDGETS:
        figure, seconds = timed(race, partial(race.ours, budget=budget))
        if race.sign * (figure - bar) >= 0:
            results[f"budget {budget}"] = figure, seconds
            break
    for title, (figure, seconds) in results.items():
        speed = f"{seconds:.3g} s | {its_seconds / seconds:.1f}×"
        print(f"| ours, {title} | {race.figure} {figure:.4g} | {speed} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outside", type=Path)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--races", nargs="*", help="AutoAttack, PGD, paper, FMN-l2 or FMN-linf")
    arguments = parser.parse_args()
    keep_freed_memory()
    warnings.simplefilter("ignore", qn.QNormWarning)
    torch.manual_seed(0)
    x, y = (
        part[: arguments.images] for part in outside.verified_images(arguments.outside, "mnist")
    )
    every = races(outside.cnn_a(arguments.outside, "mnist"), x, y)
    for name in arguments.races or every:
        run(name, every[name])


if __name__ == "__main__":
    main()
