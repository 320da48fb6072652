"""The state of a sampler's step, and the pieces that let a step run with no help from the host.

A state is a tree of this package's objects, tuples and plain values, with tensors at the leaves. A
step changes it only by writing into those tensors, so it can be recorded once and replayed. A class
lists in `host_only` any attributes that no step uses.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

S = TypeVar("S")
PACKAGE = __name__.partition(".")[0]

witness: ContextVar[Any] = ContextVar("witness", default=None)  # while a graph is made or checked


def observed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """How a step calls a user's model or loss, whose last argument has a row for each input."""
    if (watching := witness.get()) is None:
        return function(*args, **kwargs)
    return watching.call(function, args, kwargs)


class Shared:
    """Something that a state may point to, but whose contents are no part of it."""

    def stand_in(self) -> object:
        """What a copy of the state holds in its place."""
        return self


class Scratch(Shared):
    """Named workspaces, each allocated at its first use. They carry nothing to the next step."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}

    def __call__(
        self,
        name: str,
        like: Tensor,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        key = name, tuple(like.shape if shape is None else shape), dtype or like.dtype
        return self.once(key, lambda: like.new_empty(key[1], dtype=key[2]))

    def once(self, key: Hashable, make: Callable[..., S], *arguments: Any) -> S:
        """For views too, which take as long to make as a small kernel takes to run."""
        if key not in self._made:
            self._made[key] = make(*arguments)
        return self._made[key]

    def stand_in(self) -> "Scratch":
        return Scratch()


class Meter(Shared):
    """Counts the passes of each of a batch's examples."""

    def __init__(self, report: Callable[[float], object] = lambda passes: None) -> None:
        self.passes, self._report = 0.0, report

    def add(self, passes: float) -> None:
        self.passes += passes
        self._report(passes)

    def stand_in(self) -> "Meter":
        return Meter()


class Timeline:
    """Reads and writes the rows of (steps, ...) tables, by a counter on the device."""

    def __init__(self, device: torch.device) -> None:
        self._step = torch.zeros(1, dtype=torch.int64, device=device)

    def read(self, table: Tensor, into: Tensor) -> Tensor:
        torch.index_select(table, 0, self._step, out=into[None])
        return into

    def write(self, table: Tensor, row: Tensor) -> None:
        table.index_copy_(0, self._step, row[None])

    def tick(self) -> None:
        self._step.add_(1)


class StateCopy(Generic[S]):
    """A copy of a state, with `convert` applied to each tensor.

    Two states have equal `layout`s if the same step does the same work on both.
    """

    def __init__(self, state: S, convert: Callable[[Tensor], Tensor]) -> None:
        self.tensors: list[Tensor] = []
        self.layout: list[object] = []
        self._convert = convert
        self._seen: dict[int, tuple[int, Any]] = {}
        self.state: S = self._copy(state)

    def twin_of(self, original: object) -> Any:
        return self._seen[id(original)][1]

    def _copy(self, node: Any) -> Any:
        if isinstance(node, tuple):
            return getattr(node, "_make", tuple)(map(self._copy, node))  # named tuples stay so
        is_ours = type(node).__module__.partition(".")[0] == PACKAGE
        if not is_ours and not isinstance(node, Tensor):
            self.layout.append(node if isinstance(node, Hashable) else id(node))
            return node
        if id(node) not in self._seen:
            twin = self._first_copy(node)
            self._seen[id(node)] = len(self._seen), twin
        number, twin = self._seen[id(node)]
        self.layout.append((type(node), number))
        return twin

    def _first_copy(self, node: Any) -> Any:
        if isinstance(node, Shared):
            return node.stand_in()
        if isinstance(node, Tensor):
            self.layout.append((node.shape, node.dtype))
            self.tensors.append(self._convert(node))
            return self.tensors[-1]
        twin, unused = copy.copy(node), getattr(node, "host_only", ())
        for name, part in vars(node).items():
            vars(twin)[name] = None if name in unused else self._copy(part)
        return twin
