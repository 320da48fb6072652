"""The few numbers that a sampler keeps for each row between two model calls.

A schedule has a row for each of S steps, and a row's counter says which it has reached.
"""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .anneal import Chain
from .normal import dot
from .operator import Operator
from .qnorm import nan_to_lowest
from .random import LOW, advance
from .signature import CountsOut, Edge, PerRow, PerRowOut, Rows, RowsOut, Spec, Sums, WideOut
from .tilt import Fit, tilt_update

# On real networks, the step that keeps the acceptance steady is STEP_SCALE * spread^STEP_POWER.
STEP_SCALE, STEP_POWER = 1.3, -0.8
LEAST_SPREAD, TARGET_ACCEPTANCE = 0.5, 0.7
QUARTER_TURN = math.pi / 2  # at this step size, with no force, a move is an independent draw
SOFTNESS = (
    4  # nats, of a failure's boundary. A sharp one needs short steps; a soft one wastes draws
)

# For each step of a chain: beta, its rise, the rate of tuning, and the momentum's persistence.
Path = Annotated[Tensor, Spec("S 4", torch.float64)]


class FitRecord(NamedTuple):
    average: RowsOut  # of the tilts
    heading: Rows  # the tilts as they began
    recent_squares: WideOut  # a running mean of `step_squares`
    trace: Annotated[Tensor, Spec("S 7 B K", torch.float64, written=True)]
    schedule: Annotated[Tensor, Spec("S 4")]  # the rate, the weight in the average, trust and room
    sums: Sums


class Ledger(NamedTuple):
    """What annealed chains have gathered."""

    estimates: WideOut  # what the steps so far have added
    total: WideOut  # the logsumexp of `last_weight` over the steps
    last_weight: PerRowOut  # what takes an estimate from the chains' own target to the true one
    proposal_weight: PerRowOut
    spread: PerRowOut  # of the log weight. The larger it is, the shorter the steps
    slack: PerRow  # nats of a move's energy error that are charged to the weight, not to the move
    floor: PerRow  # of the residual, or a chain that began at a loss of 0 would weigh nothing
    steepness: PerRow  # the power of a failure's tilt
    counted: CountsOut  # the moves that had been accepted before the last turn


def step_of(counter: Tensor, schedule: Tensor, late: int = 0) -> Tensor:
    return ((counter[..., 2] & LOW) - late) % len(schedule)


@Operator
def record_fit(
    fit: Fit, record: FitRecord, log_loss: PerRow, objective: PerRow, keeps_reach: int
) -> None:
    """Between two `tilt_update`s. A step's trace has its two losses, and the fit's five sums.

    The rate is cut where recent steps were longer than trust × (room + the tilt's length), and is 0
    where the objective is not finite. With `keeps_reach` the tilts keep their reach along their
    heading, and their powers give way: at a fixed power, a tilt on a convex score runs away.
    """
    step, last = (step_of(fit.counter, record.schedule, late) for late in (0, 1))
    sums, losses = torch.stack(fit[-5:]).sum(-1)[None], torch.stack([log_loss, objective])[None]
    record.trace[:, :2].scatter_(0, step.expand_as(losses), losses.double())
    record.trace[:, 2:].scatter_(0, last.expand_as(sums), sums)
    usual, weight, trust, room = record.schedule[step].unbind(-1)
    (steps, tilts), recent = sums[0, 1:3], record.recent_squares
    recent.copy_(((steps + recent) / 2).where((step > 1) & (recent > 0), steps))
    most = trust * (room + tilts.sqrt()) / recent.sqrt()
    fit.rate.copy_((usual * most.where((step > 0) & (most < 1), 1)).where(objective.isfinite(), 0))
    advance(fit.counter)

    record.average.lerp_(fit.tilt, weight[..., None])
    if keeps_reach:
        reach = dot(fit.tilt, record.heading) / dot(record.heading, record.heading)
        growth = reach.nan_to_num(0, 0, 0).clamp(0.5, 2).where(step[..., None] > 0, 1).to(usual)
        fit.tilt.div_(growth)
        fit.power.div_(growth[..., 0])


