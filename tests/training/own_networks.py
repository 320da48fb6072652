"""What a user's module would hold."""

import numpy as np
import torch
from torch import nn


def small():
    """Its dropout, BatchNorm and NumPy draw all have to be repeated by a resumed run."""
    network = nn.Sequential(
        nn.Flatten(), nn.Linear(48, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2)
    )
    network[1].bias.data += np.random.rand()
    return network.append(nn.LazyLinear(3))


def with_transform():
    def transform(picture):
        return (torch.tensor(np.array(picture)).permute(2, 0, 1) / 255 - 0.5) / 0.2

    return small(), transform


def plain():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 3))


def with_softmax():
    return plain().append(nn.Softmax(1))


def one_answer():
    network = plain()
    network[1].bias.data[0] = 100
    return network


def in_bfloat16():
    return plain().bfloat16()


def dead():
    network = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 1))
    network[0].bias.data.fill_(-100)
    return network


def with_extras():
    """A mask of -inf, and a weight that is never used."""
    network = small()
    network.register_buffer("mask", torch.tensor(-torch.inf))
    network.spare = nn.Parameter(torch.ones(1))
    return network


def with_resting_norm():
    network = small()
    network[2].eval()
    return network


def pretrained():
    return small().eval()


def pretrained_with_fixed_norm():
    network = pretrained()
    network[2].requires_grad_(False)
    return network


def line():
    return nn.Linear(2, 1)


def squared_error(outputs, y):
    return (outputs[:, 0] - y).square()


def hinge(outputs, y):
    return nn.functional.multi_margin_loss(outputs, y, reduction="none")


def frozen():
    return nn.Flatten()


def without_input_gradient():
    network = plain()
    network.register_forward_pre_hook(lambda module, inputs: inputs[0].detach())
    return network
