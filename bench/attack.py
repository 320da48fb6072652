"""`attack` against `pgd` and AutoAttack, with passes counted from outside. It resumes.

python -m bench.attack OUTSIDE DATA OUT [--cases ...] [--trained NAME=MODEL.pth ...]
python -m bench.attack OUTSIDE DATA OUT --hard     # the digits that defeat gradient attacks
python -m bench.attack OUTSIDE DATA OUT --trades   # a network that `attack` was not tuned on
python -m bench.attack OUTSIDE DATA OUT --random   # a network with noise at its input
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import qnorm_cuda as qn
from qnorm_cuda.zoo.checkpoints import load_network

from . import outside
from .counting import PassCounter
from .networks import read_mnist
from .store import remembered

SEEDS = 5
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
OUTSIDE_CASES = {
    "mnist": ("mnist", qn.LinfBall(0.3)),
    "cifar": ("cifar", qn.LinfBall(2 / 255)),
    "mnist-l2": ("mnist", qn.L2Ball(2.0)),
    "cifar-l2": ("cifar", qn.L2Ball(0.5)),
}


class Case(NamedTuple):
    model: nn.Module
    x: Tensor
    y: Tensor
    ball: qn.LinfBall | qn.L2Ball


def ours(estimator: Callable[..., qn.Estimate], seed: int) -> Callable[[Case], Tensor]:
    def run(case: Case) -> Tensor:
        return estimator(*case[:3], perturbation=case.ball, seed=seed).worst_input

    return run


def autoattack(*only: str, version: str = "standard") -> Callable[[Case], Tensor]:
    """A whole version, or only some of its attacks."""

    def run(case: Case) -> Tensor:
        from pyautoattack import AutoAttack

        norm = "L2" if isinstance(case.ball, qn.L2Ball) else "Linf"
        peer = AutoAttack(
            case.model, norm=norm, eps=case.ball.eps, seed=0, device=DEVICE, version=version
        )
        peer.attacks_to_run = list(only) or peer.attacks_to_run
        return peer.run_standard_evaluation(case.x, case.y, batch_size=len(case.x))[0]

    return run


ATTACKS = {
    **{f"attack, seed {seed}": ours(qn.attack, seed) for seed in range(SEEDS)},
    "pgd": ours(qn.pgd, 0),
    "APGD-CE and APGD-T": autoattack("apgd-ce", "apgd-t"),
    "AutoAttack": autoattack(),
}


def judged(attack: Callable[[Case], Tensor], case: Case) -> dict[str, Tensor | float]:
    """Every attack is judged alike, by a fresh forward on the inputs that it returns."""
    counted = PassCounter(case.model)
    found = attack(case._replace(model=counted))
    order = 2 if isinstance(case.ball, qn.L2Ball) else torch.inf
    distance = (found - case.x).flatten(1).norm(order, dim=1).max()
    assert distance <= case.ball.eps * (1 + 1e-4)
    assert torch.equal(found, found.clamp(0, 1))
    with torch.no_grad():
        robust = (case.model(found).argmax(1) == case.y) & (case.model(case.x).argmax(1) == case.y)
    return {"robust": robust.cpu(), "passes": counted.passes / len(case.x)}


def compare(name: str, case: Case, out: Path) -> None:
    case = Case(*(part.to(DEVICE) for part in case[:3]), case.ball)
    for title, attack in ATTACKS.items():
        found = remembered(out, f"{name} {title}", lambda attack=attack: judged(attack, case))
        share = found["robust"].double().mean()
        print(f"| {name} | {title} | {share:.1%} | {found['passes']:.0f} |", flush=True)


def hard_digits(folder: Path, data: Path) -> None:
    model, chosen = outside.cnn_a(folder, "mnist").to(DEVICE), outside.hard_digits(folder)
    x, y = (part[chosen] for part in read_mnist(data, train=False))
    for budget in (1000, 20_000):
        for seed in range(SEEDS):
            found = qn.attack(model, x, y, eps=0.3, budget=budget, seed=seed)
            broken = int((~found.diagnostics["robust"]).sum())
            print(f"budget {budget}, seed {seed}: {broken} broken in {found.passes:.0f} passes")


def trades(folder: Path, data: Path, out: Path) -> None:
    """In blocks of 50 digits, since AutoAttack is slow here."""
    model = outside.trades_mnist(folder).to(DEVICE)
    x, y = (part[:500].to(DEVICE) for part in read_mnist(data, train=False))
    runs = [("attack, ℓ2", ours(qn.attack, 0), qn.L2Ball(2.0), 200)]
    runs += [("attack", ours(qn.attack, 0), qn.LinfBall(0.3), 500)]
    runs += [("AutoAttack", autoattack(), qn.LinfBall(0.3), 500)]
    for title, attack, ball, count in runs:
        robust = passes = 0
        for first in range(0, count, 50):
            case = Case(model, x[first : first + 50], y[first : first + 50], ball)
            found = remembered(out, f"trades {title} {first}", partial(judged, attack, case))
            robust, passes = robust + int(found["robust"].sum()), passes + 50 * found["passes"]
            done = first + 50
            print(f"{title}: {robust} of {done} left, in {passes / done:.0f} passes", flush=True)


class Noisy(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + 0.1 * torch.randn_like(x)


def randomised(folder: Path) -> None:
    """Each attack's inputs are judged by 200 fresh calls."""
    torch.manual_seed(0)
    model = nn.Sequential(Noisy(), outside.cnn_a(folder, "mnist")).to(DEVICE).eval()
    x, y = (part[:50].to(DEVICE) for part in outside.verified_images(folder, "mnist"))
    found, counted = qn.attack(model, x, y, eps=0.25, repeats=16, seed=0), PassCounter(model)
    print(f"attack reports {found.robust_accuracy:.1%}")
    peer = autoattack(version="rand")(Case(counted, x, y, qn.LinfBall(0.25)))
    results = ("attack", found.worst_input, found.passes), ("rand", peer, counted.passes / len(x))
    for title, inputs, passes in results:
        with torch.no_grad():
            right = torch.stack([model(inputs).argmax(1) == y for _ in range(200)]).double()
        error = (right.var(0).mean() / (16 * len(x))).sqrt()
        print(f"{title}: {right.mean():.1%} in {passes:.0f} passes; 16 calls err by {error:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("outside", "data", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cases", nargs="*", choices=OUTSIDE_CASES, default=OUTSIDE_CASES)
    parser.add_argument("--trained", nargs="*", default=[], metavar="NAME=MODEL.pth")
    for name in ("--hard", "--trades", "--random"):
        parser.add_argument(name, action="store_true")
    arguments = parser.parse_args()
    if arguments.hard:
        return hard_digits(arguments.outside, arguments.data)
    if arguments.trades:
        return trades(arguments.outside, arguments.data, arguments.out)
    if arguments.random:
        return randomised(arguments.outside)
    for name in arguments.cases:
        dataset, ball = OUTSIDE_CASES[name]
        images = outside.verified_images(arguments.outside, dataset)
        compare(name, Case(outside.cnn_a(arguments.outside, dataset), *images, ball), arguments.out)
    for name, file in (each.split("=") for each in arguments.trained):
        x, y = (part[:1000] for part in read_mnist(arguments.data, train=False))
        # Without the network's own clamp, whose missing gradient at 0 and 1 would weaken the peer.
        model = load_network(Path(file)).net.eval()
        compare(name, Case(model, x, y, qn.LinfBall(0.3)), arguments.out)
    return None


if __name__ == "__main__":
    main()
