"""`min_distance` against DDN, FMN and FAB, with passes counted from outside. It resumes.

python -m bench.distance OUTSIDE OUT [--attacks ...]
"""

import argparse
import itertools
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import qnorm_cuda as qn

from . import outside
from .counting import PassCounter
from .store import remembered

EXAMPLES, STEPS = 100, 1000
NETWORKS = {
    "CNN-A, MNIST": ("mnist", partial(outside.cnn_a, dataset="mnist")),
    "Two layers, MNIST": ("mnist", outside.two_layer_mnist),
    "CNN-A, CIFAR-10": ("cifar", partial(outside.cnn_a, dataset="cifar")),
}


def ours(model: nn.Module, x: Tensor, y: Tensor, norm: float) -> Tensor:
    return qn.min_distance(model, x, y, norm=norm, seed=0).worst_input


def from_foolbox(name: str, model: nn.Module, x: Tensor, y: Tensor, norm: float) -> Tensor:
    import foolbox

    peer = getattr(foolbox.attacks, name.format("L2" if norm == 2 else "LInf"))(steps=STEPS)
    return peer.run(foolbox.PyTorchModel(model.eval(), bounds=(0, 1), device="cpu"), x, y)


def fab(model: nn.Module, x: Tensor, y: Tensor, norm: float) -> Tensor:
    """Each step takes the gradient of every class. With no limit on eps, it keeps all it finds."""
    from pyautoattack.fab_pt import FABAttack_PT

    name = "L2" if norm == 2 else "Linf"
    return FABAttack_PT(model, name, n_iter=STEPS, eps=1e9, seed=0, device="cpu").perturb(x, y)


ATTACKS = {
    "min_distance": ours,
    "DDN": partial(from_foolbox, "DDNAttack"),
    "FMN": partial(from_foolbox, "{}FMNAttack"),
    "FAB": fab,
}


def judged(
    attack: Callable[..., Tensor], model: nn.Module, x: Tensor, y: Tensor, norm: float
) -> dict[str, Tensor | float]:
    """Every attack is judged alike, by a fresh forward on the inputs that it returns.

    The peers stop so near the boundary that rounding can undo them, so a near tie counts.
    """
    counted = PassCounter(model)
    found = attack(counted, x, y, norm).detach()
    assert torch.equal(found, found.clamp(0, 1))
    with torch.no_grad():
        slack = 1e-4 * nn.functional.one_hot(y, 10)
        is_wrong, was_wrong = ((model(v) - slack).argmax(1) != y for v in (found, x))
    distance = (found - x).flatten(1).norm(norm, dim=1).where(is_wrong, math.inf)
    return {"distance": distance.masked_fill(was_wrong, 0), "passes": counted.passes / len(x)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("outside", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--attacks", nargs="*", choices=ATTACKS, default=ATTACKS)
    arguments = parser.parse_args()
    for name, norm, title in itertools.product(NETWORKS, (2, math.inf), arguments.attacks):
        if title == "DDN" and norm != 2:
            continue
        dataset, load = NETWORKS[name]
        x, y = (part[:EXAMPLES] for part in outside.verified_images(arguments.outside, dataset))
        run = partial(judged, ATTACKS[title], load(arguments.outside), x, y, norm)
        found = remembered(arguments.out, f"{name} {norm} {title}", run)
        median = found["distance"].median()
        print(f"| {name} | {norm} | {title} | {median:.4g} | {found['passes']:.0f} |", flush=True)


if __name__ == "__main__":
    main()
