"""The few numbers that a sampler keeps for each row between two model calls.

A schedule has a row for each of S steps, and a row's counter says which it has reached. Sums over
a row's coordinates arrive by tile, N of them.
"""

import math
from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .operator import Operator
from .qnorm import nan_to_lowest
from .random import LOW, advance
from .signature import Counters, CountsOut, PerRow, PerRowOut, Spec

# On real networks, the step that keeps the acceptance steady is STEP_SCALE * spread^STEP_POWER.
STEP_SCALE, STEP_POWER = 1.3, -0.8
LEAST_SPREAD, TARGET_ACCEPTANCE = 0.5, 0.7
QUARTER_TURN = math.pi / 2  # at this step size, with no force, a move is an independent draw

CountersOut = Annotated[Tensor, Spec("B K 3", torch.int64, written=True)]
WideOut = Annotated[Tensor, Spec("B K", torch.float64, written=True)]
Densities = Annotated[Tensor, Spec("B M K N", torch.float64)]
LogWeights = Annotated[Tensor, Spec("B M", torch.float64)]
# For each step of a chain: beta, its rise, the rate of tuning, and the momentum's persistence.
Path = Annotated[Tensor, Spec("S 4", torch.float64)]


def step_of(counter: Tensor, schedule: Tensor, late: int = 0) -> Tensor:
    return ((counter[..., 2] & LOW) - late) % len(schedule)


def mixture_at(by_tile: Tensor, log_weights: Tensor) -> Tensor:
    return (by_tile.sum(-1) + log_weights[..., None]).logsumexp(1)


@Operator
def record_fit(
    rate: PerRowOut,
    weight: PerRowOut,
    step_squares: WideOut,
    loss_trace: Annotated[Tensor, Spec("S 2 B K", written=True)],
    sum_trace: Annotated[Tensor, Spec("S 5 B K", torch.float64, written=True)],
    counter: CountersOut,
    log_loss: PerRow,
    objective: PerRow,
    by_tile: Annotated[Tensor, Spec("5 B K N", torch.float64)],
    schedule: Annotated[Tensor, Spec("S 4")],
) -> None:
    """Before a `tilt_update`: files this step's losses and the last one's sums, and moves on.

    It sets the step's rate and its weight in an average. The rate is cut where recent steps, whose
    running mean square is `step_squares`, were longer than trust × (room + the tilt's length). A
    row whose objective is not finite gets a rate of 0, so that it learns nothing.
    """
    step, last = step_of(counter, schedule), step_of(counter, schedule, 1)
    sums, losses = by_tile.sum(-1)[None], torch.stack([log_loss, objective])[None]
    sum_trace.scatter_(0, last.expand_as(sums), sums)
    loss_trace.scatter_(0, step.expand_as(losses), losses)
    usual, share, trust, room = schedule[step].unbind(-1)
    steps, tilts = sums[0, 1:3]
    step_squares.copy_(((steps + step_squares) / 2).where(step_squares > 0, steps))
    most = trust * (room + tilts.sqrt()) / step_squares.sqrt()
    rate.copy_((usual * most.where(most < 1, 1)).where(objective.isfinite(), 0))
    weight.copy_(share)
    advance(counter)


@Operator
def weigh_draws(
    kept: PerRowOut,
    log_density: WideOut,
    log_loss: PerRow,
    by_tile: Densities,
    log_weights: LogWeights,
) -> None:
    """Keeps the draws' log-losses, beside their log-density under a mixture of M tilts."""
    kept.copy_(log_loss)
    log_density.copy_(mixture_at(by_tile, log_weights))


@Operator
def anneal_prepare(
    proposal_residual: PerRowOut,
    proposal_weight: PerRowOut,
    next_step_size: PerRowOut,
    next_temperature: PerRowOut,
    log_loss: PerRow,
    floor: PerRow,
    spread: PerRow,
    power: PerRow,
    by_tile: Densities,
    log_weights: LogWeights,
    path: Path,
    counter: Counters,
) -> None:
    """Before an `anneal_turn`: the proposal's residual, held above `floor`, and the next step.

    `proposal_weight` is what the floor added, negated.
    """
    beta = path[step_of(counter, path, 1), 0]
    step_size = STEP_SCALE * (spread * beta.to(spread)) ** STEP_POWER
    next_step_size.copy_(step_size.nan_to_num(QUARTER_TURN).clamp_max(QUARTER_TURN))
    next_temperature.copy_(beta * power)
    residual = nan_to_lowest(log_loss - mixture_at(by_tile, log_weights) / power).to(floor)
    proposal_residual.copy_(floor.fmax(residual))
    proposal_weight.copy_((residual - floor).where(floor > residual, 0))


@Operator
def anneal_settle(
    last_weight: PerRowOut,
    estimates: WideOut,
    spread: PerRowOut,
    step_size: PerRowOut,
    temperature: PerRowOut,
    persistence: PerRowOut,
    counted: CountsOut,
    counter: CountersOut,
    kinetic: Annotated[Tensor, Spec("B K N", torch.float64, written=True)],
    accepted: Annotated[Tensor, Spec("B K", torch.int64)],
    slack: PerRow,
    power: PerRow,
    proposal_weight: PerRow,
    residual: PerRow,
    next_step_size: PerRow,
    next_temperature: PerRow,
    energy_change: Annotated[Tensor, Spec("B K N", torch.float64)],
    path: Path,
) -> None:
    """After an `anneal_turn`: adds to the estimates, corrects the spread, and moves on.

    `counted` is `accepted` as it was before the turn. The next move may err by `slack` nats before
    that counts against it. Weights stay unbiased if they pay for each accepted move's error, cut to
    ± `slack`. A chain's first move comes from nowhere, with an error of -inf, and is free.
    """
    _, rise, tuning_rate, kept = path[step_of(counter, path, 1)].unbind(-1)
    last_weight.copy_(proposal_weight.where(accepted > counted, last_weight))
    most = slack.double()
    error = energy_change.sum(-1) + most
    is_charged = (accepted > counted) & (error > -math.inf)
    estimates.sub_((error.maximum(-most).minimum(most) / power).where(is_charged, 0))
    kinetic[..., 0] += most
    counted.copy_(accepted)
    estimates.add_((rise * residual).where(rise != 0, 0))
    chance = (-energy_change.sum(-1)).exp().nan_to_num(0).clamp_max(1)
    corrected = spread * (tuning_rate * (TARGET_ACCEPTANCE - chance)).exp()
    corrected = corrected.where(corrected > LEAST_SPREAD, LEAST_SPREAD)
    spread.copy_(corrected.where(tuning_rate != 0, spread))
    step_size.copy_(next_step_size)
    temperature.copy_(next_temperature)
    persistence.copy_(kept)
    advance(counter)


@Operator
def soften_failure(
    potential: PerRowOut,
    pull: PerRowOut,
    to_failure: PerRowOut,
    score: PerRow,
    boundary: PerRow,
    power: PerRow,
    softness: int,
) -> None:
    """A log-density that rises at twice `power` up to the boundary, and then flattens.

    `pull` is its slope in the score, and `to_failure` the log-weight from it to the failure itself.
    A NaN score is a failure.
    """
    gap = boundary - score
    behind = (power * gap / softness).nan_to_num(-1e30).clamp(-1e30, 1e30)
    potential.copy_(-2 * softness * softplus(behind, threshold=40))
    pull.copy_(2 * power * behind.sigmoid())
    to_failure.copy_(potential.neg().masked_fill(gap >= 0, -math.inf))
