"""A user's own perturbation."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..messages import require_count
from .box import Cube
from .inputs import Inputs
from .region import Batch, Perturbation


@dataclass(frozen=True)
class Transform(Perturbation):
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
        require_count("dimensions", self.dimensions, 1)

    def place(self, inputs: Inputs) -> Callable[[Batch], "TransformCube"]:
        return lambda batch: TransformCube(batch, self)


class TransformCube(Cube):
    def __init__(self, batch: Batch, transform: Transform) -> None:
        super().__init__(batch, transform.dimensions)
        self.function = transform.function

    def write(self, inputs: Tensor, points: Tensor) -> None:
        rows = self.x.repeat_interleave(points.shape[1], dim=0)
        changed = self.function(rows, self._below_one(points).flatten(0, 1))
        if not isinstance(changed, Tensor) or changed.shape != rows.shape:
            got = tuple(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
            raise ValueError(
                f"the transform must return a tensor shaped like its input, "
                f"{tuple(rows.shape)}, got {got}"
            )
        if not changed.is_floating_point():
            raise TypeError(f"the transform must return floats on x's scale, got {changed.dtype}")
        inputs.view_as(rows).copy_(changed)

    def describe(self, points: Tensor) -> dict[str, Tensor]:
        return {"parameters": self._below_one(points)}

    def _below_one(self, points: Tensor) -> Tensor:
        """Never quite 1, so that int(n * parameter) is a valid choice among n."""
        return points.to(self.x).clamp_max(1 - 2**-23)
