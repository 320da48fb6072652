"""Networks that others trained, with published answers. docs/benchmarks.md says where they are."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

CIFAR_MEAN, CIFAR_STD = (125.3, 123.0, 113.9), (63.0, 62.1, 66.7)


class Normalise(nn.Module):
    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1) / 255)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1) / 255)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


def weights(file: Path) -> dict[str, Tensor]:
    return torch.load(file, weights_only=True, map_location="cpu")


def cnn_a(folder: Path, dataset: str) -> nn.Module:
    """The adversarially trained CNN-A of alpha-beta-CROWN, for "mnist" or "cifar"."""
    channels, side = (1, 7) if dataset == "mnist" else (3, 8)
    network = nn.Sequential(
        *(nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * side * side, 100), nn.ReLU(), nn.Linear(100, 10)),
    )
    network.load_state_dict(weights(folder / f"{dataset}_cnn_a_adv.pt"))
    if dataset == "cifar":
        network = nn.Sequential(Normalise(CIFAR_MEAN, CIFAR_STD), network)
    return network.eval().to(memory_format=torch.channels_last)


def verified_images(folder: Path, dataset: str) -> tuple[Tensor, Tensor]:
    """The 200 images on which CNN-A's robust accuracy was bounded from both sides."""
    stored = np.load(folder / f"{dataset}_200.npz")
    return torch.tensor(stored["x"]) / 255, torch.tensor(stored["y"]).long()


def hard_digits(folder: Path) -> list[int]:
    """Test digits that a MIP solver breaks on CNN-A, and gradient attacks do not."""
    return np.loadtxt(folder / "mnist_cnn_a_adv_hard.txt", dtype=int).tolist()


def two_layer_mnist(folder: Path) -> nn.Module:
    """The 784-200-10 network of Tit, Furon and Rousset."""
    layers = {"flat": nn.Flatten(), "linear1": nn.Linear(784, 200), "relu": nn.ReLU()}
    network = nn.Sequential()
    for name, layer in (layers | {"linear2": nn.Linear(200, 10)}).items():
        network.add_module(name, layer)
    network.load_state_dict(weights(folder / "tit_mnist_dnn2.pt"))
    return network.eval()


def trades_mnist(folder: Path) -> nn.Module:
    """The SmallCNN of Zhang et al. (2019), trained by TRADES for the ℓ∞ ball of 0.3."""
    network = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()),
        nn.Linear(200, 10),
    )
    stored = weights(folder / "trades_mnist_smallcnn.pt").values()
    network.load_state_dict(dict(zip(network.state_dict(), stored, strict=True)))
    return network.eval().to(memory_format=torch.channels_last)
