"""`tolerance=`: rounds of growing size for each example, until more work stops adding to it."""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from ..messages import UsageError
from ..model.problem import Problem
from ..questions.qnorm import QNorm
from ..questions.question import Outcome
from .gradient_free import Walked
from .norms import Tilted

FIRST_ROUND, GROWTH = 80, 1.5
LAST_SCORING = 110  # the least that an example gets once it has met the tolerance

Found = TypeVar("Found", Tilted, Walked)  # what a search has frozen


def round_sizes(passes: int) -> list[int]:
    """They add up to `passes`, and the last takes what is too little for two more."""
    sizes: list[int] = []
    size = max(4, min(FIRST_ROUND, passes // 5))
    while passes >= size * (1 + GROWTH) or (not sizes and passes >= 2 * size):
        sizes.append(size)
        passes, size = passes - size, int(size * GROWTH)
    return [*sizes, passes]


def until_settled(
    problem: Problem,
    question: QNorm,
    search: Callable[[Problem, QNorm, int, Found | None], Found],
    passes: int,
    tolerance: float,
) -> tuple[Outcome, Tensor]:
    """The outcome, and which examples ran out.

    `search` gets the round's passes, and what the round before found. A round's estimate decides
    whether to stop, so it would be biased as a result: an example that stops is scored again. The
    last round decides nothing, and its estimate stands.
    """
    blank = problem.x.new_full((len(problem),), math.nan, dtype=torch.float64)
    value, stderr, headroom, spent = blank.clone(), blank.clone(), blank.clone(), blank.nan_to_num()
    going, found = torch.arange(len(problem), device=problem.device), None
    ran_out, sizes = torch.zeros_like(blank, dtype=torch.bool), round_sizes(passes)
    if len(sizes) < 2:
        raise UsageError(
            f"tolerance= compares two rounds, and a budget of {passes + 1} has room for only one: "
            "raise the budget, or leave the tolerance out"
        )

    def record(rows: Tensor, outcome: Outcome, cost: float) -> None:
        assert outcome.stderr is not None
        value[rows], stderr[rows] = outcome.log_value.double(), outcome.stderr.double()
        headroom[rows] = outcome.diagnostics["headroom"].double()
        spent[rows] += cost

    for number, size in enumerate(sizes):
        # Even with no example left, so that the next question's streams never depend on that.
        trial_streams, fresh_streams = problem.streams.branch(), problem.streams.branch()
        if not len(going):
            continue
        spare, before = sum(sizes[number + 1 :]), value[going]
        with problem.only(going, trial_streams) as part:
            found = search(part, question, size, found)
            record(going, found.score(part, found.scoring), part.meter.passes)
        # A loss that is 0 or infinite both times has no error, and has gained nothing.
        now, last_scoring = value[going], max(found.scoring, min(spare, LAST_SCORING))
        shrink = math.sqrt(found.scoring / last_scoring) if last_scoring else 1
        error = stderr[going].where(now.isfinite(), 0) * shrink
        gain = (now - before - error).where(now != before, 0)  # NaN in the first round
        # The headroom is usually at least twice what is really missing.
        is_settled = gain.maximum(error).maximum(headroom[going] / 2) <= tolerance
        if not spare:
            ran_out[going], headroom[going] = ~is_settled, headroom[going].fmax(gain)
            break
        is_settled = is_settled.cpu()  # one wait for the device, in place of two
        done, left = (mask.nonzero()[:, 0].to(going) for mask in (is_settled, ~is_settled))
        if len(done) and question.is_mean:
            with problem.only(going[done], fresh_streams) as part:
                record(going[done], found.of(done).score(part, last_scoring), part.meter.passes)
        found, going = found.of(left), going[left]
    return Outcome(value, stderr, diagnostics={"headroom": headroom, "passes": spent}), ran_out
