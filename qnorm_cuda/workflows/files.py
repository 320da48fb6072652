"""Run folders: files that are whole or absent, and settings that are never mixed."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from ..messages import UsageError, brief
from ..zoo.formats import check_format

SETTINGS = "settings.json"
ENVELOPE = ("format", "version")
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


@contextlib.contextmanager
def claim_folder(
    folder: Path, kind: str, version: int, settings: Mapping[str, Any]
) -> Iterator[None]:
    """Holds a folder that is new, empty, or was made with the same settings."""
    _check_folder(folder, kind, version, settings)  # before the lock leaves a file in it
    lock = FileLock(folder / ".lock", timeout=0)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(Timeout):
            lock.acquire()
    if not lock.is_locked:
        raise UsageError(f"another run is using {folder}: wait for it, or choose another folder")
    try:
        if not _check_folder(folder, kind, version, settings):
            write_json(folder / SETTINGS, {"format": kind, "version": version, **settings})
        yield
    finally:
        lock.release()


def _check_folder(folder: Path, kind: str, version: int, settings: Mapping[str, Any]) -> bool:
    """Whether the folder holds work that has these settings. Raises if it holds anything else."""
    found = [path.name for path in folder.glob("[!.]*") if path.name != SETTINGS]
    if (folder / SETTINGS).exists():
        stored = read_json(folder / SETTINGS, kind, version)
        if found:  # a run that stopped before it saved anything has nothing to protect
            require_same(stored, settings, folder)
    elif found:
        raise UsageError(
            f"{folder} holds other files, such as {found[0]!r}: choose a new or empty folder"
        )
    return bool(found)


def require_same(stored: Mapping[str, Any], settings: Mapping[str, Any], source: Path) -> None:
    before, now = json.loads(json.dumps([stored, settings]))  # tuples become lists
    changes = [
        f"{name} was {brief(before.get(name))} and is now {brief(value)}"
        for name, value in now.items()
        if before.get(name) != value
    ]
    if changes:
        raise UsageError(
            f"{source} was made with other settings: {'; '.join(changes)}. Nothing was changed. "
            "Use those settings to resume, or choose another folder"
        )
