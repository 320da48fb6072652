"""What an algorithm finds on one batch, and how batches are joined."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..target.target import Target

Named = dict[str, Tensor]


@dataclass
class Outcome:
    """One q's result. Every tensor has shape (B,)."""

    log_value: Tensor
    stderr: Tensor | None = None
    flags: Named = field(default_factory=dict)
    diagnostics: Named = field(default_factory=dict)


@dataclass
class Batch:
    """An outcome for each q, and what holds for them all."""

    outcomes: list[Outcome]
    losses: Named  # clean_loss, worst_loss and worst_input
    worst_transform: Named
    passes: float


def finish(target: Target, outcomes: list[Outcome], worst_transform: Named) -> Batch:
    worst = target.worst.log_loss
    for outcome in outcomes:
        # An infinite loss anywhere makes every norm infinite, whichever draw met it.
        outcome.log_value = outcome.log_value.to(worst).masked_fill(worst == math.inf, math.inf)
        outcome.stderr = None if outcome.stderr is None else outcome.stderr.to(worst)
        outcome.flags["nan"] = target.worst.saw_nan
    losses = {
        "clean_loss": target.clean.log_loss[:, 0].exp(),
        "worst_loss": worst.exp(),
        "worst_input": target.worst.point.view(-1, *target.input_shape),
    }
    return Batch(outcomes, losses, worst_transform, target.meter.passes)


def empty_batch(x: Tensor, powers: int, has_stderr: bool) -> Batch:
    none = x.new_empty(0)
    outcome = Outcome(none, none if has_stderr else None, {"nan": none.bool()})
    return Batch(
        [outcome] * powers, {"clean_loss": none, "worst_loss": none, "worst_input": x}, {}, 0
    )


def concatenate(batches: list[Named]) -> Named:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def stack(powers: list[Named]) -> Named:
    """Along a new first dimension. A name that some q lacks is False or NaN there."""
    known = {name: tensor for named in powers for name, tensor in named.items()}
    blanks = {
        n: torch.full_like(t, math.nan if t.is_floating_point() else 0) for n, t in known.items()
    }
    return {
        name: torch.stack([named.get(name, blanks[name]) for named in powers]) for name in known
    }
