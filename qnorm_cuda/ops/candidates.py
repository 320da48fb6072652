"""What the search works out about its tilts between two rounds."""

import math
from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .operator import Operator
from .qnorm import nan_to_lowest
from .signature import PerRow, Rows, Spec, WideOut

# Two tilts have met if their squared distance is within the first, so that their draws overlap.
# So have those within as many times the noisier one's noise, if 1 less their cosine is within
# the second.
MEETING, ANGLE = 2, 0.15
LINEAR_BELOW = -40  # here softplus(margin) is exp(margin), to the last bit
NUDGE = 1.1  # of a tilt's scale, to find how its divergence grows
LARGEST_CORRECTION = 3  # the factor by which one Newton step may change a tilt
MOST_NATS = 1000  # a tilt that leans further reaches only chances that round to 0

Products = Annotated[Tensor, Spec("B K K")]


def finite_mean(values: Tensor) -> Tensor:
    """Over the first dimension; -inf where nothing is finite."""
    return values.where(values.isfinite(), math.nan).nanmean(0).nan_to_num(-math.inf)


def extrapolate(log_loss: Tensor, gain: Tensor) -> Tensor:
    """The log-loss after a first-order gain, given that it is the margin that is nearly linear."""
    loss = log_loss.exp().clamp_min(1e-20)
    error_rate = -(-loss).expm1()
    margin = torch.where(log_loss < LINEAR_BELOW, log_loss, loss + error_rate.log())
    margin = margin + gain * loss / error_rate
    return torch.where(margin < LINEAR_BELOW, margin, softplus(margin, threshold=40).log())


@Operator
def summarise_fit(
    power: PerRow,
    trace: Annotated[Tensor, Spec("S 7 B K", torch.float64)],
    summary: Annotated[Tensor, Spec("4 B K", torch.float64, written=True)],
    taken: int,
) -> None:
    """From some of the `taken` steps that `record_fit` traced. What is not finite is left out.

    The summary has the mean log weight that the tilts' next draws would have if the objective were
    linear; the mean log weight of the draws themselves; its standard deviation, from successive
    differences so that a trend does not pass for noise; and the noise left in the average tilt.
    """
    log_loss, objective, log_density, step_squares, _, gain, divergence = trace.unbind(1)
    log_weights = power * log_loss - log_density
    summary[0] = finite_mean(power * extrapolate(objective, gain / power) - divergence)
    summary[1] = finite_mean(log_weights)
    summary[2] = (finite_mean(log_weights.diff(dim=0).square()) / 2).clamp_min(0).sqrt()
    summary[3] = (finite_mean(step_squares) / (1 + taken / 2)).clamp(1e-12, 1e30)


@Operator
def tilt_headings(
    tilts: Rows, both: Annotated[Tensor, Spec("2 B K D", torch.float64, written=True)]
) -> None:
    """The tilts, and their headings: in a box, a steep coordinate moves a draw less and less."""
    both[0], both[1] = tilts, tilts.asinh()


@Operator
def merge_tilts(
    products: Products,
    headings: Products,
    figures: Annotated[Tensor, Spec("7 B K")],
    merged: Annotated[Tensor, Spec("7 B K", written=True)],
    mixing: Annotated[Tensor, Spec("B K K", written=True)],
    homes: Annotated[Tensor, Spec("2 B K", torch.int64, written=True, is_workspace=True)],
) -> None:
    """From the inner products of every two tilts, and of their headings.

    The figures are those of `Candidates`, and come back best first. One that meets a better one
    gets a value and level of -inf, and its finders go to the nearest that is left. `mixing`
    averages those that met by their precision, so that no pass spent on a mode is wasted.
    """
    target, value, level, finders, noise, *others = figures
    lengths, sizes = (each.diagonal(dim1=1, dim2=2) for each in (products, headings))
    squares = (lengths[..., None] + lengths[:, None] - 2 * products) / MEETING
    angle = (1 - headings / (sizes[..., None] * sizes[:, None]).sqrt()) / ANGLE
    apart = (squares / (1 + noise[..., None].maximum(noise[:, None]))).fmax(angle).fmin(squares)
    apart, places = apart.nan_to_num(1e30, 1e30), torch.arange(value.shape[1], device=value.device)
    is_tied = (value[:, None] == value[..., None]) & (places < places[:, None])
    is_gone = ((apart <= 1) & (is_tied | (value[:, None] > value[..., None]))).any(2)
    home = apart.masked_fill(is_gone[:, None], math.inf).argmin(2).where(is_gone, places)
    is_member, is_itself = home[:, None] == places[:, None], places == places[:, None]
    is_used = is_itself | is_member & (apart.mT <= 1) & (value > -math.inf)[:, None]
    precision = (is_used / noise[:, None]).sum(2)
    value, level = (each.masked_fill(is_gone, -math.inf) for each in (nan_to_lowest(value), level))
    order, finders = (
        value.argsort(dim=1, descending=True, stable=True),
        (is_member * finders[:, None]).sum(2),
    )
    figures = torch.stack([target, value, level, finders, 1 / precision, *others])
    merged.copy_(figures.take_along_dim(order[None], dim=2))
    mixing.copy_(
        (is_used / noise[:, None] / precision[..., None]).take_along_dim(order[..., None], dim=1)
    )


