"""Train a small network on real digits, then print and plot Z_q from average to worst case."""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

from ..api import Adaptive, Estimate, Options, Paper, mc, pgd, progress_bar, ps_hmc
from ..messages import UsageError, require_extra, without_warnings
from ..workflows.ranks import best_device
from ..zoo.digits import packaged_digits
from ..zoo.networks import MnistCnn
from .common import count

EPS = 0.3
POWERS = (1, 10, 100, 1000)
HELD_OUT = 500
AS_COSTLY = Adaptive(budget=2000)  # as the published estimator, so that the two compare fairly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--examples", type=count, default=24, help="digits to measure (24)")
    add("--epochs", type=count, default=10, help="epochs of training (10)")
    add("--plot", type=Path, default=Path("qnorm-demo.png"), help="the plot's file (%(default)s)")


def run(arguments: argparse.Namespace) -> int:
    require_extra("demo", "mlxtend", "matplotlib")
    if arguments.examples > HELD_OUT:
        raise UsageError(f"--examples can be at most {HELD_OUT}, the digits that are held out")
    if not arguments.plot.parent.is_dir() or arguments.plot.suffix not in (".png", ".pdf", ".svg"):
        raise UsageError(
            f"--plot must be a .png, .pdf or .svg file in an existing folder, got {arguments.plot}"
        )

    torch.manual_seed(0)
    images, labels = (tensor.to(best_device()) for tensor in packaged_digits())
    model = train(images[HELD_OUT:], labels[HELD_OUT:], arguments.epochs)
    accuracy = (model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()

    x, y = images[: arguments.examples], labels[: arguments.examples]
    options: Options = {"seed": 0, "progress": True}
    with without_warnings("flags"):  # the table counts these
        curves = {
            "ps_hmc": ps_hmc(model, x, y, POWERS, eps=EPS, method=AS_COSTLY, **options),
            "as published": ps_hmc(model, x, y, POWERS, eps=EPS, method=Paper(), **options),
            "Monte Carlo": mc(model, x, y, POWERS, eps=EPS, **options),
        }
    worst = pgd(model, x, y, eps=EPS, **options)

    print(f"\nAccuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")
    print(f"Mean Z_q of {len(x)} digits at eps = {EPS}, {worst.backend} backend on {x.device}\n")
    print_table(curves, worst)
    plot(curves, worst, arguments.plot)
    print(f"\nThe plot is in {arguments.plot}")
    return 0


def train(images: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    model = MnistCnn().to(images.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images)).split(128)]
    for batch in progress_bar(batches, desc="training", unit=" steps"):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
    return model.eval()


def print_table(curves: dict[str, Estimate], worst: Estimate) -> None:
    print(f"{'':18}" + "".join(f"{f'q = {q}':>10}" for q in POWERS) + f"{'passes':>10}")
    for name, curve in curves.items():
        cells = "".join(f"{mean:10.3g}" for mean in curve.value.mean(1))
        print(f"{name:18}{cells}{curve.passes:10.0f}")
    if flagged := int(curves["ps_hmc"].flagged.any(0).sum()):
        print(f"\nps_hmc flagged {flagged} of the digits as needing a larger budget.")
    print(f"\nClean loss {worst.clean_loss.mean():.3g}; worst case by PGD {float(worst):.3g}")


def plot(curves: dict[str, Estimate], worst: Estimate, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.loglog(POWERS, curve.value.mean(1).cpu(), "o-", label=name)
    axes.axhline(float(worst), color="black", linestyle="--", label="worst case (PGD)")
    axes.axhline(float(worst.clean_loss.mean()), color="grey", linestyle=":", label="clean loss")
    axes.set(xlabel="q", ylabel="mean $Z_q$", title=f"MNIST CNN, ε = {EPS}")
    axes.legend()
    figure.savefig(path, dpi=150)
