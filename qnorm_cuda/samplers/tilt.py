"""Fitting tilts to loss^q by stochastic natural-gradient steps."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..ops.qnorm import nan_to_lowest
from ..ops.random import advance
from ..ops.tiles import per_tile
from ..ops.tilt import tilt_update
from ..perturbations.box import Box
from ..target.state import Scratch, Timeline
from ..target.target import Target


class TiltFit:
    """K tilts an example, each with a draw from it, fitted in place. A step costs K passes.

    It fits the loss itself, or for each row the loss against the class in `rivals`. `average`
    is the mean tilt over the second half, which has less of the steps' noise than the last has.
    """

    def __init__(
        self,
        target: Target,
        box: Box,
        tilt: Tensor,
        position: Tensor,
        counter: Tensor,
        rivals: Tensor | None = None,
    ) -> None:
        self.target, self.box, self.rivals, self.scratch = target, box, rivals, Scratch()
        self.tilt, self.position, self.counter = tilt, position, counter
        self.evaluate = target.evaluator(tilt.shape[1], differentiate=True, rivals=rivals)
        self.average = torch.zeros_like(tilt) if rivals is None else None
        self.sums = per_tile(tilt).expand(5, -1, -1, -1).clone()

    def run(self, q: float, steps: int, age: int) -> None:
        """`age` is how many steps the tilts count as having had."""
        tilt, rows = self.tilt, self.tilt.shape[:2]
        # A rate that falls slowly keeps the tilt restless enough to leave poor local peaks.
        rates = [(10 / (age + k + 15), 1 / max(1, k + 1 - steps // 2)) for k in range(steps)]
        self._power, self._rates = tilt.new_full(rows, q), tilt.new_tensor(rates)
        self._log_losses, self._objectives = (tilt.new_zeros(steps, *rows) for _ in range(2))
        self._sums, self._timeline = self.sums.new_zeros(steps, 5, *rows), Timeline(tilt.device)
        self.target.repeat(TiltFit._step, self, steps)
        self._sums /= q

    def residuals(self) -> Tensor:
        """(steps, B, K) log-loss - log-density / q at each draw. Its mean is below log Z_q."""
        return nan_to_lowest(self._log_losses - self._sums[:, 0])

    def forecasts(self) -> Tensor:
        """(steps, B, K) log Z_q from the tilt after each step, if the model were linear."""
        *_, gain, divergence = self._sums.unbind(1)
        if self.rivals is None or self.target.boundary.loss.is_plain:
            return extrapolate(self._objectives.double(), gain) - divergence
        # The margin against a class says nothing sure about another kind of loss.
        return extrapolate(self._log_losses.double(), gain * (self.rivals < 0)) - divergence

    def _step(self) -> None:
        found, timeline, scratch = self.evaluate(self.position), self._timeline, self.scratch
        rate, weight = timeline.read(self._rates, scratch("now", self._rates[0]))
        # A row whose loss is not finite learns nothing.
        rates = torch.mul(found.objective, 0, out=scratch("rates", self._power)).add_(rate)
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
            self._power,
            rates.nan_to_num_(0),
            self.counter,
        )
        if self.average is not None:
            self.average.lerp_(self.tilt, weight)
        timeline.write(self._log_losses, found.log_loss)
        timeline.write(self._objectives, found.objective)
        timeline.write(self._sums, torch.sum(self.sums, -1, out=scratch("sums", self._sums[0])))
        timeline.tick()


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
