"""Counting the cost of an estimator from outside it."""

from torch import nn


class PassCounter(nn.Module):
    """Counts passes over all examples from outside: a half forward, and a half backward."""

    def __init__(self, model):
        super().__init__()
        self.model, self.passes, self.largest_batch = model, 0.0, 0

    def count(self, tensor):
        self.passes += len(tensor) / 2
        self.largest_batch = max(self.largest_batch, len(tensor))

    def forward(self, x):
        self.count(x)
        if x.requires_grad:
            x.register_hook(self.count)
        return self.model(x)
