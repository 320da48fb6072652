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


def line():
    return nn.Linear(2, 1)


def squared_error(outputs, y):
    return (outputs[:, 0] - y).square()


def frozen():
    return nn.Flatten()
