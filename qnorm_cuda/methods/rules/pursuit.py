"""What the attack's step rules share: an example gets no more passes once it is broken."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...model.problem import Problem
from ...model.rivals import rank_rivals
from ..plan import clip

# A margin of this share of the largest logit outlasts the rounding of another batch size.
SURE_MARGIN = {False: 2e-3, True: 3e-2}  # by whether the search runs at a low precision


class Pursuit:
    """One batch under attack.

    Attributes:
        classes: (B, C - 1) the wrong classes, nearest at the clean input first.
        clean: (B, C) each class's margin there.
        pursued: (B,) the examples that still get passes.
        passes: (B,) what each has had.
    """

    def __init__(self, margins: Problem) -> None:
        self.margins, clean = margins, margins.remember_clean()
        is_low = margins.model.is_rough or margins.model.input_dtype.itemsize < 4
        largest = clean.logits.nan_to_num(0, 0, 0).abs().amax((1, 2))
        assert margins.classes is not None
        self.classes, _ = rank_rivals(clean.logits, margins.classes)
        self.clean = clean.logits[:, 0] - clean.logits[:, 0].gather(1, margins.classes[:, None])
        self._sure = largest * SURE_MARGIN[is_low]
        self.pursued, self.passes = clean.log_loss[:, 0] <= 0, torch.zeros_like(largest)

    def run(self, make: Callable[..., Any], state: tuple[Tensor, ...], steps: int) -> None:
        """Steps `make(problem, *state)` on the pursued rows of `state`, which changes in place."""
        margins, done = self.margins, 0
        while done < steps and len(rows := self.pursued.nonzero()[:, 0]):
            own, sure = [tensor[rows] for tensor in state], self._sure[rows]
            with margins.only(rows) as part:
                stepper, none_broke = make(part, *own), True
                while none_broke:
                    # Each look at which examples are broken waits for the device.
                    times = min(steps - done, clip(done / 2, 4, 64))
                    part.repeat(type(stepper).step, stepper, times)
                    done += times
                    none_broke = done < steps and bool((part.worst.log_loss <= sure).all())
            for tensor, changed in zip(state, own, strict=True):
                tensor[rows] = changed
            self.passes[rows] += part.meter.passes
            self.pursued &= margins.worst.log_loss <= self._sure