def unseen(level: Tensor, finders: Tensor) -> Tensor:
    """(B,): the share of the mass that lies in modes which only one start found.

    That is also about the share in modes which no start found (Good, 1953).
    """
    shares = level.masked_fill(finders == 0, -math.inf).softmax(1)
    return (shares * (finders == 1)).sum(1).nan_to_num(0)


@Operator
def weigh_modes(
    scores: Annotated[Tensor, Spec("B N")],
    figures: Annotated[Tensor, Spec("7 B K", torch.float64)],
    weights: WideOut,
    signs: Annotated[Tensor, Spec("2 B", torch.float64, written=True)],
    q: float,
    least: float,
) -> None:
    """Weights that follow each mode's part of Z_q^q, evened out as far as that is uncertain.

    The first sign is the plain noise's weight, from the `scores` of its draws, and at least
    `least`. The second is the nats by which a mode that no start found may beat the best: if that
    was a lone find, another may be as far above it as it is above the middle one of its target.
    """
    target, _, level, finders, _, spread, _ = figures
    wide = spread[:, :1].nan_to_num(0, 0, 0)
    # Where the plain draws did just as well as a tilt, they get a twentieth of its weight.
    plain = (q * nan_to_lowest(scores).double()).logsumexp(1, True) - math.log(20 * scores.shape[1])
    # A level is a mean log weight, and uneven weights add to the mass.
    masses = torch.cat([level + torch.minimum(wide**2 / 2, wide), plain], dim=1)
    shares = (masses.nan_to_num(-1e300, 1e300, -1e300) / (wide / 4).clamp_min(1)).softmax(1)
    weights.copy_(shares[:, :-1])

    level = nan_to_lowest(level).masked_fill(finders == 0, -math.inf)
    best, place = level.max(1, keepdim=True)
    is_peer = (target == target.gather(1, place)) & (level > -math.inf)
    # A short fit has had about two spreads taken off its level, for luck.
    middle = (level + 2 * spread).where(is_peer, math.nan).nanmedian(1).values
    signs[0] = least + (1 - least) * shares[:, -1]
    signs[1] = unseen(level, finders) * (best[:, 0] - middle)


@Operator
def aim_tilts(
    measured: Annotated[Tensor, Spec("4 B K")],
    aimed: Annotated[Tensor, Spec("4 B K", written=True)],
) -> None:
    """A Newton step on the scale of each tilt, towards the edge of a tail.

    What is measured, in nats, is its divergence; that of the tilt times `NUDGE`; how much further
    it must lean; and its power times its mean score's excess over the edge. `aimed` has the scale,
    Chernoff's bound on the log-chance, the part of that which is proved, and the scale squared.
    """
    divergence, nudged, shortfall, excess = measured
    # Of the log-density, which is also how fast the excess grows with the scale.
    variance = ((nudged - divergence) / ((NUDGE**2 - 1) / 2)).nan_to_num(0).clamp_min(1e-6)
    # Against the walls of a box a tilt gains ever less: this goes from 1 towards 0.
    freedom = (variance / (2 * divergence.nan_to_num(0).clamp_min(1e-30))).clamp(0.1, 1)
    step = (shortfall / variance).nan_to_num(0)
    scale = (1 + (step * freedom).clamp(-0.99, LARGEST_CORRECTION)) ** (1 / freedom)
    scale = scale.clamp(1 / LARGEST_CORRECTION, LARGEST_CORRECTION)
    scale = scale.fmin((MOST_NATS / divergence.clamp_min(1e-30)).sqrt())
    scale = scale.where((variance > 1e-2) | (scale > 1), 1)  # it is already as good as no tilt

    # The rest of the way costs as for a Gaussian, or against a wall as for a gamma distribution.
    reach = (-excess / variance).nan_to_num(0).clamp(-1, 1e15)
    ahead, in_the_open = reach.clamp(0, 0.999), reach * reach / 2
    rest = in_the_open + (1 - freedom) * (-(-ahead).log1p() - ahead - in_the_open).relu()
    bound = excess - divergence + reach * (excess + variance * reach) - variance * rest
    bound = bound.where(bound.isfinite(), -math.inf)
    # One that overshoots has proved no more than its own divergence.
    aimed.copy_(torch.stack([scale, bound.clamp_max(0), bound.fmin(-divergence), scale * scale]))
