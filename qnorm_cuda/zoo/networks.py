"""The paper's two networks, under the parameter names of the authors' checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

CIFAR10_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR10_STD = (0.2471, 0.2435, 0.2616)


def place(network: nn.Module, device: torch.device) -> nn.Module:
    """Moves a network to the device, in the layout in which its convolutions are fastest."""
    return network.to(device).to(memory_format=torch.channels_last)


class MnistCnn(nn.Module):
    """Two strided convolutions and two linear layers, for 1×28×28 images in [0, 1]."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 32, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(64 * 7 * 7, 1024),
            nn.ReLU(),
            nn.Linear(1024, 10),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images.clamp(0, 1))


class PreActBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != outputs:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))

    def forward(self, features: Tensor) -> Tensor:
        residual = self.conv1(self.bn1(features).relu())
        residual = self.conv2(self.bn2(residual).relu())
        return residual + self.shortcut(features)


class PreActResNet(nn.Module):
    """A CIFAR-10 network for images in [0, 1]. The defaults give PreAct ResNet-18."""

    mean: Tensor
    std: Tensor

    def __init__(self, widths: Sequence[int] = (64, 128, 256, 512), blocks: int = 2) -> None:
        super().__init__()
        for name, values in (("mean", CIFAR10_MEAN), ("std", CIFAR10_STD)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)
        self.conv1 = nn.Conv2d(3, widths[0], 3, padding=1, bias=False)
        self.stages = [f"layer{number + 1}" for number in range(len(widths))]
        for number, width in enumerate(widths):
            first = PreActBlock(widths[max(number - 1, 0)], width, stride=2 if number else 1)
            rest = (PreActBlock(width, width, stride=1) for _ in range(blocks - 1))
            self.add_module(self.stages[number], nn.Sequential(first, *rest))
        self.bn = nn.BatchNorm2d(widths[-1])
        self.linear = nn.Linear(widths[-1], 10)

    def forward(self, images: Tensor) -> Tensor:
        features = self.conv1((images - self.mean) / self.std)
        for stage in self.stages:
            features = self.get_submodule(stage)(features)
        return self.linear(self.bn(features).relu().mean(dim=(2, 3)))
