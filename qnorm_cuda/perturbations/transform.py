"""A user's own perturbation."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..messages import UsageError, require_count
from .box import Cube
from .inputs import Bounds, Inputs
from .region import Batch, Perturbation

# Never quite 1, so that int(n * parameter) is a valid choice among n. Gradients drive parameters
# to the walls, so there they also stay off 0, where an inverse CDF is infinite.
MARGIN = 2**-23
NO_GRADIENT = (
    "the transform has no gradient in its parameters ({}). Use ps_mh, which needs none, or in "
    "QNormLoss leave out differentiable=True; or write the function in differentiable torch"
)


class NoTransformGradient(UsageError):
    pass


@dataclass(frozen=True)
class Transform(Perturbation):
    """Any function of uniform parameters: brightness, blur, JPEG quality, a colour field.

    Attributes:
        function: From (N, ...) inputs and (N, dimensions) parameters in [0, 1) to inputs of the
            same shape. Its only randomness must be the parameters. `ps_hmc` differentiates it,
            and `ps_mh` and `mc` do not.
        dimensions: How many parameters it takes.
        differentiable: Whether `QNormLoss` should follow its gradient too.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    dimensions: int
    differentiable: bool = field(default=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(
                f"function must be (inputs, parameters) -> inputs, got {self.function!r}"
            )
        require_count("dimensions", self.dimensions, 1)

    @property
    def has_gradient(self) -> bool:  # type: ignore[override]
        return self.differentiable

    def summary(self, bounds: Bounds) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"Transform({name}, dimensions={self.dimensions}), not clamped"

    def place(self, inputs: Inputs) -> Callable[[Batch], "TransformCube"]:
        return lambda batch: TransformCube(batch, self)


class TransformCube(Cube):
    def __init__(self, batch: Batch, transform: Transform) -> None:
        super().__init__(batch, transform.dimensions)
        self.function, self.least = transform.function, MARGIN if batch.uses_gradient else 0.0
        if batch.uses_gradient:
            self._require_gradient()

    def write(self, inputs: Tensor, points: Tensor) -> None:
        changed = self._apply(self._parameters_at(points))
        inputs.view_as(changed).copy_(changed)

    def pull_back(self, points: Tensor, gradient: Tensor) -> Tensor:
        """It calls the function again, so that no graph is kept while the model runs."""
        leaf = self._parameters_at(points).requires_grad_()
        with torch.enable_grad():
            changed = self._apply(leaf.clone())
        (pulled,) = torch.autograd.grad(changed, leaf, gradient.view_as(changed).to(changed))
        return pulled.contiguous()

    def describe(self, points: Tensor) -> dict[str, Tensor]:
        return {"parameters": self._parameters_at(points)}

    def _parameters_at(self, points: Tensor) -> Tensor:
        return points.to(self.x).clamp(self.least, 1 - MARGIN)

    def _apply(self, parameters: Tensor) -> Tensor:
        rows = self.x.repeat_interleave(parameters.shape[1], dim=0)
        changed = self.function(rows, parameters.flatten(0, 1))
        if not isinstance(changed, Tensor) or changed.shape != rows.shape:
            got = tuple(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
            raise ValueError(
                f"the transform must return a tensor shaped like its input, "
                f"{tuple(rows.shape)}, got {got}"
            )
        if not changed.is_floating_point():
            raise TypeError(f"the transform must return floats on x's scale, got {changed.dtype}")
        return changed

    def _require_gradient(self) -> None:
        """Whatever fails only once the parameters ask for a gradient is the lack of one."""
        middle, inputs = self.new_points(1).fill_(0.5), self.x.flatten(1)[:, None].clone()
        self.write(inputs, middle)
        try:
            self.pull_back(middle, inputs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError) as error:
            raise NoTransformGradient(NO_GRADIENT.format(str(error).partition("\n")[0])) from error
