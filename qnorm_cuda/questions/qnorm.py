"""Z_q = E[loss^q]^(1/q), and its limit as q grows: the worst case."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..model.problem import Problem, Scores
from ..ops.qnorm import RunningQNorm, jackknife_replicates
from .question import Block, Outcome, Question

FEW_DRAWS = 5  # below this many effective draws, the standard error means little


@dataclass(frozen=True)
class QNorm(Question):
    """Estimates are of log Z_q, and their q-th powers are unbiased."""

    temperature: float  # it is q: samplers are drawn to the perturbation's density times loss^q

    # Whether the answer is a weighted mean over draws. If not, it is the most extreme that any pass
    # met, and a method spends its passes on the search alone.
    is_mean: ClassVar[bool] = True

    def residual(self, log_loss: Tensor, log_density: Tensor) -> Tensor:
        """What one draw from a proposal of this density estimates the answer's log to be."""
        return log_loss.sub(log_density, alpha=1 / self.temperature)

    def replicates(self, problem: Problem, blocks: Iterable[Block]) -> Tensor:
        """(B, replicates) independent estimates, in constant memory."""
        sums, draws = None, 0
        for block in blocks:
            residual = self.residual(*block).flatten(0, 1)
            sums = sums or RunningQNorm(
                problem.backend, len(residual), [self.temperature], problem.device
            )
            sums.add(residual)
            draws += residual.shape[1]
        assert sums
        return sums.log_value(draws).view(len(problem), -1)

    def weigh(self, problem: Problem, blocks: Iterable[Block]) -> Outcome:
        return self.pool(problem, self.replicates(problem, blocks))

    def pool(self, problem: Problem, replicates: Tensor) -> Outcome:
        """The answer and its standard error, from (B, n) independent estimates."""
        pooled, q = replicates.new_empty(2, len(replicates)), float(self.temperature)
        jackknife_replicates(problem.backend, replicates.contiguous(), pooled, q)
        return Outcome(*pooled)

    def tally(self, problem: Problem, questions: Sequence["QNorm"], draws: int) -> "PowerSums":
        return PowerSums(problem, tuple(question.temperature for question in questions))


@dataclass(frozen=True)
class WorstCase(QNorm):
    """The largest loss that any pass meets."""

    temperature: float = math.inf

    is_mean = False

    def pool(self, problem: Problem, replicates: Tensor | None = None) -> Outcome:
        return Outcome(problem.worst.log_loss.clone(), torch.zeros_like(problem.worst.log_loss))


def q_norm(q: float) -> QNorm:
    return QNorm(q) if q < math.inf else WorstCase()


class PowerSums:
    """The sums of loss^q over plain draws, and those at 2q, which give their variance."""

    def __init__(self, problem: Problem, powers: tuple[float, ...]) -> None:
        self.powers, self.dtype, both = powers, problem.x.dtype, [*powers, *(2 * q for q in powers)]
        self.norms = RunningQNorm(problem.backend, len(problem), both, problem.device)

    def add(self, scores: Scores) -> None:
        self.norms.add(scores.log_loss)

    def outcomes(self, draws: int) -> list[Outcome]:
        found, mass, log_values = [], self.norms.mass, self.norms.log_value(draws)
        for column, q in enumerate(self.powers):
            effective = mass[:, column].square() / mass[:, column + len(self.powers)]
            # Draws whose loss was always 0 say nothing of how far above 0 its mean is.
            effective = effective.masked_fill(log_values[:, column] == -math.inf, 0)
            flags = {"few_draws": (effective < FEW_DRAWS) & (q < math.inf)}
            stderr = relative_error(effective, draws) / q if q < math.inf else mass[:, 0] * 0
            diagnostics = {"effective_draws": effective.to(self.dtype)}
            found.append(Outcome(log_values[:, column], stderr, flags, diagnostics))
        return found


def relative_error(effective: Tensor, draws: int) -> Tensor:
    """The standard error of a mean of weights over that mean, from their effective number."""
    if draws == 1:
        return torch.full_like(effective, math.inf)
    return ((draws / effective - 1).clamp_min(0) / (draws - 1)).sqrt()
