"""Run folders: one run at a time, and settings that are never mixed."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..files import read_json, write_json, writing
from ..messages import UsageError, brief

SETTINGS = "settings.json"
ENVELOPE = ("format", "version")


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


def settings_of_work(folder: Path, kind: str, version: int) -> dict[str, Any] | None:
    """Those that a folder's work was done with, if it holds any."""
    if not (folder / SETTINGS).exists():
        return None
    stored = read_json(folder / SETTINGS, kind, version)
    # A run that stopped before it saved anything has nothing to protect.
    return stored if _contents(folder) else None


def _contents(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("[!.]*") if path.name != SETTINGS]


def _check_folder(folder: Path, kind: str, version: int, settings: Mapping[str, Any]) -> bool:
    """Whether the folder holds work that has these settings. Raises if it holds anything else."""
    found = _contents(folder)  # first, since another run writes its settings before its work
    if stored := settings_of_work(folder, kind, version):
        require_same(stored, settings, folder)
    elif found:
        raise UsageError(
            f"{folder} holds other files, such as {found[0]!r}: choose a new or empty folder"
        )
    return stored is not None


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
