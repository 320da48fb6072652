"""What training with kept tilts buys, beside its peers. Finished runs are kept in OUT.

python -m bench.training passes DATA OUT     # a small CNN on 10,000 digits, over three seeds
python -m bench.training mnist DATA OUT      # the paper's CNN on all of MNIST, under attack
python -m bench.training cifar10 DATA OUT    # all of CIFAR-10 at equal passes, with a plot
"""

import argparse
import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

import qnorm_cuda as qn
from qnorm_cuda.paper.recipes import RECIPES
from qnorm_cuda.workflows.ranks import Ranks, join_ranks
from qnorm_cuda.workflows.training.data import Splits, load_splits
from qnorm_cuda.workflows.training.objectives import Scoring
from qnorm_cuda.workflows.training.own import OwnNetwork
from qnorm_cuda.workflows.training.run import train
from qnorm_cuda.workflows.training.settings import Settings
from qnorm_cuda.workflows.training.trainer import Trainer
from qnorm_cuda.zoo.checkpoints import load_network
from qnorm_cuda.zoo.datasets import Images, fixed_shuffle
from qnorm_cuda.zoo.networks import place

from .training_peers import Atta, FromRandomStart


class Entry(NamedTuple):
    settings: Settings
    peer: Callable[[], nn.Module] | None = None  # takes the place of the settings' objective


FEW = replace(RECIPES["mnist-adaptive"], limit=10_000, batch_size=50, validation=0, lr=0.003)
FEW = FEW.changed(epochs=12, budget=2, peak=0.3)
PASSES = {
    "Kept tilts, q = 1000": Entry(FEW),
    "Kept tilts, q = 10000": Entry(replace(FEW, q=10_000)),
    "ATTA": Entry(FEW, lambda: Atta(10_000, 28 * 28)),
    "Fresh tilts": Entry(replace(FEW, keep_tilts=False)),
    "FGSM": Entry(FEW, lambda: FromRandomStart(1.25)),
    "PGD-9": Entry(replace(FEW, budget=10), lambda: FromRandomStart(*[2.5 / 9] * 9)),
}
SMALL = replace(RECIPES["cifar10-adaptive"], widths=(16, 32, 64), blocks=1, schedule="triangle")
SMALL = replace(SMALL, epochs=6, ramp=1, warmup=0, lr=0.2, budget=2, q=1000, validation=0)
SMALL = replace(SMALL, augment=True, precision="bfloat16")
CIFAR10 = {
    **{f"Kept tilts, q = {q}": Entry(replace(SMALL, q=q)) for q in (100, 1000)},
    "Fresh tilts, q = 1000": Entry(replace(SMALL, keep_tilts=False)),
    **{
        f"ATTA, {name}": Entry(replace(SMALL, eps=SMALL.eps * share), lambda: Atta(50_000, 3072))
        for name, share in (("ε/4", 0.25), ("ε/2", 0.5), ("ε", 1))
    },
    "Plain noise": Entry(replace(SMALL, objective="mc", m=1, epochs=12, ramp=2)),
}


def cnn_a() -> OwnNetwork:
    convolutions = nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()
    head = nn.Flatten(), nn.Linear(32 * 7 * 7, 100), nn.ReLU(), nn.Linear(100, 10)
    network = nn.Sequential(*convolutions, *head)
    return OwnNetwork("CNN-A", network, network, Scoring(), {}, [])


def trained(entry: Entry, splits: Splits, ranks: Ranks) -> nn.Module:
    torch.manual_seed(entry.settings.seed)
    own = cnn_a() if entry.settings.dataset == "mnist" else None
    trainer = Trainer(entry.settings, splits, ranks, own=own)
    if entry.peer:
        trainer.objective = entry.peer()
    for _ in range(trainer.total_steps):
        trainer.step()
    return place(trainer.network.eval(), ranks.device)


