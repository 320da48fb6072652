"""`tolerance=`: rounds of growing size for each example, until more work stops adding to it."""

import math
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ...model.problem import Problem
from ...model.state import some_examples
from ...ops.random import Streams
from ...questions.qnorm import QNorm
from ...questions.question import Outcome

LEAST_ROUND, FIRST_ROUND, GROWTH = 4, 80, 1.5
STREAMS_PER_PASS = 16  # more than any round takes
OVERSHOOT = 2  # the headroom is usually at least this many times what is really missing


class Proposal(Protocol):
    """What a search has frozen."""

    def score(self, problem: Problem) -> Outcome:
        """From fresh draws at each call, with "headroom" among its diagnostics."""

    def trial(self, problem: Problem) -> Outcome:
        """An estimate that may be cheaper, with the stderr and headroom to expect of `score`."""


P = TypeVar("P", bound=Proposal)


def round_sizes(passes: int) -> list[int]:
    """They add up to `passes`, and the last takes what is too little for two more."""
    sizes, size = [], max(LEAST_ROUND, min(FIRST_ROUND, passes // 5))
    while passes >= size * (1 + GROWTH):
        sizes.append(size)
        passes, size = passes - size, int(size * GROWTH)
    return [*sizes, passes]


def until_settled(
    problem: Problem,
    question: QNorm,
    search: Callable[[Problem, QNorm, int, int, P | None], P],
    passes: int,
    tolerance: float,
) -> tuple[Outcome, Tensor]:
    """The outcome, and which examples ran out.

    `search` gets the round's passes, those that remain after it, and the proposal before it.
    A round's estimate decides whether to stop, so it would be biased as a result: an example that
    stops is scored again. The last round decides nothing, and its estimate stands.
    """
    blank = problem.x.new_full((len(problem),), math.nan, dtype=torch.float64)
    value, stderr, headroom, spent = blank.clone(), blank.clone(), blank.clone(), blank.nan_to_num()
    going, proposal = torch.arange(len(problem), device=problem.device), None
    ran_out, sizes = torch.zeros_like(blank, dtype=torch.bool), round_sizes(passes)

    def record(rows: Tensor, outcome: Outcome, cost: float) -> None:
        assert outcome.stderr is not None
        value[rows], stderr[rows] = outcome.log_value.double(), outcome.stderr.double()
        headroom[rows] = outcome.diagnostics["headroom"].double()
        spent[rows] += cost

    for number, size in enumerate(sizes):
        # Even with no example left, so that the next question's streams never depend on that.
        trial_streams, fresh_streams = set_aside(problem, size), set_aside(problem, size)
        if not len(going):
            continue
        is_last = number == len(sizes) - 1
        with problem.only(going) as part:
            part.streams, before = trial_streams(going), value[going]
            proposal = search(part, question, size, sum(sizes[number + 1 :]), proposal)
            record(going, (proposal.score if is_last else proposal.trial)(part), part.meter.passes)
        # A loss that is 0 or infinite both times has no error, and has gained nothing.
        now = value[going]
        error = stderr[going].where(now.isfinite(), 0)
        gain = (now - before - error).where(now != before, 0)  # NaN in the first round
        is_settled = gain.maximum(error).maximum(headroom[going] / OVERSHOOT) <= tolerance
        if is_last:
            ran_out[going], headroom[going] = ~is_settled, headroom[going].fmax(gain)
            break
        is_settled = is_settled.cpu()  # the round's one wait for the device
        done, left = (mask.nonzero()[:, 0].to(going) for mask in (is_settled, ~is_settled))
        if len(done) and question.is_mean:
            rows = going[done]
            with problem.only(rows) as part, some_examples(proposal, done, len(going)) as own:
                part.streams = fresh_streams(rows)
                record(rows, own.score(part), part.meter.passes)
        with some_examples(proposal, left, len(going)) as proposal:
            going = going[left]
    return Outcome(value, stderr, diagnostics={"headroom": headroom, "passes": spent}), ran_out


def set_aside(problem: Problem, passes: int) -> Callable[[Tensor], Streams]:
    """Random numbers for so many passes of any examples. `Streams.branch` has too few branches."""
    whole, taken = problem.streams, problem.streams.taken
    problem.streams.take(1, times=STREAMS_PER_PASS * passes)

    def of_examples(rows: Tensor) -> Streams:
        streams = Streams(whole.seed, whole.index[rows])
        streams.taken = taken
        return streams

    return of_examples
