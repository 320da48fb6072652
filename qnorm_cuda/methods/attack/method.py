"""`Attack`: race the rival classes, then spend what is left on the examples that came close."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...messages import MOST_STEPS, UsageError, require_count
from ...model.backward import NoGradient
from ...model.problem import Problem
from ...model.rivals import rank_rivals
from ...model.state import some_examples
from ...questions.qnorm import QNorm
from ...questions.question import Outcome
from ..adaptive.plan import clip
from ..method import Method
from .climb import Climb, Climbers, Mover, make_schedule
from .windows import TO_THE_WALLS, Pattern, WindowSearch, stripes

LEAST_BUDGET = 5
OVERHEAD = 2  # passes: the check of the model, and the last look at the worst input
FIELD, SEMIFINALISTS = 9, 3  # rivals that climb side by side
HEAT_STEPS, SEMIFINAL_STEPS, FINAL_STEPS, RESTART_STEPS = 8, 25, 100, 30
CLOSE = 0.15  # a call is close if this much more of its climb would have broken it
# Of a close call's passes: fresh starts, the best few of those, the best one, and one slow climb.
RESTART_SHARE, SHORTLIST_SHARE, POLISH_SHARE = 0.4, 0.15, 0.15
MOST_SHORTLISTED = 12
# A lead of this share of the largest logit outlasts the rounding of another batch size.
SURE_LEAD, SURE_ROUGH_LEAD = 2e-3, 3e-2
LONGEST_ROUND = 64  # steps between two looks at which examples are broken


@dataclass(frozen=True)
class Attack(Method[QNorm]):
    """Looks for a wrong class. `budget` is the most passes that any one example gets."""

    budget: int

    def __post_init__(self) -> None:
        require_count("budget", self.budget, LEAST_BUDGET, MOST_STEPS)

    def passes(self, questions: int, uses_gradient: bool) -> float:
        return self.budget

    def run(self, problem: Problem, questions: Sequence[QNorm]) -> list[Outcome]:
        if problem.classes is None:
            raise UsageError(
                "attack looks for a wrong class, so the model must return class scores and y must "
                "hold classes. For the largest value of another loss, use pgd"
            )
        problem = problem.for_ascent()
        margins = problem.by_margin()
        margins.region = problem.region.inside_bounds(problem.model.input_dtype)
        checked = problem.meter.passes
        with margins.searching():
            hunt = Hunt(margins)
            hunt.run(self.budget - OVERHEAD)
            is_blind = margins.lacks_gradient()
            # The verdict is the model's own, at full precision, on the input that is returned.
            found = problem.adopt_worst(margins)
        lead = margins.task.log_loss(None, found.logits[:, 0], margins.y)
        passes = hunt.passes + checked + 0.5
        diagnostics = {"robust": lead <= 0, "margin": lead, "passes": passes}
        return [
            Outcome(problem.worst.log_loss.clone(), None, {"no_gradient": is_blind}, diagnostics)
        ]


class Hunt:
    """One batch's search. Its plan depends on no other example, so batching changes no result.

    Attributes:
        pursued: (B,) the examples that still get passes.
        rivals: (B, C - 1) wrong classes, nearest at the clean input first.
        clean, peak: Their margins there, and the largest that a climb has met.
        passes: (B,) what each example has had.
    """

    def __init__(self, margins: Problem) -> None:
        assert margins.classes is not None
        self.margins, clean = margins, margins.remember_clean()
        self.rivals, start = rank_rivals(clean.logits, margins.classes)
        self.clean, self.peak = start[..., 0], torch.full_like(start[..., 0], -math.inf)
        is_rough = margins.model.is_rough or margins.model.input_dtype.itemsize < 4
        largest = clean.logits.nan_to_num(0, 0, 0).abs().amax((1, 2))
        self.sure = largest * (SURE_ROUGH_LEAD if is_rough else SURE_LEAD)
        self.pursued, self.passes = clean.log_loss[:, 0] <= 0, torch.zeros_like(largest)

    def run(self, budget: int) -> None:
        window_stream = self.margins.streams.take(1)
        try:
            left, hints = self.heats(budget)
        except NoGradient:
            self.margins.gradients.give_up()
            left, hints = budget - 1, torch.zeros_like(self.margins.x[:, None])
        is_blind = self.pursued & self.margins.gradients.were_unusable
        self.pursued &= ~is_blind
        self.close_calls(self.finals(left))
        self.pursued = is_blind
        self.windows(window_stream, hints, 2 * left)

    def heats(self, budget: int) -> tuple[int, Tensor]:
        """A short climb for each near rival. Returns the passes left, and the best one's trend."""
        rivals = self.rivals.shape[1]
        steps = clip(0.4 * budget / min(rivals, FIELD), 3, HEAT_STEPS)
        count = min(rivals, max(clip(0.4 * budget / steps, 1, FIELD), int(0.2 * budget / steps)))
        ranks = torch.arange(count, device=self.rivals.device).expand(len(self.rivals), -1)
        # The nearest rival goes alone, since it breaks most of the examples that can be broken.
        best = self.climb_from_scratch(ranks[:, :1], steps)
        for heat in ranks[:, 1:].split(FIELD, dim=1) if count > 1 else ():
            best = best.joined(self.climb_from_scratch(heat, steps)).best(1)
        return budget - count * steps, best.trend

    def finals(self, budget: int) -> int:
        leaders = self.leaders(SEMIFINALISTS)
        if (steps := min(SEMIFINAL_STEPS, budget // (2 * leaders.shape[1]))) > HEAT_STEPS:
            self.climb_from_scratch(leaders, steps)
            budget -= steps * leaders.shape[1]
        self.climb_from_scratch(self.leaders(1), min(FINAL_STEPS, budget))
        return budget - min(FINAL_STEPS, budget)

    def close_calls(self, budget: int) -> None:
        """A slow climb finds the top of the broadest basin, and fresh starts find narrow ones."""
        is_close = ~(self.peak < -CLOSE * (self.peak - self.clean)) & (self.peak > -math.inf)
        self.pursued &= is_close.any(1)
        leaders = self.leaders(SEMIFINALISTS)
        leaders = leaders.where(is_close.gather(1, leaders), leaders[:, :1])
        if (starts := int(RESTART_SHARE * budget / RESTART_STEPS)) > 1:
            kept = clip(starts / 4, 1, MOST_SHORTLISTED)
            turns = torch.arange(starts, device=leaders.device) % leaders.shape[1]
            best: Climbers | None = None
            for heat in turns.split(FIELD):
                fresh = self.climb_from_scratch(leaders[:, heat], RESTART_STEPS)
                best = (fresh if best is None else best.joined(fresh)).best(kept)
                if not self.pursued.any():
                    return
            assert best
            shortlist, polish = int(SHORTLIST_SHARE * budget / kept), int(POLISH_SHARE * budget)
            self.climb(best, shortlist, is_warm=True)
            self.climb(best.best(1), polish, is_warm=True)
            budget -= starts * RESTART_STEPS + kept * shortlist + polish
        self.climb_from_scratch(self.leaders(1), budget)

    def leaders(self, count: int) -> Tensor:
        """The places in `rivals` of those that have come nearest."""
        return self.peak.argsort(dim=1, descending=True, stable=True)[:, :count]

    def climb_from_scratch(self, ranks: Tensor, steps: int) -> Climbers:
        trend = self.margins.region.new_points(ranks.shape[1]).zero_()
        peak = trend.new_full(ranks.shape, -math.inf)
        climbers = Climbers(self.rivals.gather(1, ranks), peak, trend)
        self.climb(climbers, steps, is_warm=False)
        self.peak.scatter_reduce_(1, ranks, peak, "amax")
        return climbers

    def climb(self, climbers: Climbers, steps: int, is_warm: bool) -> None:
        if not steps:
            return
        trend, counter = climbers.trend, self.margins.streams.take(climbers.peak.shape[1])
        schedule = make_schedule(steps, is_warm, trend)
        mover = Mover(self.margins, schedule, counter, torch.empty_like(trend))
        mover.move(trend, torch.zeros_like(trend))
        self.in_rounds(Climb, mover, climbers, steps)

    def windows(self, counter: Tensor, hints: Tensor, steps: int) -> None:
        """Starts from whatever the gradients did show."""
        if not (steps and self.pursued.any()):
            return
        mover = Mover(self.margins, hints.new_tensor([TO_THE_WALLS]), counter, hints.clone())
        signs = stripes(mover).where(hints == 0, hints.sign())
        pattern = Pattern(signs, torch.full_like(signs[..., 0], -math.inf))
        self.in_rounds(functools.partial(WindowSearch, steps=steps), mover, pattern, steps)

    def in_rounds(self, make: Callable[..., Any], mover: Mover, state: Any, steps: int) -> None:
        """Steps the pursued examples, and drops those that are broken after each round."""
        margins, done = self.margins, 0
        while done < steps and len(rows := self.pursued.nonzero()[:, 0]):
            moving, sure = (state, mover.counter, mover.position), self.sure[rows]
            with margins.only(rows) as part, some_examples(moving, rows, len(margins)) as own:
                search, none_broke = make(Mover(part, mover.schedule, *own[1:]), own[0]), True
                while none_broke:
                    times = min(steps - done, clip(done / 2, 4, LONGEST_ROUND))
                    part.repeat(type(search).step, search, times)
                    done += times
                    none_broke = done < steps and bool((part.worst.log_loss <= sure).all())
            self.passes[rows] += part.meter.passes
            self.pursued &= margins.worst.log_loss <= self.sure
