"""A user's own perturbation."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..messages import require_whole
from ..target.target import Target
from .cube import CubePerturbation, CubeRegion


@dataclass(frozen=True)
class Transform(CubePerturbation):
    """Any function of a few uniform parameters: brightness, blur, fog, JPEG quality.

    Attributes:
        function: From (N, ...) inputs and (N, dimensions) parameters in [0, 1] to inputs of the
            same shape. It needs no gradient, and its only randomness must be the parameters.
        dimensions: How many parameters it takes.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    dimensions: int

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(
                f"function must be (inputs, parameters) -> inputs, got {self.function!r}"
            )
        require_whole("dimensions", self.dimensions, 1)

    def around(self, target: Target) -> "TransformRegion":
        return TransformRegion(target, self)


class TransformRegion(CubeRegion):
    def __init__(self, target: Target, transform: Transform) -> None:
        super().__init__(target, transform.dimensions)
        self.function, self.published_steps = transform.function, (0.25,) * transform.dimensions

    def write(self, inputs: Tensor, cube: Tensor) -> None:
        rows = self.x.repeat_interleave(cube.shape[1], dim=0)
        changed = self.function(rows, self.parameters(cube).flatten(0, 1))
        if not isinstance(changed, Tensor) or changed.shape != rows.shape:
            got = tuple(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
            raise ValueError(
                f"the transform must return a tensor shaped like its input, "
                f"{tuple(rows.shape)}, got {got}"
            )
        if not changed.is_floating_point():
            raise TypeError(f"the transform must return floats on x's scale, got {changed.dtype}")
        inputs.view_as(rows).copy_(changed)

    def parameters(self, cube: Tensor) -> Tensor:
        """Never quite 1, so that int(n * parameter) is a valid choice among n."""
        return cube.to(self.x).clamp_max(1 - 2**-23)

    def describe(self, cube: Tensor) -> dict[str, Tensor]:
        return {"parameters": self.parameters(cube)}
