"""The floor of an estimator: the same calls of the model, and nothing else.

A shared machine's speed can swing by a quarter within a second. So work is paused every few model
calls, for the floor to come as far, and it is their ratio that counts.
"""

import contextlib
import functools
import math
import time
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .timing import Stopwatch, Times, Work, seconds

STRETCH = {"cpu": 0.05, "cuda": math.inf}  # seconds between pauses, which would stall a GPU


class Call(NamedTuple):
    x: Tensor
    differentiated: bool  # in the input, or in the weights if `training`
    training: bool


@contextlib.contextmanager
def before_each_call(model: nn.Module, hook):
    handle = model.register_forward_pre_hook(lambda module, arguments: hook(*arguments))
    try:
        yield
    finally:
        handle.remove()


class Recording:
    """Runs `work` once, and keeps its result and its calls of the model."""

    def __init__(self, model: nn.Module, work: Work) -> None:
        self.model, self.work, self.calls, inputs = model, work, [], {}

        def note(x):
            """A `detach` here would look like a cut gradient, and make the model's check longer."""
            at, is_training = len(self.calls), model.training and torch.is_grad_enabled()
            self.calls.append(Call(inputs.setdefault(x.shape, x), is_training, model.training))
            if x.requires_grad:  # not every such forward gets a backward
                x.register_hook(lambda gradient: had_backward(at))

        def had_backward(at):
            self.calls[at] = self.calls[at]._replace(differentiated=True)

        with before_each_call(model, note):
            self.result = work()

    def least_seconds(self, device: torch.device) -> float:
        """The floor with no time for launches: on a GPU, each call is replayed as a graph."""
        kinds = [(call.x.shape, *call[1:]) for call in self.calls]
        total = 0.0
        for kind, count in Counter(kinds).items():
            at = kinds.index(kind)
            call = functools.partial(self.repeat, slice(at, at + 1))
            call()
            if device.type == "cuda":
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    call()
                (call := graph.replay)()
            total += count * seconds(call, device, repeats=min(count, 5))
        return total

    def repeat(self, calls: slice) -> None:
        for x, differentiated, training in self.calls[calls]:
            if self.model.training != training:
                self.model.train(training)
            leaf = x.detach().requires_grad_(differentiated and not training)
            with torch.set_grad_enabled(differentiated):
                logits = self.model(leaf)
            if differentiated:
                wanted = list(self.model.parameters()) if training else [leaf]
                torch.autograd.grad(logits, wanted, torch.ones_like(logits))


class BesideFloor(Times):
    """Times one recording's work beside the floor of another, or its own."""

    def __init__(self, timed: Recording, floor_of: Recording, device: torch.device) -> None:
        super().__init__()
        self.floor = Times()
        self._timed, self._floor_of, self._device = timed, floor_of, device

    def lap(self) -> None:
        self.laps.append(0)
        self.floor.laps.append(0)
        self._made = self._repeated = 0
        self._resume()
        with before_each_call(self._timed.model, self._count):
            self._timed.work()
        self._catch_up(len(self._floor_of.calls))

    def times_as_long_as(self, other: Times) -> float:
        if isinstance(other, BesideFloor):
            return self.times_as_long_as(self.floor) / other.times_as_long_as(other.floor)
        return super().times_as_long_as(other)

    def _resume(self) -> None:
        self._is_paused = False
        self._due = time.perf_counter() + STRETCH[self._device.type]
        self._watch = Stopwatch(self._device)

    def _count(self, x: Tensor) -> None:
        if self._is_paused:  # the floor pays for this hook too
            return
        if time.perf_counter() > self._due:
            self._catch_up(self._made * len(self._floor_of.calls) // len(self._timed.calls))
        self._made += 1

    def _catch_up(self, calls: int) -> None:
        self.laps[-1] += self._watch.read()
        self._is_paused = True
        model, stretch = self._timed.model, slice(self._repeated, calls)
        mode, self._repeated = model.training, calls
        self.floor.laps[-1] += seconds(lambda: self._floor_of.repeat(stretch), self._device)
        if model.training != mode:
            model.train(mode)
        self._resume()
