"""Runs each native kernel and its twin on the same made-up arguments, and compares them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .operator import OPERATORS, Operator
from .signature import FIXED_SIZES, tiles_of

SIZES = {"K": 2, "D": 1030, "L": 5, "S": 2, "P": 6, "H": 29, "W": 37, "Y": 9, "X": 14}  # or else 3
NUMBERS = {"points": 7, "pad_height": 4, "pad_width": 5, "draws": 2, "moves": 2, "q": 3}  # or 1
NUMBERS |= dict.fromkeys(["nearest", "padding", "align_corners", "by_margin", "least"], 0)
MOST_TIES = 0.005  # the share of warped pixels that may round to another neighbour
TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-9}


def _cycle(*values: float) -> Callable[[Tensor], Tensor]:
    return lambda u: u.new_tensor(values).repeat(u.numel())[: u.numel()].view_as(u)


# Maps uniform noise to a valid value of the parameter of this name. Others lie in (-1, 1).
VALID: dict[str, Callable[[Tensor], Tensor]] = {
    "lower": lambda u: -1 - u,
    "upper": lambda u: 1 + u,
    "step_size": lambda u: 0.1 + u,
    **dict.fromkeys(["counter", "round_counter"], lambda u: u * 2**53),
    "labels": lambda u: u * 2,
    "rivals": lambda u: u * 5 - 2,
    "schedule": lambda u: u * u.new_tensor([0.9, 30, 1, 1])[: u.shape[1]],
    "products": lambda u: 4 * (u @ u.mT),
    "headings": lambda u: u @ u.mT,
    "figures": lambda u: torch.cat(
        [u[:1].round(), 0.1 + u[1:3], (2 * u[3:4]).round(), 0.1 + u[4:]]
    ),
    "measured": lambda u: u + u.new_tensor([1, 2.2, -0.5, -0.5])[:, None, None],
    "slack": lambda u: u * (u > 0.3),
    "spread": lambda u: 0.5 + 9 * u,
    "path": lambda u: u * (u > 0.2),
    "accepted": lambda u: u * 3,
    "elite": lambda u: u / 4,  # so that some crowd others
    "points": lambda u: 1.3 * u**6,
    "starts": lambda u: 1 + 3 * u,
    "logits": lambda u: 60 * u,
    "q": _cycle(0.5, 3, 1000),
    **dict.fromkeys(["tilt", "tilts"], lambda u: (16 * u - 8).sinh() / 50),  # flat to steep
    "component": lambda u: u * 3,
    "point": lambda u: u * 7,
    **dict.fromkeys(["power", "steepness"], lambda u: 1 + 9 * u),
    "rate": lambda u: u * 0.9,
    "free": lambda u: u > 0.1,
    "hinge": lambda u: (3 * u).floor() - 1,
    "dimensions": lambda u: 3 + 1000 * u**4,
    "radius": lambda u: 20 * u * (u > 0.3),
    **dict.fromkeys(["cube", "step_squares", "tilt_squares"], lambda u: u),
    "ranges": _cycle(0.5, 0.9, 1.1, -30, 30),
    "sums": lambda u: 1 + u,
    "kinetic": lambda u: _cycle(0, 1e4)(u[..., 0])[..., None].expand_as(u),  # reject, accept, ...
    "worst_log_loss": lambda u: u - 0.5,
}


def example_arguments(
    operator: Operator[...], dtype: torch.dtype, seed: int = 0, **sizes: int
) -> list[Any]:
    """Valid CPU arguments for any operator, from its signature. Leaves the global RNG alone."""
    sizes = FIXED_SIZES | SIZES | NUMBERS | sizes
    sizes["T"] = tiles_of(sizes["D"])
    generator = torch.Generator().manual_seed(seed)
    arguments: list[Any] = []
    for name, spec in operator.signature.specs.items():
        shape = [sizes.get(letter, 3) for letter in spec.shape.split()]
        noise = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        if spec.repeats_for_tiles:
            noise = noise.narrow(spec.shape.split().index("T"), 0, 1).expand(shape)
        value = VALID.get(name, lambda u: 2 * u - 1)(noise)
        arguments.append(value.to(spec.dtype or dtype).contiguous())
    return arguments + [
        kind(sizes.get(name, 1)) for name, kind in operator.signature.numbers.items()
    ]


def copy_to(arguments: list[Any], device: torch.device) -> list[Any]:
    return [a.to(device, copy=True) if isinstance(a, Tensor) else a for a in arguments]


def compare_with_twin(operator: Operator[...], arguments: list[Any], device: torch.device) -> None:
    """Raises AssertionError where the kernel on `device` departs from the twin on the CPU."""
    native, twin = copy_to(arguments, device), copy_to(arguments, torch.device("cpu"))
    operator("native", *native)
    operator("torch", *twin)
    tolerance = TOLERANCES[arguments[0].dtype]
    for name, actual, expected in zip(operator.signature.specs, native, twin, strict=False):
        if operator.signature.specs[name].is_workspace:
            continue
        slack = tolerance if expected.is_floating_point() else 0
        actual = actual.cpu()
        if name == "warped":
            ties = (actual - expected).abs() > slack
            actual = expected.where(ties & (ties.double().mean() < MOST_TIES), actual)
        try:
            torch.testing.assert_close(actual, expected, rtol=slack, atol=slack, equal_nan=True)
        except AssertionError as error:
            raise AssertionError(
                f"{operator.name} and its twin differ in {name}: {error}"
            ) from None


def check_kernels(device: torch.device) -> None:
    for operator in OPERATORS.values():
        for dtype in TOLERANCES:
            for size in (37, SIZES["D"]):  # short rows have kernels of their own
                compare_with_twin(operator, example_arguments(operator, dtype, D=size), device)
