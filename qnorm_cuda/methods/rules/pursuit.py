"""What the attack's step rules share: which examples still get passes, and in how large a ball."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...model.goal import Goal
from ...model.record import Worst
from ...model.rivals import rank_rivals
from ...ops.attack import resize_ball
from ..plan import clip

State = dict[str, Tensor]  # of a step, with a row for each example

# A margin of this share of the largest logit outlasts the rounding of another batch size.
SURE_MARGIN = {False: 2e-3, True: 3e-2}  # by whether the search runs at a low precision
SCOUTS, PAIRS = 16, 4  # plain draws that rank the classes, and close pairs that try the gradient
SURVEY_COST = SCOUTS // 2 + 2 * PAIRS


class Pursuit:
    """One batch under attack. An example gets no more passes once it is broken.

    Attributes:
        classes: (B, T) the classes to aim at, nearest first.
        clean: (B, C) each class's margin at the clean input.
        pursued: (B,) the examples that still get passes.
        is_masked: (B,) those that were set aside for a search with no gradient.
    """

    opening = 0  # steps at the nearest class, before any are compared

    def __init__(self, goal: Goal) -> None:
        self.goal, clean = goal, goal.remember_clean()
        is_low = goal.model.is_rough or goal.model.input_dtype.itemsize < 4
        self.classes, _ = rank_rivals(clean.logits, goal.y)
        self.clean = clean.logits[:, 0] - clean.logits[:, 0].gather(1, goal.y[:, None])
        if goal.is_targeted:
            self.classes, self.clean = goal.y[:, None], clean.log_loss.expand_as(self.clean)
        self._sure = clean.logits.nan_to_num(0, 0, 0).abs().amax((1, 2)) * SURE_MARGIN[is_low]
        # A random model is right less often the further it is pushed, so no margin is enough.
        self._may_finish = goal.repeats == 1
        self.pursued = (clean.log_loss[:, 0] <= 0) | (goal.repeats > 1)
        self.is_masked, self.is_shattered = self.pursued.new_zeros(2, len(goal))
        self._passes = torch.zeros_like(self._sure, dtype=torch.float64)

    def survey(self) -> None:
        """Ranks the classes by their own spread, and looks for shattered gradients.

        Those of two close inputs then disagree, as under fine ripples (Balduzzi et al., 2017).
        """
        streams, rows = self.goal.streams.branch(), self.pursued.nonzero()[:, 0]
        if not len(rows):
            return
        with self.goal.only(rows, streams) as part:
            if self.classes.shape[1] > 1:
                logits = torch.cat([part(part.draw(k)).logits for k in part.stacks(SCOUTS)], dim=1)
                self.classes[rows] = rank_rivals(logits, part.y, by_spread=True)[0]
            if self.goal.repeats == 1:
                pair = (points := part.draw(PAIRS)), points.lerp(part.draw(PAIRS), 1 / 32)
                one, other = (part(at, gradient=True).gradient.double() for at in pair)
                cosine = (one * other).sum(2) / (one.norm(dim=2) * other.norm(dim=2))
                self.is_shattered[rows] = (cosine < 0.5).all(1)
        self._passes.add_(self.pursued, alpha=part.meter.passes)

    def run(self, make: Callable[..., Any], state: State, steps: int) -> None:
        """Steps what `make` builds from the pursued rows of `state`, which changes in place."""
        goal, done = self.goal, 0
        while done < steps and len(rows := self.pursued.nonzero()[:, 0]):
            taken = {} if len(rows) == len(goal) else {name: t[rows] for name, t in state.items()}
            with goal.only(rows) as part:
                stepper = make(part, **state | taken)
                while done < steps:
                    # Each look at which examples are broken waits for the device.
                    times = min(steps - done, clip(done / 2, 4, 64)) if self._may_finish else steps
                    part.repeat(type(stepper).step, stepper, times)
                    done += times
                    if done < steps and (part.worst.log_loss > self._sure[rows]).any():
                        break
            for name, changed in taken.items():
                state[name][rows] = changed
            self._passes.add_(self.pursued, alpha=part.meter.passes)
            if self._may_finish:
                self.keep(goal.worst.log_loss <= self._sure)

    def best(self) -> Tensor:
        return self.goal.worst.point

    def keep(self, is_open: Tensor) -> None:
        self.pursued &= is_open

    def set_aside_masked(self) -> None:
        self.is_masked |= self.pursued & (self.goal.gradients.were_unusable | self.is_shattered)
        self.pursued &= ~self.is_masked

    def lacks_gradient(self) -> Tensor:
        return self.goal.lacks_gradient() | self.is_masked & self.is_shattered

    def passes(self) -> Tensor:
        """(B,): each example's own, and those that the whole batch had."""
        shared = round(self.goal.meter.passes - float(self._passes.mean()), 6)
        return (self._passes + shared).to(self._sure)


class Approach(Pursuit):
    """The same attack, in a ball that stays a little smaller than its nearest success so far.

    The radius shrinks after a success and grows after a failure, as in DDN (Rony et al., 2019).
    """

    opening = 32

    def __init__(self, goal: Goal) -> None:
        super().__init__(goal)
        assert goal.clean
        # A sure margin would add a visible share to the distance.
        self._clean, self._needed = goal.clean.log_loss[:, 0].contiguous(), self._sure / 300
        self.pursued, self._may_finish = self._clean <= 0, False
        self.nearest, self._gap = goal.x.clone(), torch.zeros_like(self._sure)
        self.distance = self._gap.masked_fill(self.pursued, math.inf)
        self._radius = goal.region.stride(1)[:, 0] + self._gap

    def run(self, make: Callable[..., Any], state: State, steps: int) -> None:
        def in_new_ball(problem: Goal, **own: Tensor) -> Any:
            still = torch.zeros_like(own["position"])
            step = partial(problem.region.ascent_step, gradient=still, stride=still[:1, 0])
            step(position=own["position"])  # which only projects
            own["peak"].fill_(-math.inf)
            return make(problem, **own)

        for done in range(0, steps, between := clip((2 * steps) ** 0.5, 1, 64)):
            self.goal.worst = Worst(self.goal.backend, self.goal.x)
            super().run(in_new_ball, state, min(between, steps - done))
            self._resize()

    def keep(self, is_open: Tensor) -> None:
        """No example is ever done with."""

    def best(self) -> Tensor:
        return self.nearest

    def _resize(self) -> None:
        goal = self.goal
        margin = goal.worst.log_loss - self._needed
        point = goal.worst.point.to(goal.model.input_dtype).to(goal.x)  # as the model saw it
        distance, before = (point - goal.x).norm(goal.region.norm, dim=1), self.distance.clone()
        figures = self._radius, self.distance, self._gap, distance, margin, self._clean
        resize_ball(goal.backend, *figures)
        self.nearest = point.where((self.distance < before)[:, None], self.nearest)
        radius = self._radius[:, None].expand_as(point).contiguous()
        goal.region = goal.region.resized(goal.x, radius)
