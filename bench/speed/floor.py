"""The floor of an estimator: the same calls of the model, and nothing else."""

import time
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .timing import Stopwatch, Times, Work, seconds

STRETCH = 0.2  # seconds: too short for the machine's speed to drift, and long enough to warm up


class Call(NamedTuple):
    shape: torch.Size
    differentiated: bool  # in the input, or in the weights if `training`
    training: bool


class BesideItsFloor(Times):
    """Times `work`, pausing it after each stretch to time the same calls of the model alone."""

    def __init__(self, model: nn.Module, work: Work, device: torch.device) -> None:
        super().__init__()
        self.floor = Times()
        self._model, self._work, self._device = model, work, device
        self._inputs: dict[torch.Size, Tensor] = {}
        self._calls: list[Call] = []

    def lap(self) -> None:
        self.laps.append(0)
        self.floor.laps.append(0)
        self._resume()
        try:
            self._work()
            self._catch_up()
        finally:
            self._hook.remove()

    def _resume(self) -> None:
        self._hook = self._model.register_forward_pre_hook(self._note)
        self._watch, self._due = Stopwatch(self._device), time.perf_counter() + STRETCH

    def _note(self, model: nn.Module, arguments: tuple[Tensor]) -> None:
        if time.perf_counter() > self._due and not model.training:
            self._catch_up()
        (x,) = arguments
        if x.shape not in self._inputs:
            self._inputs[x.shape] = x.detach().clone()
        self._calls.append(Call(x.shape, torch.is_grad_enabled(), model.training))

    def _catch_up(self) -> None:
        self.laps[-1] += self._watch.read()
        self._hook.remove()
        mode = self._model.training
        self.floor.laps[-1] += seconds(self._repeat_calls, self._device)
        self._model.train(mode)
        self._calls.clear()
        self._resume()

    def _repeat_calls(self) -> None:
        for shape, differentiated, training in self._calls:
            if self._model.training != training:
                self._model.train(training)
            x = self._inputs[shape].detach().requires_grad_(differentiated and not training)
            with torch.set_grad_enabled(differentiated):
                logits = self._model(x)
            if differentiated:
                wanted = list(self._model.parameters()) if training else [x]
                torch.autograd.grad(logits, wanted, torch.ones_like(logits))