@Operator
def fit_step(
    fit: Fit,
    record: FitRecord,
    log_loss: PerRow,
    objective: PerRow,
    gradient: Rows,
    lower: Edge,
    upper: Edge,
    keeps_reach: int,
) -> None:
    """A whole step in a box, in one launch."""
    record_fit.twin(fit, record, log_loss, objective, keeps_reach)
    tilt_update.twin(fit, gradient, lower, upper)


@Operator
def mix_densities(
    log_density: PerRowOut,
    by_tile: Annotated[Tensor, Spec("B M K N")],
    log_weights: Annotated[Tensor, Spec("B M")],
) -> None:
    """That of a mixture of M tilts, from each one's over N tiles."""
    log_density.copy_((by_tile.sum(-1) + log_weights[..., None]).logsumexp(1))


@Operator
def anneal_prepare(
    chain: Chain,
    ledger: Ledger,
    path: Path,
    score: PerRow,
    by_tile: Annotated[Tensor, Spec("B M K T", torch.float64)],
    log_weights: Annotated[Tensor, Spec("B M", torch.float64)],
    boundary: float,
) -> None:
    """Before an `anneal_turn`: the next step, and the proposal's residual and weight.

    With a finite `boundary`, a score above it, or NaN, is a failure. The target then rises twice as
    fast as the tilt up to there, and flattens: chains gather there even if the power was wrong.
    """
    beta = path[step_of(chain.counter, path, 1), 0]
    step_size = STEP_SCALE * (ledger.spread * beta.to(score)) ** STEP_POWER
    chain.next_step_size.copy_(step_size.nan_to_num(QUARTER_TURN).clamp_max(QUARTER_TURN))
    chain.next_temperature.copy_(beta * chain.power)
    level, log_density, floor = score, torch.empty_like(ledger.total), ledger.floor
    if boundary < math.inf:
        behind = ledger.steepness * (boundary - score) / SOFTNESS
        behind = behind.nan_to_num(-1e30).clamp(-1e30, 1e30)
        level = -2 * SOFTNESS * softplus(behind, threshold=40)
        chain.pull.copy_(2 * ledger.steepness * behind.sigmoid())
    mix_densities.twin(log_density, by_tile, log_weights)
    residual = nan_to_lowest(level - log_density / chain.power).to(floor)
    chain.proposal_residual.copy_(floor.fmax(residual))
    ledger.proposal_weight.copy_((residual - floor).where(floor > residual, 0))
    if boundary < math.inf:
        ledger.proposal_weight.copy_(level.neg().masked_fill(score <= boundary, -math.inf))


@Operator
def anneal_settle(chain: Chain, ledger: Ledger, path: Path) -> None:
    """After an `anneal_turn`: adds to the estimates, corrects the spread, and moves on.

    Weights stay unbiased if they pay for each accepted move's error, cut to ± `slack`. A chain's
    first move comes from nowhere, with an error of -inf, and is free.
    """
    _, rise, tuning_rate, persistence = path[step_of(chain.counter, path, 1)].unbind(-1)
    has_moved, change = chain.accepted > ledger.counted, chain.energy_change.sum(-1)
    ledger.counted.copy_(chain.accepted)
    ledger.last_weight.copy_(ledger.proposal_weight.where(has_moved, ledger.last_weight))
    ledger.total.copy_(ledger.total.logaddexp(ledger.last_weight))
    slack = ledger.slack.double()
    charge = (change + slack).clamp(-slack, slack) / chain.power
    ledger.estimates.sub_(charge.where(has_moved & (change + slack > -math.inf), 0))
    ledger.estimates.add_((rise * chain.residual).where(rise != 0, 0))
    chain.kinetic[..., 0] += slack
    chance = (-change).exp().nan_to_num(0).clamp_max(1)
    corrected = ledger.spread * (tuning_rate * (TARGET_ACCEPTANCE - chance)).exp()
    corrected = corrected.where(corrected > LEAST_SPREAD, LEAST_SPREAD)
    ledger.spread.copy_(corrected.where(tuning_rate != 0, ledger.spread))
    chain.step_size.copy_(chain.next_step_size)
    chain.temperature.copy_(chain.next_temperature)
    chain.persistence.copy_(persistence)
    advance(chain.counter)
