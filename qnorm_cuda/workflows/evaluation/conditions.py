"""What all the measurements of one evaluation share: the noise, and how the model is called."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ... import api
from ...messages import UsageError, brief
from ...zoo.examples import checksum
from ..folders import PROTOCOL
from .table import SIZES


@dataclass(frozen=True)
class Conditions:
    """The noise's size, `bounds` and `extra` may have a row for each example.

    Attributes:
        is_plain: Whether the noise was given as `eps=`, which its settings record apart.
    """

    noise: Any
    is_plain: bool
    bounds: api.Bounds
    extra: Mapping[str, Tensor]
    options: api.Options

    @property
    def is_ball(self) -> bool:
        """Whether `pgd` and `attack` can search it."""
        return isinstance(self.noise, api.LinfBall | api.L2Ball)

    @property
    def norm(self) -> float:
        """Of a ball."""
        return 2 if isinstance(self.noise, api.L2Ball) else math.inf

    @property
    def has_classes(self) -> bool:
        """With the user's own loss there are none, and so no accuracies."""
        return self.options["loss"] is None

    @property
    def sampler(self) -> Callable[..., api.Estimate]:
        return api.ps_hmc if self.noise.has_gradient else api.ps_mh

    def logits(self, model: api.Forward, x: Tensor) -> Tensor:
        options = self.options
        return api.predict(model, x, dict(self.extra), options["outputs"], options["batch_size"])

    def for_examples(self, indices: list[int], x: Tensor, count: int | None) -> "Conditions":
        """For inputs like x, which are at these `indices` among `count`, if that is known."""

        def pick(name: str, rows: Any) -> Any:
            if len(rows) <= max(indices) or count not in (None, len(rows)):
                raise UsageError(
                    f"{name} has {len(rows):,} rows, but it needs one for each of the data's "
                    f"{f'{count:,} ' if count else ''}examples, in their order"
                )
            return [rows[i] for i in indices] if isinstance(rows, Sequence) else rows[indices]

        return replace(
            self._with_each_side(lambda v: _numbers(pick("eps, sigma or bounds", v)), x.dim()),
            extra={name: pick(f"extra[{name!r}]", rows) for name, rows in self.extra.items()},
        )

    def settings(self, dimensions: int) -> dict[str, Any]:
        """All that changes the results of inputs with so many dimensions, as JSON can hold it."""
        short = self._with_each_side(
            lambda v: f"{brief(v)} ({checksum([_numbers(v)])})", dimensions
        )
        return {
            "protocol": PROTOCOL,
            "extra": {name: checksum([rows]) for name, rows in self.extra.items()} or None,
            "perturbation": "linf" if self.is_plain else api.describe(short.noise),
            "gradient": self.noise.has_gradient,
            "eps": _plain(short.noise.eps) if self.is_plain else None,
            "size": None if self.is_plain else size_argument(self.noise),
            "loss": None if self.has_classes else api.describe(self.options["loss"]),
            "bounds": None if short.bounds is None else [_plain(side) for side in short.bounds],
            "outputs": self.options["outputs"],
            "precision": self.options["precision"],
            "seed": int(self.options["seed"] or 0),
        }

    def _with_each_side(self, change: Callable[[Any], Any], dimensions: int) -> "Conditions":
        """Changes whichever of eps, sigma and the bounds differ by example."""

        def changed(value: Any) -> Any:
            has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
            # One row tells, and converting them all for each batch would take the square.
            is_by_example = has_rows and len(value) > 1 and _numbers(value[:1]).dim() == dimensions
            return change(value) if is_by_example else value

        bounds: Any = self.bounds if self.bounds is None else tuple(map(changed, self.bounds))
        noise = self.noise
        if sizes := {name: changed(getattr(noise, name)) for name in SIZES if hasattr(noise, name)}:
            noise = replace(noise, **sizes)
        return replace(self, noise=noise, bounds=bounds)


def size_argument(noise: api.Perturbation) -> list[Any] | None:
    """The name and value of its argument, if one number says how large it is."""
    sizes = ((name, getattr(noise, name, None)) for name in SIZES)
    return next(([name, float(v)] for name, v in sizes if isinstance(v, int | float)), None)


def _numbers(value: Any) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"eps and bounds must be made of numbers, got {value!r}") from None


def _plain(value: api.PerChannel | str | None) -> Any:
    if value is None or isinstance(value, str):
        return value
    numbers = _numbers(value)
    return numbers.tolist() if numbers.isfinite().all() else str(numbers.tolist())
