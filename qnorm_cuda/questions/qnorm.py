"""Z_q = E[loss^q]^(1/q), and its limit as q grows: the worst case."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..model.problem import Problem, Scores
from ..ops.qnorm import RunningQNorm
from .question import Block, Outcome, Question

FEW_DRAWS = 5  # below this many effective draws, the standard error means little


@dataclass(frozen=True)
class QNorm(Question):
    """Estimates are of log Z_q, and their q-th powers are unbiased.

    Attributes:
        temperature: It is q: samplers are drawn to the perturbation's density times loss^q. The
            questions of a call are answered from the mildest up, so that each can use the last.
        is_mean: Whether the answer is a weighted mean over draws. If not, it is the most extreme
            that any pass met, and a method spends its passes on the search alone.
    """

    temperature: float

    is_mean: ClassVar[bool] = True

    def residual(self, log_loss: Tensor, log_density: Tensor) -> Tensor:
        """What one draw from a proposal of this density estimates the answer's log to be."""
        return log_loss - log_density / self.temperature

    def replicates(self, problem: Problem, blocks: Iterable[Block]) -> Tensor:
        """(B, replicates) independent estimates, in constant memory."""
        sums = None
        for block in blocks:
            residual = self.residual(*block).flatten(0, 1)
            sums = sums or RunningQNorm(
                problem.backend, len(residual), [self.temperature], problem.device
            )
            sums.add(residual)
        assert sums
        return sums.log_value.view(len(problem), -1)

    def weigh(self, problem: Problem, blocks: Iterable[Block]) -> Outcome:
        return self.pool(problem, self.replicates(problem, blocks))

    def pool(self, problem: Problem, replicates: Tensor) -> Outcome:
        """The answer and its standard error, from (B, n) independent estimates."""
        return Outcome(*jackknife(replicates, self.temperature))

    @staticmethod
    def tally(problem: Problem, questions: Sequence["QNorm"], draws: int) -> "PowerSums":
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


def jackknife(replicates: Tensor, q: float) -> tuple[Tensor, Tensor]:
    """log Z_q and its standard error from (B, n) estimates of it.

    Unlike the usual formula, a jackknife keeps growing with the spread when one replicate carries
    all the weight.
    """
    count = replicates.shape[1]
    peak = replicates.amax(1, keepdim=True)
    log_weights = (q * (replicates - peak)).where(replicates != peak, 0)
    log_value = peak[:, 0] + (log_weights.logsumexp(1) - math.log(count)) / q
    itself = torch.eye(count, dtype=torch.bool, device=replicates.device)
    without = log_weights[:, None].masked_fill(itself, -math.inf).logsumexp(2) / q
    stderr = (without.var(1, correction=0) * (count - 1)).sqrt()
    return log_value, stderr.nan_to_num(math.inf, math.inf)


class PowerSums:
    """The sums of loss^q over plain draws, and those at 2q, which give their variance."""

    def __init__(self, problem: Problem, powers: tuple[float, ...]) -> None:
        self.powers, self.dtype, both = powers, problem.x.dtype, [*powers, *(2 * q for q in powers)]
        self.norms = RunningQNorm(problem.backend, len(problem), both, problem.device)

    def add(self, scores: Scores) -> None:
        self.norms.add(scores.log_loss)

    def outcomes(self, draws: int) -> list[Outcome]:
        found, mass, log_values = [], self.norms.mass, self.norms.log_value
        for column, q in enumerate(self.powers):
            effective = mass[:, column].square() / mass[:, column + len(self.powers)]
            # Draws whose loss was always 0 say nothing of how far above 0 its mean is.
            effective = effective.masked_fill(log_values[:, column] == -math.inf, 0)
            flags = {"few_draws": (effective < FEW_DRAWS) & (q < math.inf)}
            stderr = (
                relative_error(effective, draws) / q
                if q < math.inf
                else torch.zeros_like(effective)
            )
            diagnostics = {"effective_draws": effective.to(self.dtype)}
            found.append(Outcome(log_values[:, column], stderr, flags, diagnostics))
        return found


def relative_error(effective: Tensor, draws: int) -> Tensor:
    """The standard error of a mean of weights over that mean, from their effective number."""
    if draws == 1:
        return torch.full_like(effective, math.inf)
    return ((draws / effective - 1).clamp_min(0) / (draws - 1)).sqrt()
