"""What a perturbation must offer. This is all that the methods know of one."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..messages import UsageError
from ..ops import Backend
from ..ops.operator import Operator
from ..ops.tiles import new_sums, per_tile_shape
from .inputs import Bounds, Inputs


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


def kernel(operator: Operator[...], sums_beside: str | None = None) -> Callable[..., None]:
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

    def from_normal(self, latent: Tensor) -> Tensor:
        """Points that follow the base distribution if these (B, K, P) are standard normal."""
        self._lacks()

    def from_uniform(self, cube: Tensor) -> Tensor:
        """The same, from float64 points in the unit cube."""
        return self.from_normal(torch.special.ndtri(cube).to(self.new_points(0)))

    def describe(self, points: Tensor) -> dict[str, Tensor]:
        """(B, P) points in units that a person can read."""
        return {}

    def _lacks(self, *arguments: Any, **state: Any) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} has no kernel for this method")

    draw_into: ClassVar[Callable[..., None]] = _lacks

    # Tilts of the base distribution, for `Adaptive`: see ops/tilt.py and ops/anneal.py.
    tilt_draw: ClassVar[Callable[..., None]] = _lacks
    tilt_log_density: ClassVar[Callable[..., None]] = _lacks
    tilt_update: ClassVar[Callable[..., None]] = _lacks
    fit_step: ClassVar[Callable[..., None]] = _lacks
    anneal_turn: ClassVar[Callable[..., None]] = _lacks

    first_lean: ClassVar[float]  # the most that a first step adds to a tilt's typical coordinate

    def tilt_of(self, gradient: Tensor) -> Tensor:
        """The tilt whose log-density has this slope in the points."""
        self._lacks()

    def steep_tilt_of(self, gradient: Tensor) -> Tensor:
        """The same, where `tilt_of` is right only for a gentle slope."""
        return self.tilt_of(gradient)

    def widened(self, points: Tensor, factor: Tensor) -> Tensor:
        """So many times as far from the centre. They may leave a ball, but not the bounds."""
        self._lacks()

    # Projected ascent, for the worst case.
    def for_ascent(self) -> "Region":
        """The region that has the methods below, and reaches the same inputs as this one."""
        return self

    ascent_step: ClassVar[Callable[..., None]] = _lacks
    attack_step: ClassVar[Callable[..., None]] = _lacks

    def stride(self, share: float) -> Tensor:
        """For `ascent_step`, so that each step covers this share of the radius."""
        self._lacks()

    norm: ClassVar[float]  # of a ball

    def outermost(self) -> tuple[Tensor, Tensor]:
        """The corners of where points have a meaning."""
        self._lacks()

    def resized(self, x: Tensor, radius: Tensor) -> "Region":
        """The ball of another (B, D) radius around the same inputs, within the same bounds."""
        self._lacks()

    def inside_bounds(self, dtype: torch.dtype) -> "Region":
        """This region, drawn back from the bounds by a step that `dtype` can tell.

        Many models clamp their input, and from torch 2.14 a clamp has no gradient at its limits:
        a coordinate that reached one would stay there.
        """
        self._lacks()

    def release(self, points: Tensor, inner: Any) -> Tensor:
        """Moves what `inner`, a region from `inside_bounds`, held back the rest of the way."""
        self._lacks()

    def without_bounds(self, x: Tensor) -> tuple["Region", tuple[Tensor, Tensor]]:
        """The whole ball around (B, D) inputs, and the bounds that this region was cut to."""
        self._lacks()

    # The published chains: HMC as in ops/hmc.py, and the step of each parameter's random walk.
    hmc_leapfrog: ClassVar[Callable[..., None]] = _lacks
    hmc_turn: ClassVar[Callable[..., None]] = _lacks
    published_steps: ClassVar[tuple[float, ...]]
