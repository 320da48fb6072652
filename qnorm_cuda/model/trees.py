"""The tensors inside nested tuples, lists, mappings and dataclasses, as models return them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor


def leaves(tree: Any) -> Iterator[Any]:
    if (parts := _parts(tree)) is None:
        yield tree
    else:
        for part in parts.values():
            yield from leaves(part)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[..., Tensor], tree: Any, *others: Any) -> Any:
    """`tree` with `function` of each tensor, and of those at the same place in the `others`."""
    if isinstance(tree, Tensor):
        return function(tree, *others)
    parts, beside = _parts(tree) or {}, [_parts(other) or {} for other in others]
    new = {
        name: map_tensors(function, part, *(other[name] for other in beside))
        for name, part in parts.items()
    }
    if all(new[name] is part for name, part in parts.items()):
        return tree
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(list(new.values()))
    if isinstance(tree, Mapping):
        twin = copy.copy(tree) if isinstance(tree, dict) else {}
        for name, part in new.items():  # transformers' outputs refuse `update`
            twin[name] = part
        return twin
    record = copy.copy(tree)
    for name, part in new.items():
        object.__setattr__(record, name, part)  # it may be frozen
    return record


def _parts(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return tree
    if dataclasses.is_dataclass(type(tree)):
        return {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
    return None
