"""What an operator's tensors must look like, and the one check that guards every pointer.

Sizes are letters: B examples, K draws of each, D coordinates, or C channels of H×W pixels;
and T for the tiles that D coordinates make.
"""

import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

TILE_SIZE = 1024  # kTileSize in csrc/math/tile.h
SLOTS = 10  # kSlots in csrc/math/phases.h
FIXED_SIZES = {str(size): size for size in range(SLOTS + 1)}


def tiles_of(size: int) -> int:
    return -(-size // TILE_SIZE)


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
CountersOut = Annotated[Tensor, Spec("B K 3", torch.int64, written=True)]
WideOut = Annotated[Tensor, Spec("B K", torch.float64, written=True)]


class Signature:
    """The parameters of a twin: annotated tensors, the first in the call's dtype, then numbers.

    A named tuple of such tensors, like a sampler's state, stands for its fields.
    """

    def __init__(self, twin: Callable[..., None]) -> None:
        self.name, self.parameters = twin.__name__, inspect.get_annotations(twin)
        del self.parameters["return"]
        self._groups = {name for name, hint in self.parameters.items() if hasattr(hint, "_fields")}
        hints: dict[str, Any] = {}
        for name, hint in self.parameters.items():
            hints |= inspect.get_annotations(hint) if name in self._groups else {name: hint}
        self.names = list(hints)
        self.numbers = {name: hint for name, hint in hints.items() if hint in (int, float)}
        self.specs: dict[str, Spec] = {
            name: typing.get_args(hints[name])[1] for name in hints if name not in self.numbers
        }
        letters = (letter for spec in self.specs.values() for letter in spec.shape.split())
        self.letters = [c for c in dict.fromkeys(letters) if c.isalpha() and c != "T"]
        self.written = [i for i, spec in enumerate(self.specs.values()) if spec.written]

    def schema(self) -> str:
        tensors = [
            f"Tensor(a{i}!) {name}" if spec.written else f"Tensor {name}"
            for i, (name, spec) in enumerate(self.specs.items())
        ]
        numbers = [f"{kind.__name__} {name}" for name, kind in self.numbers.items()]
        return f"{self.name}({', '.join(tensors + numbers)}) -> ()"

    def in_order(self, first: Sequence[Any], named: dict[str, Any]) -> Sequence[Any]:
        """A value for each of `names`, from those given by position and then by name."""
        flat: list[Any] = []
        for each in first:
            flat += each if isinstance(each, tuple) else (each,)
        rest = self.names[len(flat) :]
        if len(flat) + len(named) != len(self.names) or not all(map(named.__contains__, rest)):
            raise TypeError(f"{self.name} lacks or does not take {sorted(named.keys() ^ rest)}")
        return [*flat, *map(named.__getitem__, rest)]

    def grouped(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The reverse: the arguments as the twin takes them."""
        given = dict(zip(self.names, arguments, strict=True))
        return {
            name: hint._make(map(given.get, hint._fields)) if name in self._groups else given[name]
            for name, hint in self.parameters.items()
        }

    def check(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """Raises unless the tensors fit. Returns their sizes, in order of first appearance."""
        first, sizes = arguments[0], dict(FIXED_SIZES)
        if first.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"{self.name} takes float32 or float64, got {first.dtype}")
        for (name, spec), tensor in zip(self.specs.items(), arguments, strict=False):
            must, letters, shape = f"{self.name}: {name} must be", spec.shape.split(), tensor.shape
            if "T" in letters:
                sizes["T"] = tiles_of(sizes["D"])
            if len(letters) != len(shape) or tuple(map(sizes.setdefault, letters, shape)) != shape:
                wanted = ", ".join(f"{c}={sizes[c]}" if c in sizes else c for c in letters)
                raise ValueError(f"{must} ({wanted}), got {tuple(shape)}")
            if tensor.dtype != (spec.dtype or first.dtype):
                raise TypeError(f"{must} {spec.dtype or first.dtype}, got {tensor.dtype}")
            if tensor.device != first.device:
                raise ValueError(f"{must} on {first.device}, got {tensor.device}")
            if not tensor.is_contiguous():
                raise ValueError(f"{must} contiguous: call .contiguous()")
        return tuple(sizes[letter] for letter in self.letters)

    def check_words(self, arguments: Sequence[Any]) -> None:
        """Raises unless a kernel can take the tensors' addresses, and the numbers' bits."""
        pointers = [tensor.data_ptr() for tensor in arguments[: len(self.specs)]]
        for (name, spec), tensor in zip(self.specs.items(), arguments, strict=False):
            if tensor.data_ptr() % tensor.itemsize:
                raise ValueError(f"{self.name}: {name} is not aligned to its dtype: clone it")
            if spec.written and pointers.count(tensor.data_ptr()) > 1:
                raise ValueError(f"{self.name}: {name} is written, so it needs its own memory")
        for name, value in zip(self.numbers, arguments[len(self.specs) :], strict=True):
            if isinstance(value, float) != (self.numbers[name] is float):
                raise TypeError(f"{self.name}: {name} must be {self.numbers[name]}, got {value!r}")
