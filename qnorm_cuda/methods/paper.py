"""Path sampling exactly as Rice et al. published it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..messages import require_count, require_positive
from ..model.labels import first_true
from ..model.probe import CLEAN_PASSES
from ..model.problem import Problem
from ..model.record import share
from ..model.state import Scratch, Timeline
from ..ops import Backend
from ..questions.qnorm import QNorm
from ..questions.question import Outcome
from .chains import Hmc, PublishedWalk
from .gradient_free import pick_by_loss
from .method import Draws, TrainingMethod
from .pgd import Pgd, ascended_draw

PUBLISHED_RHO = {1: 0.6, 10: 0.6, 100: 0.4, 1000: 0.2}
LEAST_ACCEPTANCE = 0.05


@dataclass(frozen=True)
class Paper(TrainingMethod):
    """The published estimator, for comparison with the paper. It reads low at large q.

    One chain an example records log-loss at `m` evenly spaced temperatures from 0 to q. It claims
    no error bar or bound.

    Attributes:
        m: Samples along the path.
        L: Leapfrog steps (`ps_hmc`) or random-walk moves (`ps_mh`) between two samples.
        rho: Scales the leapfrog step, rho · sigma² / L. By default, as published for the
            nearest q.
        sigma: The momentum's standard deviation.
    """

    m: int = 100
    L: int = 20
    rho: float | None = None
    sigma: float = 0.1

    searches = False

    def __post_init__(self) -> None:
        require_count("m", self.m, 2)
        require_count("L", self.L, 1)
        require_count("m × L", self.m * self.L, 1)
        require_positive("sigma", self.sigma)
        if self.rho is not None:
            require_positive("rho", self.rho)

    def rho_at(self, q: float) -> float:
        return self.rho or PUBLISHED_RHO[min(PUBLISHED_RHO, key=lambda at: abs(math.log(q / at)))]

    def step_size_at(self, q: float) -> float:
        """The kernels have unit mass: dividing the momentum by sigma divides the step too."""
        return self.rho_at(q) * self.sigma / self.L

    def check(self, uses_gradient: bool) -> None:
        if not uses_gradient and self != Paper(self.m, self.L):
            raise ValueError(
                f"rho and sigma belong to ps_hmc and its ball: "
                f"give transforms Paper(m, L), got {self!r}"
            )

    def advice(self) -> dict[str, str]:
        return {"stuck": "accepted almost no moves, so their estimates mean little: lower rho"}

    @property
    def evaluations(self) -> int:
        """For one q. The paper's last transition is never recorded, so it is not made."""
        return 1 + (self.m - 1) * self.L

    def passes(self, questions: int, uses_gradient: bool) -> float:
        return questions * (CLEAN_PASSES + self.evaluations * (1 if uses_gradient else 0.5))

    def run(self, problem: Problem, questions: Sequence[QNorm]) -> list[Outcome]:
        """The chains of all the questions share each model call."""
        if problem.uses_gradient:
            powers = [each.temperature for each in questions if each.is_mean]
            found = self._path(problem, powers).outcomes() if powers else []
            attack = Pgd(self.evaluations - 1)
            return [
                found.pop(0) if each.is_mean else Outcome(attack.run(problem, [each])[0].log_value)
                for each in questions
            ]
        # The paper's adversarial loss is the largest seen on the way to its largest q.
        powers = [each.temperature if each.is_mean else max(PUBLISHED_RHO) for each in questions]
        # No flags: among finitely many transforms, a cold chain is right to stay put.
        return [
            replace(outcome, flags={}) if each.is_mean else Outcome(problem.worst.log_loss.clone())
            for each, outcome in zip(questions, self._path(problem, powers).outcomes(), strict=True)
        ]

    def training_draws(self, problem: Problem, question: QNorm) -> Draws:
        if question.is_mean:
            problem.keep_records()  # to see a loss of 0
            positions = self._path(problem, [question.temperature], keep=True).positions
            assert positions is not None
            points = positions[:, :, 0].transpose(0, 1).contiguous()
            return Draws.unweighted(problem.inputs_at(points))
        if problem.uses_gradient:
            return Draws.unweighted(ascended_draw(problem, self.evaluations - 1))
        return pick_by_loss(problem, question, self.evaluations)

    def training_value(
        self, backend: Backend, question: QNorm, log_loss: Tensor, log_density: Tensor
    ) -> Tensor:
        return log_loss.mean(1).exp()

    def _path(self, problem: Problem, powers: list[float], keep: bool = False) -> "Ladder":
        if problem.uses_gradient:
            chain: Hmc | PublishedWalk = Hmc(problem, list(map(self.step_size_at, powers)), self.L)
        else:
            chain = PublishedWalk(problem, len(powers), self.L)
        refuse_zero_loss(problem)
        ladder = Ladder(chain, powers, self.m, keep)
        problem.repeat(Ladder.step, ladder, 1)
        chain.state.accepted.zero_()  # a move at temperature 0 is always accepted
        problem.repeat(Ladder.step, ladder, self.m - 2)
        refuse_zero_loss(problem)
        return ladder


class Ladder:
    """Raises K chains' temperatures from 0 to their q in even steps, recording them at each.

    It sums their log-losses, and with `keep` also keeps their (samples, B, K, ...) positions.
    """

    def __init__(
        self, chain: Hmc | PublishedWalk, powers: list[float], samples: int, keep: bool
    ) -> None:
        self.chain, self.scratch, self.timeline = chain, Scratch(), Timeline(chain.position.device)
        self.total, self.count = (torch.zeros_like(chain.state.accepted).double() for _ in range(2))
        self.positions = chain.position.new_empty(samples, *chain.position.shape) if keep else None
        numbers = torch.arange(samples, device=self.total.device)[:, None]
        self.rungs = (self.total.new_tensor(powers) * numbers / (samples - 1)).to(
            chain.state.log_loss
        )
        self._record()

    def step(self) -> None:
        rung = self.timeline.read(self.rungs, self.scratch("rung", self.rungs[0]))
        self.chain.next_temperature.copy_(rung)
        self.chain.transition()
        self.chain.state.temperature.copy_(rung)
        self._record()

    def outcomes(self) -> list[Outcome]:
        """The mean of each chain's recorded log-losses."""
        state, moves = self.chain.state, (len(self.rungs) - 2) * self.chain.moves
        log_values = (self.total / self.count).masked_fill(self.count == 0, -math.inf)
        rates = share(state.accepted, moves).to(state.log_loss)
        return [
            Outcome(log_value, None, {"stuck": rate < LEAST_ACCEPTANCE}, {"acceptance": rate})
            for log_value, rate in zip(log_values.T, rates.T, strict=True)
        ]

    def _record(self) -> None:
        log_loss = self.scratch("log-loss", self.total).copy_(self.chain.state.log_loss)
        self.count += torch.eq(log_loss, log_loss, out=self.scratch("is number", self.count))
        self.total += log_loss.nan_to_num_(0, math.inf, -math.inf)
        if self.positions is not None:
            self.timeline.write(self.positions, self.chain.position)
        self.timeline.tick()


def refuse_zero_loss(problem: Problem) -> None:
    if (at := first_true(problem.worst.saw_zero)) is not None:
        raise ValueError(
            f"Paper averages the log of the loss, but the loss of example "
            f"{problem.examples.start + at} is 0 in places: use the default method or mc"
        )
