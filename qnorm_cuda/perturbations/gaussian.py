"""Gaussian noise."""

from collections.abc import Callable
from dataclasses import dataclass

from ..messages import brief
from .added import Added, added_to, open_side
from .inputs import Bounds, Inputs, PerChannel, clamping
from .normal import Normal
from .region import Batch, Perturbation


@dataclass(frozen=True)
class Gaussian(Perturbation):
    """Independent normal noise on each coordinate, added and then clamped to `bounds`.

    Attributes:
        sigma: Its standard deviation: a number, one for each channel, or a tensor that broadcasts
            against x. 0 masks.
    """

    sigma: PerChannel

    has_gradient = True
    has_worst_case = False

    def summary(self, bounds: Bounds) -> str:
        return f"Gaussian(sigma={brief(self.sigma)}), {clamping(bounds)}"

    def place(self, inputs: Inputs) -> Callable[[Batch], "AddedNormal"]:
        sigma = inputs.size("sigma", self.sigma)

        def around(batch: Batch) -> AddedNormal:
            fields = added_to(batch, inputs, sigma)
            free, hinge = fields["scale"].sign(), open_side(fields, fields["scale"])
            return AddedNormal(batch.backend, free, hinge, free.sum(1), **fields)

        return around


@dataclass(frozen=True)
class AddedNormal(Added, Normal):
    pass