@torch.no_grad()
def accuracy(model: nn.Module, images: Images) -> float:
    x, y = images.examples()
    return float((torch.cat([model(part) for part in x.split(250)]).argmax(1) == y).float().mean())


def figures(model: nn.Module, test: Images, eps: float) -> dict[str, float]:
    """CIFAR-10's files are sorted by class, so its images are taken in a fixed shuffle."""
    is_mnist = test.pixels.shape[1] == 1
    x, y = test.take(slice(400) if is_mnist else fixed_shuffle(10_000)[:500]).examples()
    found = {"clean": accuracy(model, test)}
    for q in [1000] if is_mnist else [100, 1000]:
        values = qn.ps_hmc(model, x, y, q, eps=eps, method=qn.Adaptive(50), seed=0).value
        found |= {f"Z_{q}": float(values.mean()), f"± {q}": float(values.std() / len(x) ** 0.5)}
    if is_mnist:
        found["robust"] = qn.attack(model, x, y, eps=eps, budget=150, seed=0).robust_accuracy
    return found


def race(
    entries: dict[str, Entry], seeds: int, eps: float, data: Path, out: Path, ranks: Ranks
) -> pd.DataFrame:
    rows, splits = [], load_splits(next(iter(entries.values())).settings, data, ranks)
    for name, (settings, peer) in entries.items():
        for seed in range(seeds):
            stored = out / f"{settings.dataset} {name.replace('/', ' over ')} {seed}.json"
            if not stored.exists():
                model = trained(Entry(replace(settings, seed=seed), peer), splits, ranks)
                torch.save(model.state_dict(), stored.with_suffix(".pth"))
                found = figures(model, splits.test.to(ranks.device), eps)
                stored.write_text(json.dumps({"passes": settings.passes} | found))
            rows.append({"training": name} | json.loads(stored.read_text()))
            print(rows[-1], flush=True)
    print(table := pd.DataFrame(rows).groupby("training", sort=False).mean())
    return table


def passes(data: Path, out: Path, ranks: Ranks) -> None:
    race(PASSES, 3, FEW.eps, data, out, ranks)


def cifar10(data: Path, out: Path, ranks: Ranks) -> None:
    plot(race(CIFAR10, 1, SMALL.eps, data, out, ranks)).savefig(out / "training.png", dpi=110)


def plot(table: pd.DataFrame) -> Figure:
    figure = Figure((8.5, 3.2), layout="constrained")
    for axes, column in zip(figure.subplots(1, 2, sharey=True), ("Z_100", "Z_1000"), strict=True):
        for colour, (_, rows) in enumerate(table.groupby(lambda name: name[:4], sort=False)):
            axes.plot(rows[column], 100 * rows["clean"], f"C{colour}", linewidth=0.8)
            for marker, (name, row) in zip(
                "os^" if len(rows) > 1 else "x", rows.iterrows(), strict=False
            ):
                axes.plot(
                    row[column],
                    100 * row["clean"],
                    f"C{colour}{marker}",
                    label=name,
                    mfc="none",
                    ms=8,
                )
        axes.set_xlabel(f"{column} at ε = {SMALL.eps} (lower is better)")
    figure.axes[0].set_ylabel("Clean accuracy, %")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure


def mnist(data: Path, out: Path, ranks: Ranks) -> None:
    settings = replace(RECIPES["mnist-strong"], precision="bfloat16")
    splits = load_splits(settings, data, ranks)
    model = place(load_network(train(settings, splits, out / "mnist-strong", ranks)), ranks.device)
    test = splits.test.to(ranks.device)
    attacked = qn.attack(model, *test.take(slice(1000)).examples(), eps=0.3, seed=0)
    print(f"{accuracy(model, test):.2%} clean, {attacked.robust_accuracy:.1%} under attack")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (passes, mnist, cifar10)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", "ps_hmc: .*raise the budget")
    with join_ranks() as joined:
        studies[arguments.study](arguments.data, arguments.out, joined)
