"""Fitting tilts to loss^q by stochastic natural-gradient steps."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..ops.qnorm import nan_to_lowest
from ..ops.random import advance
from ..ops.tiles import per_tile
from ..ops.tilt import tilt_update
from ..perturbations.box import Box
from ..target.target import Target


class Progress(NamedTuple):
    """Two (B, K) guesses at the log Z_q that each tilt would give."""

    residual: Tensor  # log-loss - log-density / q at the draw; its mean is a lower bound
    forecast: Tensor  # for the tilt after the step, if the model were linear


class TiltFit:
    """K tilts an example, each with a draw from it. A step costs K passes."""

    def __init__(
        self,
        target: Target,
        box: Box,
        q: float,
        tilt: Tensor,
        position: Tensor,
        counter: Tensor,
        age: int = 0,
    ) -> None:
        self.target, self.box, self.q, self.age = target, box, q, age
        self.tilt, self.position, self.counter = tilt, position, counter
        self.power = tilt.new_full(tilt.shape[:2], q)
        self.sums = per_tile(tilt).expand(5, -1, -1, -1).clone()

    def step(self, rivals: Tensor | None = None) -> Progress:
        """Fits the loss itself, or for each row the loss against the class in `rivals`."""
        found = self.target.with_gradient(self.position, rivals)
        # A rate that falls slowly keeps the tilt restless enough to leave poor local peaks.
        rate = found.objective.isfinite().to(self.power) * (10 / (self.age + 15))
        self.age += 1
        advance(self.counter)
        log_density, step_squares, tilt_squares, gain, divergence = self.sums
        tilt_update(
            self.box.backend,
            self.tilt,
            self.position,
            log_density,
            step_squares,
            tilt_squares,
            gain,
            divergence,
            found.gradient,
            self.box.lower,
            self.box.upper,
            self.power,
            rate,
            self.counter,
        )
        log_density, _, _, gain, divergence = self.sums.sum(-1) / self.q
        if rivals is None or self.target.boundary.loss.is_plain:
            forecast = extrapolate(found.objective.double(), gain)
        else:  # the margin against a class says nothing sure about another kind of loss
            forecast = extrapolate(found.log_loss.double(), gain * (rivals < 0))
        return Progress(nan_to_lowest(found.log_loss - log_density), forecast - divergence)


def margin_of(log_loss: Tensor) -> tuple[Tensor, Tensor]:
    """The margin whose softplus is this loss, and the log-loss's slope in it."""
    loss = log_loss.exp().clamp_min(1e-20)
    error_rate = -(-loss).expm1()
    return torch.where(log_loss < -40, log_loss, loss + error_rate.log()), error_rate / loss


def extrapolate(log_loss: Tensor, gain: Tensor) -> Tensor:
    """The log-loss after a first-order gain, given that it is the margin that is nearly linear."""
    margin, slope = margin_of(log_loss)
    margin = margin + gain / slope
    moved = torch.where(margin < -40, margin, softplus(margin).log())
    return torch.where(log_loss == math.inf, log_loss, nan_to_lowest(moved))
