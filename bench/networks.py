"""The small real networks that the accuracy benchmarks measure, trained on first use.

python -m bench.networks DATA      # DATA holds mnist/*.gz and cifar10/{train,test}/<class>/*
"""

import argparse
import gzip
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from qnorm_cuda.zoo.networks import MnistCnn, PreActResNet

BATCH = 128


def read_mnist(data: Path, train: bool) -> tuple[Tensor, Tensor]:
    def read(kind: str, header: int) -> Tensor:
        packed = data / "mnist" / f"{'train' if train else 't10k'}-{kind}-ubyte.gz"
        return torch.tensor(np.frombuffer(gzip.decompress(packed.read_bytes())[header:], np.uint8))

    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def read_cifar10(data: Path, train: bool) -> tuple[Tensor, Tensor]:
    """In a fixed shuffled order, so that any prefix mixes the classes."""
    files = sorted((data / "cifar10" / ("train" if train else "test")).glob("*/*"))
    classes = sorted({file.parent.name for file in files})
    images = torch.tensor(np.stack([np.asarray(Image.open(file)) for file in files]))
    labels = torch.tensor([classes.index(file.parent.name) for file in files])
    order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0))
    return images[order].permute(0, 3, 1, 2).contiguous() / 255, labels[order]


@dataclass(frozen=True)
class Recipe:
    network: Callable[[], nn.Module]
    read: Callable[[Path, bool], tuple[Tensor, Tensor]]
    eps: float
    epochs: int
    rate: float
    attack_steps: int = 0


RECIPES = {
    "mnist": Recipe(MnistCnn, read_mnist, eps=0.3, epochs=10, rate=1e-3),
    "mnist-robust": Recipe(MnistCnn, read_mnist, eps=0.3, epochs=3, rate=2e-3, attack_steps=7),
    "cifar10": Recipe(
        lambda: PreActResNet((16, 32, 64), blocks=1), read_cifar10, eps=0.03, epochs=6, rate=1e-2
    ),
}


def attack(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> Tensor:
    """Plain PGD, so that the networks owe nothing to the code that they measure."""
    # Just inside the pixel range, where the network's own clamp still passes a gradient.
    lower, upper = (x - eps).clamp(1e-6, 1 - 1e-6), (x + eps).clamp(1e-6, 1 - 1e-6)
    point = torch.lerp(lower, upper, torch.rand_like(x))
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(cross_entropy(model(point.requires_grad_()), y), point)
        point = (point.detach() + 2.5 * eps / steps * gradient.sign()).clamp(lower, upper)
    return point


def train(recipe: Recipe, data: Path) -> nn.Module:
    torch.manual_seed(0)
    images, labels = recipe.read(data, True)
    model = recipe.network()
    batches = [b for _ in range(recipe.epochs) for b in torch.randperm(len(images)).split(BATCH)]
    optimiser = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, recipe.rate, len(batches))
    for step, batch in enumerate(tqdm(batches, desc="training", mininterval=5)):
        x, y = images[batch], labels[batch]
        if recipe.attack_steps:
            eps = recipe.eps * min(1, 4 * step / len(batches))
            x = attack(model, x, y, eps, recipe.attack_steps)
        optimiser.zero_grad()
        cross_entropy(model(x), y).backward()
        optimiser.step()
        schedule.step()
    return model


def load(name: str, data: Path) -> tuple[nn.Module, Tensor, Tensor]:
    """The network in DATA/<name>.pth, trained first if it is missing, and its test set."""
    recipe, checkpoint = RECIPES[name], data / f"{name}.pth"
    if not checkpoint.exists():
        torch.save({"model": train(recipe, data).state_dict()}, checkpoint)
    model = recipe.network()
    model.load_state_dict(torch.load(checkpoint, weights_only=True)["model"])
    return model.eval().to(memory_format=torch.channels_last), *recipe.read(data, False)


def imagenet_photos() -> tuple[nn.Module, Tensor]:
    """timm's ResNet-18 on inputs in [0, 1], and six of scikit-image's photos at 224×224."""
    import skimage.data
    import timm
    from torchvision.transforms import v2

    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    normalise = v2.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    prepare = v2.Compose([v2.ToImage(), v2.Resize(235), v2.CenterCrop(224)])
    names = ("chelsea", "coffee", "astronaut", "rocket", "hubble_deep_field", "retina")
    photos = [prepare(getattr(skimage.data, name)()) for name in names]
    model = nn.Sequential(normalise, network).eval().to(memory_format=torch.channels_last)
    return model, torch.stack(photos) / 255


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    for name in RECIPES:
        model, x, y = load(name, data)
        x, y = x[:1000], y[:1000]
        attacked = attack(model, x, y, RECIPES[name].eps, steps=40)
        clean, robust = ((model(v).argmax(1) == y).float().mean() for v in (x, attacked))
        print(f"{name}: clean accuracy {clean:.1%}, under PGD-40 {robust:.1%}")


if __name__ == "__main__":
    main()
