"""The steps of chains that anneal from a mixture of tilts to a target."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.problem import Problem, Scores
from ..model.state import Scratch, Timeline
from ..ops.random import advance
from ..ops.tiles import per_tile
from .tilts import Mixture

PERSISTENCE = 0.8  # the share of the momentum that carries over to the next step
QUARTER_TURN = math.pi / 2  # at this step size, with no force, a move is an independent draw
TARGET_ACCEPTANCE = 0.7
SCHEDULE_POWER = 1.5  # beta is the share of the steps done, to this power
# On real networks, the step that keeps the acceptance steady is STEP_SCALE * roughness^STEP_POWER.
STEP_SCALE, STEP_POWER, LEAST_ROUGHNESS = 1.3, -0.8, 0.5


class Tuning:
    """Raises beta over the first half of the steps, and corrects `roughness` in place."""

    def __init__(self, pilot: "TiltedHmc", roughness: Tensor, steps: int) -> None:
        self.pilot, self.roughness, self.timeline = pilot, roughness, Timeline(roughness.device)
        # The first move is always accepted, so it says nothing.
        rows = [
            (min(1.0, 2 * (step + 1) / steps), 1.5 / math.sqrt(step + 2) if step else 0.0)
            for step in range(steps)
        ]
        self.schedule = roughness.new_tensor(rows, dtype=torch.float64)
        self.now = self.schedule.new_zeros(2)

    def step(self) -> None:
        beta, rate = self.timeline.read(self.schedule, self.now)
        self.pilot.step(beta, self.roughness)
        error = self.pilot.acceptance_chance().neg_().add_(TARGET_ACCEPTANCE)
        self.roughness.mul_(error.mul_(rate).exp_()).clamp_min_(LEAST_ROUGHNESS)
        self.timeline.tick()


class Annealing:
    """Takes chains from beta = 0 to 1, and adds up their (B, K) estimates on the way."""

    def __init__(self, chains: "TiltedHmc", roughness: Tensor, steps: int) -> None:
        self.chains, self.roughness, self.steps = chains, roughness, steps
        self.estimates = torch.zeros_like(chains.state.residual, dtype=torch.float64)
        self.done, self.beta, self.rise = (self.estimates.new_zeros(()) for _ in range(3))

    def step(self) -> None:
        beta, rise = self.beta, self.rise
        torch.neg(beta, out=rise)
        torch.div(self.done.add_(1), self.steps, out=beta).pow_(SCHEDULE_POWER)
        self.chains.step(beta, self.roughness)
        self.estimates.addcmul_(self.chains.state.residual, rise.add_(beta))


class AnnealState(NamedTuple):
    """`anneal_turn` says what each is. The first seven are (B, K, P), and the next seven (B, K)."""

    position: Tensor
    slope: Tensor
    proposal: Tensor
    proposal_momentum: Tensor
    latent: Tensor
    momentum: Tensor
    force: Tensor
    residual: Tensor
    power: Tensor
    persistence: Tensor
    step_size: Tensor
    temperature: Tensor
    next_step_size: Tensor
    next_temperature: Tensor
    accepted: Tensor
    kinetic: Tensor
    energy_change: Tensor
    tilt: Tensor
    counter: Tensor


class TiltedHmc:
    """K chains an example. At beta, a chain's density is its tilt's times exp(beta · q · residual).

    The residual is log-loss - log(mixture's density) / q, so that at beta = 1 the components share
    loss^q out among themselves. It is held above `floor`, or a chain that started where the loss is
    zero would weigh nothing for good; `shortfall` is what that hides.
    """

    def __init__(
        self, problem: Problem, mixture: Mixture, floor: Tensor, q: float, count: int
    ) -> None:
        self.problem, self.mixture, self.q, self.scratch = problem, mixture, q, Scratch()
        turns = torch.arange(count, device=problem.device)
        self.component = component = self.mixture.allot(problem.streams.take(1), turns, count)
        tilt = self.mixture.tilts.take_along_dim(component[..., None], dim=1)
        self.floor, self.shortfall = floor.to(tilt)[:, None], tilt.new_zeros(component.shape)
        self.state = state = AnnealState._make(
            [
                *(torch.zeros_like(tilt) for _ in range(7)),
                *(torch.zeros_like(self.shortfall) for _ in range(7)),
                *(torch.zeros_like(component), per_tile(tilt), per_tile(tilt)),
                *(tilt, problem.streams.take(count)),
            ]
        )
        state.power.fill_(q)
        # From rest at the origin, a quarter turn proposes an exact draw from the tilt.
        state.next_step_size.fill_(QUARTER_TURN)
        self._turn(torch.zeros_like(tilt), torch.full_like(state.residual, math.nan))
        state.residual.fill_(math.nan)
        state.accepted.zero_()

    def step(self, beta: Tensor, roughness: Tensor) -> None:
        """Judges the waiting proposal, and makes the next at `beta`. The first is accepted."""
        state, scratch = self.state, self.scratch
        torch.mul(beta.expand_as(state.residual), self.q, out=state.next_temperature)
        to_step_size(state.next_step_size.copy_(roughness).mul_(beta))
        log_loss, gradient = self.target(self.problem(state.position, scratch, gradient=True))
        density = self.mixture.log_density(state.position, scratch).div_(self.q)
        residual = torch.sub(log_loss, density, out=scratch("residual", state.residual))
        residual.nan_to_num_(-math.inf, math.inf, -math.inf)
        floored = torch.maximum(residual, self.floor, out=scratch("floored", residual))
        before = scratch("before", state.accepted).copy_(state.accepted)
        self._turn(gradient, floored)
        moved = torch.gt(state.accepted, before, out=scratch("moved", before, dtype=torch.bool))
        hidden = floored.sub_(residual).nan_to_num_(0, math.inf)
        torch.where(moved, hidden, self.shortfall, out=self.shortfall)
        state.persistence.fill_(PERSISTENCE)
        self.accept(moved)

    def target(self, found: Scores) -> tuple[Tensor, Tensor]:
        """What takes the place of the log-loss, and its gradient."""
        return found.log_loss, found.gradient

    def accept(self, moved: Tensor) -> None:
        """For a subclass that keeps more about each chain's state."""

    def acceptance_chance(self) -> Tensor:
        """(B, K), of the last proposal judged, in a workspace."""
        change = self.scratch("change", self.shortfall, dtype=torch.float64)
        torch.sum(self.state.energy_change, -1, out=change).neg_().clamp_max_(0).exp_()
        return self.scratch("chance", self.shortfall).copy_(change.nan_to_num_(0))

    def _turn(self, gradient: Tensor, residual: Tensor) -> None:
        state, region = self.state, self.problem.region
        advance(state.counter)
        region.anneal_turn(**state._asdict(), gradient=gradient, proposal_residual=residual)
        state.step_size.copy_(state.next_step_size)
        state.temperature.copy_(state.next_temperature)


def to_step_size(roughness: Tensor) -> None:
    roughness.pow_(STEP_POWER).mul_(STEP_SCALE).clamp_max_(QUARTER_TURN)
