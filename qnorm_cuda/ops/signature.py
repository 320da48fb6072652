"""What an operator's tensors must look like, and the one check that guards every pointer.

Sizes are letters: B examples, K draws of each, D coordinates, or C channels of H×W pixels;
and T for the tiles that those coordinates or pixels make.
"""

import contextlib
import functools
import inspect
import operator
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

TILE_SIZE = 1024  # kTileSize in csrc/math/tile.h
FIXED_SIZES = {"2": 2, "3": 3, "4": 4, "5": 5, "10": 10}


def tiles_of(size: int) -> int:
    return -(-size // TILE_SIZE)


def tiles_in(sizes: dict[str, int], letters: list[str]) -> int:
    return tiles_of(sizes["D"] if "D" in letters else sizes["H"] * sizes["W"])


@dataclass(frozen=True)
class Spec:
    """A contiguous tensor. With no `dtype` it has the call's own, float32 or float64."""

    shape: str
    dtype: torch.dtype | None = None
    written: bool = False
    repeats_for_tiles: bool = False  # every tile holds the same value, so that none reads another's
    is_workspace: bool = False  # a kernel's own: what it leaves there means nothing


Rows = Annotated[Tensor, Spec("B K D")]
RowsOut = Annotated[Tensor, Spec("B K D", written=True)]
PerRow = Annotated[Tensor, Spec("B K")]
PerRowOut = Annotated[Tensor, Spec("B K", written=True)]
CountsOut = Annotated[Tensor, Spec("B K", torch.int64, written=True)]
PerTileOut = Annotated[Tensor, Spec("B K T", torch.float64, written=True)]
Sums = Annotated[Tensor, Spec("B K T 10", torch.float64, written=True, is_workspace=True)]
Edge = Annotated[Tensor, Spec("B D")]
Counters = Annotated[Tensor, Spec("B K 3", torch.int64)]

Layout = tuple[torch.Size, torch.dtype, torch.device]
layout_of = operator.attrgetter("shape", "dtype", "device")


class Signature:
    """The parameters of a twin: annotated tensors, the first in the call's dtype, then integers."""

    def __init__(self, twin: Callable[..., None]) -> None:
        self.name = twin.__name__
        hints = typing.get_type_hints(twin, include_extras=True)
        self.names = names = list(inspect.signature(twin).parameters)
        self.integers = [name for name in names if hints[name] is int]
        self.specs: dict[str, Spec] = {
            name: hints[name].__metadata__[0] for name in names if name not in self.integers
        }
        self._parameters = [(name, spec, spec.shape.split()) for name, spec in self.specs.items()]
        letters = (letter for _, _, shape in self._parameters for letter in shape)
        self.letters = [c for c in dict.fromkeys(letters) if c.isalpha() and c != "T"]
        self.written = [i for i, spec in enumerate(self.specs.values()) if spec.written]
        self._sizes_once = functools.lru_cache(self._sizes)

    def schema(self) -> str:
        tensors = [
            f"Tensor(a{i}!) {name}" if spec.written else f"Tensor {name}"
            for i, (name, spec) in enumerate(self.specs.items())
        ]
        return f"{self.name}({', '.join(tensors + [f'int {n}' for n in self.integers])}) -> ()"

    def in_order(self, first: Sequence[Any], named: dict[str, Any]) -> Sequence[Any]:
        """All the arguments, of which the `first` few were given by position."""
        rest = self.names[len(first) :]
        if len(named) == len(rest):
            with contextlib.suppress(KeyError):
                return [*first, *map(named.__getitem__, rest)]
        raise TypeError(f"{self.name} lacks or does not take {sorted(named.keys() ^ rest)}")

    def check(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """Raises unless the tensors fit. Returns their sizes, in order of first appearance."""
        tensors = arguments[: len(self.specs)]
        sizes = self._sizes(tuple(map(layout_of, tensors)))
        for name, tensor in zip(self.specs, tensors, strict=True):
            if not tensor.is_contiguous():
                raise ValueError(f"{self.name}: {name} must be contiguous: call .contiguous()")
        return sizes

    def check_once(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        """The same, but quicker for layouts that it has seen. Symbolic ones cannot use it."""
        if not all(map(Tensor.is_contiguous, tensors)):
            self.check(tensors)
        return self._sizes_once(tuple(map(layout_of, tensors)))

    def _sizes(self, layouts: tuple[Layout, ...]) -> tuple[int, ...]:
        _, call_dtype, call_device = layouts[0]
        if call_dtype not in (torch.float32, torch.float64):
            raise TypeError(f"{self.name} takes float32 or float64, got {call_dtype}")
        sizes = dict(FIXED_SIZES)
        for (name, spec, letters), layout in zip(self._parameters, layouts, strict=False):
            shape, dtype, device = layout
            if "T" in letters:
                sizes["T"] = tiles_in(sizes, self.letters)
            expected = tuple(map(sizes.setdefault, letters, shape))
            if len(letters) != len(shape) or expected != shape:
                wanted = ", ".join(f"{c}={sizes[c]}" if c in sizes else c for c in letters)
                raise ValueError(f"{self.name}: {name} must be ({wanted}), got {tuple(shape)}")
            if dtype != (spec.dtype or call_dtype):
                wanted = str(spec.dtype or call_dtype)
                raise TypeError(f"{self.name}: {name} must be {wanted}, got {dtype}")
            if device != call_device:
                raise ValueError(f"{self.name}: {name} must be on {call_device}, got {device}")
        return tuple(sizes[letter] for letter in self.letters)

    def pointers(self, tensors: Sequence[Tensor]) -> list[int]:
        """The tensors' addresses, once they are known to be aligned and safe to write."""
        pointers = list(map(Tensor.data_ptr, tensors))
        # The usual case, settled without a loop in Python: no dtype is wider than 8 bytes.
        if (
            len(set(pointers)) == len(pointers)
            and functools.reduce(operator.or_, pointers) % 8 == 0
        ):
            return pointers
        for (name, spec, _), tensor, pointer in zip(
            self._parameters, tensors, pointers, strict=False
        ):
            if pointer % tensor.itemsize:
                raise ValueError(f"{self.name}: {name} is not aligned to its dtype: clone it")
            if spec.written and pointers.count(pointer) > 1:
                raise ValueError(f"{self.name}: {name} is written, so it needs its own memory")
        return pointers
