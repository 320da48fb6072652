"""Stored files: each is whole or absent, and names its format and version."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from .messages import UsageError

PathLike = str | os.PathLike[str]

DEEPEST = 64  # lists and tables within each other; the files that we write have under 10
TOO_DEEP = f"it is nested more than {DEEPEST} levels deep, which is the limit"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write into a message."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"could not write {path}: {error.strerror or error}. What was saved before is intact: "
            "make room or correct the path, and run the same command to go on"
        ) from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is whole, so a crash or a full disk loses nothing."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    write_atomically(path, (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode())


def parse(content: str | bytes, loads: Callable[[Any], Any] = json.loads) -> Any:
    """The document in JSON or other text. Raises ValueError if it is invalid or nested too deep."""
    try:
        level = [document := loads(content)]
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    for _ in range(DEEPEST + 1):
        if not (nested := [each for each in level if isinstance(each, dict | list)]):
            return document
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    try:
        document = parse(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"could not read {path}: {error}") from error
    check_format(document, kind, version, path)
    return document


def check_format(document: object, kind: str, version: int, source: Path) -> None:
    found = document if isinstance(document, Mapping) else {}
    if found.get("format") != kind or not isinstance(found.get("version"), int):
        raise UsageError(
            f"{source} should have the format {kind!r}, but has {found.get('format')!r}: "
            "choose another file or folder"
        )
    if found["version"] > version:
        raise UsageError(
            f"{source} has version {found['version']} of its format, and this qnorm_cuda reads up "
            f"to {version}: upgrade qnorm_cuda"
        )
