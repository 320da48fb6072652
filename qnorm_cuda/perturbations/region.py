"""What a perturbation must offer. This is all that the methods know of one."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..messages import UsageError
from ..ops import Backend
from ..ops.operator import Operator
from ..ops.tiles import new_sums, per_tile_shape
from .inputs import Bounds, Inputs

Kernel = Callable[..., None]


class Batch(NamedTuple):
    """Some of a call's examples, on the model's device."""

    x: Tensor
    examples: slice  # their place in the call
    backend: Backend
    uses_gradient: bool = False  # whether the method will ask for `pull_back`


class Perturbation(abc.ABC):
    """A distribution of inputs around each example, as a user states it."""

    has_gradient: ClassVar[bool] = False  # whether training may follow the model's gradient
    has_worst_case: ClassVar[bool] = True  # False where the noise is unbounded

    def summary(self, bounds: Bounds) -> str:
        """What a result says of its noise, which includes what happens at the bounds."""
        return repr(self)

    def require_worst_case(self) -> None:
        if not self.has_worst_case:
            raise UsageError(
                f"{type(self).__name__} noise is unbounded, so it can reach any input and has no "
                "worst case: use a finite q, or a ball such as L2Ball(eps)"
            )

    @abc.abstractmethod
    def place(self, inputs: Inputs) -> Callable[[Batch], "Region"]:
        """Checks itself against all of a call's inputs, and returns what makes a batch's region."""


def kernel(operator: Operator[...], sums_beside: str | None = None) -> Kernel:
    """A region's method that runs `operator` on a sampler's state and the region's own tensors.

    A workspace of `sums` has the tiles of `position`, or those of the result `sums_beside`.
    """

    def run(region: "Region", /, *state: Any, **named: Any) -> None:
        if "sums" in operator.signature.parameters:
            position = state[0].position if state else named["position"]
            tiles = named[sums_beside].shape if sums_beside else per_tile_shape(position)
            named["sums"] = new_sums(position, tiles)
        operator(region.backend, *state, **named, **region.parameters())

    return run


@dataclass(frozen=True)
class Region(abc.ABC):
    """A perturbation around one batch: a base distribution of points, and their map to inputs.

    Points are (B, K, P): K for each of B examples, with P parameters each. Inputs are (B, K, D).
    Each group of methods below serves one kind of sampler, and a region has those that suit it.
    """

    backend: Backend

    points_are_inputs: ClassVar[bool] = False
    is_bounded: ClassVar[bool] = True
    describes_points: ClassVar[bool] = False  # whether they are worth keeping, for `describe`

    @abc.abstractmethod
    def parameters(self) -> dict[str, Any]:
        """The values that describe the base distribution to its kernels, by their names there."""

    @abc.abstractmethod
    def new_points(self, count: int) -> Tensor:
        """Memory for `count` points an example."""

    @property
    def coordinates(self) -> int:
        """P."""
        return self.new_points(0).shape[2]

    def draw(self, counter: Tensor, out: Tensor | None = None) -> Tensor:
        """An independent point for each of the (B, K, 3) counters."""
        position = self.new_points(counter.shape[1]) if out is None else out
        self.draw_into(position=position, counter=counter)
        return position

    def write(self, inputs: Tensor, points: Tensor) -> None:
        """Fills in the model's inputs for these points."""
        inputs.copy_(points)

    def pull_back(self, points: Tensor, gradient: Tensor) -> Tensor:
        """A (B, K, D) gradient in the inputs that `write` made, as a gradient in the points."""
        return gradient

    def from_uniform(self, cube: Tensor) -> Tensor:
        """Points of the base distribution, from uniform float64 ones in the unit cube."""
        return self.from_normal(torch.special.ndtri(cube).to(self.new_points(0)))

    def describe(self, points: Tensor) -> dict[str, Tensor]:
        """(B, P) points in units that a person can read."""
        return {}

    def steep_tilt_of(self, gradient: Tensor) -> Tensor:
        """As `tilt_of`, where that is right only for a gentle slope."""
        return self.tilt_of(gradient)

    def for_ascent(self) -> "Region":
        """The region that has the methods of ascent, and reaches the same inputs as this one."""
        return self

    draw_into: ClassVar[Kernel]
    from_normal: ClassVar[Callable[..., Tensor]]  # as `from_uniform`, for standard normal points

    # Tilts of the base distribution, for `Adaptive`: see ops/tilt.py and ops/anneal.py.
    tilt_draw: ClassVar[Kernel]
    tilt_log_density: ClassVar[Kernel]
    tilt_update: ClassVar[Kernel]
    fit_step: ClassVar[Kernel]
    anneal_turn: ClassVar[Kernel]
    first_lean: ClassVar[float]  # the most that a first step adds to a tilt's typical coordinate
    tilt_of: ClassVar[Callable[..., Tensor]]  # the tilt whose log-density has a given slope
    # Points so many times as far from the centre. They may leave a ball, but not the bounds.
    widened: ClassVar[Callable[..., Tensor]]

    # Projected ascent, for the worst case. `CutBall` in linf.py says what each method does.
    ascent_step: ClassVar[Kernel]
    attack_step: ClassVar[Kernel]
    norm: ClassVar[float]
    stride: ClassVar[Callable[..., Tensor]]
    outermost: ClassVar[Callable[..., tuple[Tensor, Tensor]]]
    resized: ClassVar[Callable[..., "Region"]]
    inside_bounds: ClassVar[Callable[..., "Region"]]
    release: ClassVar[Callable[..., Tensor]]
    without_bounds: ClassVar[Callable[..., "Region"]]

    # The published chains: HMC as in ops/hmc.py, and the step of each parameter's random walk.
    hmc_leapfrog: ClassVar[Kernel]
    hmc_turn: ClassVar[Kernel]
    published_steps: ClassVar[tuple[float, ...]]
