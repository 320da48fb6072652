"""What training on Z_q buys. It resumes, so it can be stopped at any time.

python -m bench.training mnist DATA OUT      # against the paper's PGD-50 row
python -m bench.training cifar10 DATA OUT    # four objectives at equal passes
"""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import qnorm_cuda as qn
from qnorm_cuda.paper.recipes import POWERS, RECIPES
from qnorm_cuda.workflows.ranks import join_ranks
from qnorm_cuda.workflows.training.data import load_splits
from qnorm_cuda.workflows.training.run import train
from qnorm_cuda.workflows.training.settings import Settings
from qnorm_cuda.zoo.checkpoints import load_network
from qnorm_cuda.zoo.datasets import Images
from qnorm_cuda.zoo.networks import place

SECOND_CYCLE = replace(RECIPES["mnist-adaptive"], epochs=2, warmup=0, lr=0.0006, peak=0.15, seed=1)
SMALL = replace(RECIPES["cifar10-standard"], widths=(8, 16, 32), blocks=1, schedule="triangle")
EQUAL_PASSES = {
    "standard": replace(SMALL, epochs=10),
    "mc": replace(SMALL, epochs=2, objective="mc", q=100, m=5),
    "pgd": replace(SMALL, epochs=2, objective="pgd", steps=4),
    "adaptive": replace(SMALL, epochs=2, objective="adaptive", q=100, budget=5, warmup=0.25),
}


def trained(
    settings: Settings, data: Path, folder: Path, init: Path | None = None
) -> tuple[nn.Module, Images]:
    with join_ranks() as ranks:
        splits = load_splits(settings, data, ranks)
        model = load_network(train(settings, splits, folder, ranks, init=init))
    return place(model, ranks.device), splits.test.to(ranks.device)


@torch.no_grad()
def accuracy(model: nn.Module, images: Images) -> float:
    x, y = images.examples()
    return float((torch.cat([model(part) for part in x.split(250)]).argmax(1) == y).float().mean())


def mnist(data: Path, out: Path) -> None:
    eight, ten = out / "mnist-adaptive", out / "mnist-adaptive-further"
    for arguments in (
        (RECIPES["mnist-adaptive"], data, eight),
        (SECOND_CYCLE, data, ten, eight / "model.pth"),
    ):
        model, test = trained(*arguments)
        first = test.take(slice(1000))
        print(f"clean: {accuracy(model, test):.2%} of all, {accuracy(model, first):.1%} of 1,000")
        for variant in ("released", "projected"):
            attack = qn.pgd(model, *first.examples(), eps=0.3, steps=100, variant=variant, seed=0)
            print(f"{variant} PGD-100: {attack.robust_accuracy:.1%}", flush=True)
    model = trained(RECIPES["mnist-adaptive"], data, eight)[0]
    attack = qn.pgd(model, *test.examples(), eps=0.3, steps=100, variant="released", seed=0)
    print(f"8 epochs, released PGD-100 on all the test images: {attack.robust_accuracy:.2%}")


def cifar10(data: Path, out: Path) -> None:
    warnings.filterwarnings("ignore", "ps_hmc: .*raise the budget")
    for name, settings in EQUAL_PASSES.items():
        model, test = trained(settings, data, out / f"cifar10-{name}")
        x, y = test.take(slice(256)).examples()
        norms = qn.ps_hmc(model, x, y, POWERS, method=qn.Adaptive(60), seed=0).value
        attack = qn.pgd(model, x, y, steps=20, seed=0)
        cells = (f"{z.mean():.2f} ± {z.std() / len(z) ** 0.5:.2f}" for z in norms)
        print(
            f"| {name} | {settings.epochs} × {settings.passes:g} | {accuracy(model, test):.1%} | "
            f"{' | '.join(cells)} | {float(attack):.2f} | {attack.robust_accuracy:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["mnist", "cifar10"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    {"mnist": mnist, "cifar10": cifar10}[arguments.study](arguments.data, arguments.out)
