"""Where the tilts start: one start for each likely class, and then ever wider random ones."""

from torch import Tensor

from ...model.problem import Problem
from ...model.rivals import rank_rivals
from ...ops.qnorm import nan_to_lowest
from ..proposals import joined

WIDEST = 5  # the last start's noise is this many times the perturbation's


class Scouts:
    """A few plain draws of one batch, which rank the classes. Every q reuses them.

    Attributes:
        scores: (B, K) at those draws.
        aims: (B, A) target classes, the most promising first, or -1 for the score itself.
    """

    def __init__(self, problem: Problem, draws: int, for_tail: bool = False) -> None:
        # The counters stand in for the draws, which can be made again.
        self.problem, self._counter = problem, problem.streams.take(draws)
        stacks = self._counter.split(problem.stacks(draws), dim=1)
        found = [problem(problem.region.draw(stack.contiguous())) for stack in stacks]
        self.scores = joined([each.log_loss for each in found])
        # A margin has no place on another loss's scale, which matters in a tail.
        is_fused, aims, best = problem.task.is_fused, [], []
        by_class = problem.task.width > 2 and (is_fused or not for_tail)
        if not (by_class and is_fused):  # another loss may have modes of its own
            aims.append(self._counter.new_full((len(problem), 1), -1))
            best.append(nan_to_lowest(self.scores).argmax(1, keepdim=True))
        if by_class and problem.classes is not None:
            logits = joined([each.logits for each in found], dim=1)
            classes, margins = rank_rivals(logits, problem.classes, by_spread=for_tail)
            aims.append(classes)
            best.append(margins.argmax(2))
        self.aims, self._best = joined(aims), joined(best)

    def targets(self, target: Tensor) -> Tensor | None:
        """As `Problem` takes them."""
        return target.long().contiguous() if self.aims.shape[1] > 1 else None

    def starts(self, numbers: range, total: int) -> tuple[Tensor, Tensor, Tensor]:
        """Some of `total` starts: their points, targets, and how many finders each stands for."""
        problem, aims = self.problem, self.aims.shape[1]
        aimed = min(aims, total - total // 6)
        # A class that was sure to be tried was no lucky find, so it counts as found twice. If the
        # later half of those tried still matter, so do the classes that were left out.
        sure = aimed // 2 if aimed < aims else aimed * (aims > 1)
        rows = []
        for number in numbers:
            later = number - aimed
            # Later starts take turns: with no target, and at the three nearest classes.
            rank = number if later < 0 else later // 2 % min(aims, 3)
            width = 1 + (WIDEST - 1) * max(0, later) / max(1, total - aimed)
            has_no_target = later >= 0 and later % 2 == 0
            rows.append((rank, later < 0, has_no_target, width, 1 + (number < sure)))
        rank, is_scouted, is_free, width, finders = self.scores.new_tensor(rows).T
        rank = rank.long()
        scouted = self._counter.take_along_dim(self._best[:, rank, None], dim=1)
        counter = scouted.where(is_scouted[:, None] > 0, problem.streams.take(len(numbers)))
        points = problem.region.widened(problem.region.draw(counter), width[:, None])
        target = self.aims[:, rank].masked_fill(is_free > 0, -1)
        return points, target, finders.double().expand_as(target)
