"""What training on Z_q buys. It resumes, so it can be stopped at any time.

python -m bench.training mnist DATA OUT      # Z_q against PGD at equal passes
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

ON_MNIST = {
    "mnist-strong": RECIPES["mnist-strong"],
    "mnist-pgd-9": replace(RECIPES["mnist-strong"], objective="pgd", steps=9, warmup=0, ramp=4),
}
SMALL = replace(RECIPES["cifar10-standard"], widths=(8, 16, 32), blocks=1, schedule="triangle")
EQUAL_PASSES = {
    "standard": replace(SMALL, epochs=10),
    "mc": replace(SMALL, epochs=2, objective="mc", q=100, m=5),
    "pgd": replace(SMALL, epochs=2, objective="pgd", steps=4),
    "adaptive": replace(SMALL, epochs=2, objective="adaptive", q=100, budget=5, warmup=0.25),
}


def trained(settings: Settings, data: Path, folder: Path) -> tuple[nn.Module, Images]:
    with join_ranks() as ranks:
        splits = load_splits(settings, data, ranks)
        model = load_network(train(settings, splits, folder, ranks))
    return place(model, ranks.device), splits.test.to(ranks.device)


@torch.no_grad()
def accuracy(model: nn.Module, images: Images) -> float:
    x, y = images.examples()
    return float((torch.cat([model(part) for part in x.split(250)]).argmax(1) == y).float().mean())


def mnist(data: Path, out: Path) -> None:
    """`bench.attack --trained` then attacks the networks."""
    for name, settings in ON_MNIST.items():
        model, test = trained(settings, data, out / name)
        print(f"{name}={out / name / 'model.pth'}: {accuracy(model, test):.2%} clean", flush=True)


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
