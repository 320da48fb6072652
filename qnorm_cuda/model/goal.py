"""What an attack raises: a margin that is positive where it has succeeded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops.classes import lead_of
from .problem import Problem, Scores
from .state import Scratch

STANDARD_ERRORS = 3  # by which a random model's mean margin must pass 0 to count


class Goal(Problem):
    """A classifier `by_margin`: that of the best wrong class, or of each example's `target`.

    With `repeats`, margins and gradients are means over so many calls. That is expectation over
    transformation (Athalye et al., 2018).
    """

    def __init__(self, problem: Problem, target: Tensor | None, repeats: int) -> None:
        vars(self).update(vars(problem.by_margin()))
        self.is_targeted, self.repeats = target is not None, repeats
        if target is not None:  # taken as the label, its margin is only the other way round
            assert self.clean
            self.y = self.classes = target
            margin = self.margin_of(self.clean.logits[:, 0])[:, None]
            self.clean = self.clean._replace(log_loss=margin, objective=margin)
        if repeats > 1:
            self.clean = self(self.x[:, None], remember=False)

    def margin_of(self, logits: Tensor) -> Tensor:
        """Ties go as argmax has them."""
        lead = lead_of(logits, self.y)[0]
        tiny = torch.finfo(lead.dtype).tiny
        return (-lead).masked_fill(lead == 0, tiny) if self.is_targeted else lead

    def __call__(self, points: Tensor, scratch: Scratch | None = None, **options: Any) -> Scores:
        if not self.is_targeted and self.repeats == 1:
            return super().__call__(points, scratch, **options)
        call = partial(super().__call__, points, scratch := scratch or Scratch(), **options)
        rivals = None if self.is_targeted else options.get("rivals")
        call = partial(call, rivals=rivals, remember=False, watch=False)
        found = self._mean(call) if self.repeats > 1 else call()
        for each in (found.log_loss, found.objective, found.gradient) if self.is_targeted else ():
            each.neg_()
        watch = options.get("gradient", False) and options.get("watch", True)
        self.record(points, found, scratch, options.get("remember", True), watch)
        return found

    def _mean(self, call: Callable[[], Scores]) -> Scores:
        """Its `log_loss` errs against the attack, so that the record keeps no lucky mean."""
        leads, (objective, gradient) = [], self._like.new_zeros(2)
        for _ in range(self.repeats):
            leads.append((found := call()).log_loss.clone())
            objective = objective.add(found.objective, alpha=1 / self.repeats)
            gradient = gradient.add(found.gradient, alpha=1 / self.repeats)
        spread, lead = torch.stack(leads).std(0).nan_to_num(0), torch.stack(leads).mean(0)
        doubt = STANDARD_ERRORS / self.repeats**0.5 * (-1 if self.is_targeted else 1)
        return found._replace(
            log_loss=lead - doubt * spread, objective=objective, gradient=gradient
        )
