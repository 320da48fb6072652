"""A saved result: an .npz file of its tensors, with a JSON outline of the rest.

Reading one runs no code from it. Only this package's own records are rebuilt, from plain values.
"""

import dataclasses
import json
import math
import mimetypes
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..files import PathLike, check_format, parse, replacing
from ..messages import UsageError
from ..pickles import SETTLED

FORMAT, VERSION, OUTLINE = "qnorm-cuda saved result", 2, "outline"


def write_archive(result: object, path: PathLike) -> None:
    if Path(path).suffix.lower() != ".npz" and mimetypes.guess_type(Path(path).name)[0]:
        raise UsageError(
            f"save() writes an .npz file, which {Path(path).name} would hide: end the name in "
            ".npz. For a table, use to_frame().to_csv()"
        )
    arrays: dict[str, Any] = {}
    outline = {"format": FORMAT, "version": VERSION, "result": _encode(result, arrays)}
    arrays[OUTLINE] = np.frombuffer(json.dumps(outline).encode(), np.uint8)
    with replacing(Path(path).expanduser()) as file:
        np.savez_compressed(file, **arrays)


def read_archive(path: Path) -> Any:
    """Its tensors are on the CPU."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if OUTLINE not in arrays:
                raise zipfile.BadZipFile("it holds other data")
            outline = parse(arrays[OUTLINE].tobytes())
            check_format(outline, FORMAT, VERSION, path)
            return _decode(outline["result"], arrays)
    except UsageError:
        raise
    except Exception as error:  # a damaged file can fail in any of the decoders
        raise UsageError(
            f"{path} is damaged, or was not written by a result's save() ({error}): restore it "
            "from a copy, or choose another file"
        ) from error


def describe(value: object) -> str:
    """Text that is the same in every process, as the repr of a function is not."""
    if dataclasses.is_dataclass(value) and not callable(value):
        parts = [
            describe(part) if callable(part) else f"{field.name}={part!r}"
            for field, part in zip(dataclasses.fields(value), _fields(value).values(), strict=True)
            if field.repr
        ]
        return f"{type(value).__name__}({', '.join(parts)})"
    return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _is_record(kind: type) -> bool:
    is_plain = dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
    return is_plain and SETTLED.get(kind.__name__) is kind


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    """What JSON lacks becomes a table whose "is" says what it was. Code becomes its name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"is": "float", "text": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor | np.ndarray):
        tensor, name = torch.as_tensor(value).detach().cpu(), f"tensor_{len(arrays)}"
        is_brain = tensor.dtype == torch.bfloat16  # which NumPy lacks
        arrays[name] = (tensor.float() if is_brain else tensor).numpy()
        return {"is": "bfloat16" if is_brain else "tensor", "array": name}
    if _is_record(type(value)) and not any(map(callable, _fields(value).values())):
        fields = {name: _encode(part, arrays) for name, part in _fields(value).items()}
        return {"is": "record", "class": type(value).__name__, "fields": fields}
    if isinstance(value, Mapping):
        return {"is": "dict", "items": [_encode(list(item), arrays) for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(part, arrays) for part in value]
        return items if isinstance(value, list) else {"is": "tuple", "items": items}
    return describe(value)


def _decode(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match value:
        case list():
            return [_decode(part, arrays) for part in value]
        case {"is": "float", "text": text}:
            return float(text)
        case {"is": "tensor" | "bfloat16" as kind, "array": name}:
            tensor = torch.from_numpy(arrays[name])
            return tensor.bfloat16() if kind == "bfloat16" else tensor
        case {"is": "dict" | "tuple" as kind, "items": items}:
            return (dict if kind == "dict" else tuple)(_decode(items, arrays))
        case {"is": "record", "class": name, "fields": fields}:
            if name not in SETTLED or not _is_record(SETTLED[name]):
                raise ValueError(f"it holds a {name!r}, which this version of qnorm_cuda lacks")
            return SETTLED[name](**{key: _decode(part, arrays) for key, part in fields.items()})
        case dict():
            raise ValueError("a part of it is of an unknown kind")
    return value
