"""The one search: many wide starts, then successive halving (Jamieson and Talwalkar, 2016).

It asks where the score is high. A step rule in rules/ says what a candidate is, and how it moves.
"""

import abc
import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .plan import Plan, Round


class Candidates(NamedTuple):
    """K for each example. All but the first are (B, K), and a rule fills in those that it needs."""

    proposal: Tensor  # (B, K, P) a tilt, the momentum of a climb, or a point
    target: Tensor  # the class whose margin it raises, or -1 for the score itself
    value: Tensor  # how good it promises to be, which ranks it; -inf once it is merged away
    level: Tensor  # how good it has proved to be, which weighs it in a mixture
    finders: Tensor  # how many starts ended here
    noise: Tensor  # the variance that its steps have left in `proposal`, over all its coordinates
    spread: Tensor  # the standard deviation of its draws' log weights
    power: Tensor  # the tilting parameter, which scales the score's gradient to give the tilt

    @classmethod
    def new(cls, proposal: Tensor, target: Tensor) -> "Candidates":
        lowest = torch.full_like(target, -math.inf, dtype=torch.float64)
        one = torch.ones_like(lowest)
        return cls(proposal, target, lowest, lowest, one, one, one, one)

    def joined(self, *others: "Candidates") -> "Candidates":
        proposals, *figures = zip(self, *others, strict=True)
        proposal, together = torch.cat(proposals, dim=1), torch.cat(sum(figures, ()), dim=1)
        return Candidates(proposal, *together.split(proposal.shape[1], dim=1))

    def at(self, places: Tensor) -> "Candidates":
        """The figures go together, which saves launches, so even `target` comes back as floats."""
        proposal = self.proposal.gather(1, places[..., None].expand(-1, -1, self.proposal.shape[2]))
        return Candidates(proposal, *self.figures().gather(2, places.expand(len(self) - 1, -1, -1)))

    def figures(self) -> Tensor:
        return torch.stack(self[1:])

    def best(self, count: int | None = None) -> "Candidates":
        """Best first. Ties, as on a flat loss, go to the earlier one."""
        return self.at(self.value.argsort(dim=1, descending=True, stable=True)[:, :count])

    def first(self, count: int) -> "Candidates":
        return Candidates(*(part[:, :count] for part in self))

    def split(self, sizes: list[int]) -> list["Candidates"]:
        return list(map(Candidates, *(part.split(sizes, dim=1) for part in self)))

    def of(self, examples: Tensor) -> "Candidates":
        return Candidates(*(part[examples] for part in self))

    def without(self, gone: Tensor) -> "Candidates":
        """Shapes never depend on the data, so a candidate is removed by giving it no worth."""
        value, level = (each.masked_fill(gone, -math.inf) for each in (self.value, self.level))
        return self._replace(value=value, level=level, finders=self.finders.masked_fill(gone, 0))


class Rule(abc.ABC):
    """A way to make candidates, and to improve them."""

    keeps_dropped: ClassVar[bool] = True  # whether the candidates of earlier rounds are of use

    @abc.abstractmethod
    def start(self, numbers: range, plan: Plan) -> Candidates:
        """Some of the plan's starts, after the steps of its first round."""

    @abc.abstractmethod
    def improve(self, field: Candidates, this: Round) -> Candidates:
        """After this round's steps."""

    def merged(self, field: Candidates) -> Candidates:
        """Best first, with one candidate for any that have met."""
        return field.best()

    def offspring(self, found: list[Candidates], plan: Plan) -> list[Candidates]:
        """New candidates for the last round, from all that have been found so far."""
        return []

    def select(self, field: Candidates, this: Round) -> tuple[Candidates, Candidates]:
        """Those that take part in this round, and those that stay behind."""
        return best_of(field, field.value > -math.inf, this.candidates)


def search(rule: Rule, plan: Plan, champion: Candidates | None = None) -> list[Candidates]:
    """The last round's candidates, best first, and then those of each earlier round.

    A `champion` from an earlier search gets a place in the second round.
    """
    groups = iter(plan.groups())
    field = rule.merged(rule.start(next(groups), plan))
    for numbers in groups:
        field = rule.merged(field.joined(rule.start(numbers, plan))).first(plan.width)
    dropped: list[Candidates] = []
    for this in plan.rounds[1:]:
        if this.is_last and (born := rule.offspring([field, *dropped], plan)):
            field = field.joined(*born).best()
        if champion and this is plan.rounds[1]:
            # Its figures are of another search.
            newcomer = champion.without(champion.finders >= 0)._replace(value=field.value[:, :1])
            field = newcomer.joined(field)
        survivors, rest = rule.select(field, this)
        dropped = [rest, *dropped] if rule.keeps_dropped else []
        field = rule.merged(rule.improve(survivors, this))
    return [field, *dropped]


def best_of(field: Candidates, contends: Tensor, count: int) -> tuple[Candidates, Candidates]:
    """Copies of the best `count`, which take their finders with them, and the field that stays.

    A step may carry a candidate out of its mode, so its earlier self is kept. Where too few
    contend, they share the places.
    """
    if count == 1:
        return field.first(1), field._replace(finders=pad(field.finders[:, 1:], (1, 0)))
    contenders = contends[:, :count].sum(1, keepdim=True).clamp_min(1)
    places = torch.arange(max(count, field.value.shape[1]), device=contends.device)
    is_taken = places < contenders
    chosen = field.at(places[:count] % contenders)
    chosen = chosen._replace(finders=chosen.finders * is_taken[:, :count])
    return chosen, field._replace(
        finders=field.finders.masked_fill(is_taken[:, : field.value.shape[1]], 0)
    )
