"""Run folders: one run at a time, and settings that are never mixed."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..files import read_json, write_atomically, write_json, writing
from ..messages import UsageError, brief, warn

SETTINGS = "settings.json"
ENVELOPE = ("format", "version")
# The version of the algorithms. Raise it whenever a default method's seeded results change: a
# folder is then measured again, and never finished by a second algorithm. 1 had no `attack`.
PROTOCOL = 3
EARLIER = "protocol-"  # starts the name of the subfolder that keeps what an earlier one measured
MEASURED = r"journal|(results|sweep)\.json|examples\.csv|report\.html|(table|figure)\d*\.\w+"
RANDOM_DATA = " Random augmentation or a random sampler gives other data each time."


@contextlib.contextmanager
def claim_folder(
    folder: Path, kind: str, version: int, settings: Mapping[str, Any]
) -> Iterator[None]:
    """Holds a folder that is new, empty, or was made with the same settings.

    If `settings` have a "protocol", what an earlier one measured moves into a subfolder.
    """
    check_folder(folder, kind, version, settings)  # before the lock leaves a file in it
    lock = FileLock(folder / ".lock", timeout=0)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(Timeout):
            lock.acquire()
    if not lock.is_locked:
        raise UsageError(f"another run is using {folder}: wait for it, or choose another folder")
    try:
        stored = check_folder(folder, kind, version, settings)
        if stored and _is_outdated(stored, settings):
            _set_aside(folder, folder / f"{EARLIER}{protocol_of(stored)}")
            stored = None
        if not stored:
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


def protocol_of(stored: Mapping[str, Any]) -> int:
    """Before a folder stored one, the version of its format told."""
    return stored.get("protocol", stored["version"]) or 1


def subfolders_of_work(folder: Path) -> list[Path]:
    """The runs in a sweep's folder."""
    found = (path.parent for path in folder.glob(f"*/{SETTINGS}"))
    return sorted(path for path in found if not path.name.startswith(EARLIER))


def check_folder(
    folder: Path, kind: str, version: int, settings: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The stored settings, if the folder holds work. Raises if it holds anything else."""
    found = _contents(folder)  # first, since another run writes its settings before its work
    if stored := settings_of_work(folder, kind, version):
        if "protocol" in settings:
            stored["protocol"] = protocol_of(stored)
        if _is_outdated(stored, settings):  # it stored fewer settings
            settings = {k: v for k, v in settings.items() if stored.get(k) is not None}
            settings["protocol"] = stored["protocol"]
        require_same(stored, settings, folder)
    elif found:
        raise UsageError(
            f"{folder} holds other files, such as {found[0]!r}: choose a new or empty folder"
        )
    return stored


def _is_outdated(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    return "protocol" in settings and protocol_of(stored) < settings["protocol"]


def _set_aside(folder: Path, earlier: Path) -> None:
    """The folder keeps its old settings until all has moved, so a stop halfway is harmless."""
    files = [path for path in folder.iterdir() if re.fullmatch(MEASURED, path.name)]
    with writing(earlier):
        earlier.mkdir(exist_ok=True)
        write_atomically(earlier / SETTINGS, (folder / SETTINGS).read_bytes())
        for path in (*files, *subfolders_of_work(folder)):
            path.rename(earlier / path.name)
    warn(
        f"An earlier release began {folder}, and its methods have changed, so what they measured "
        f"is measured again. Its results are kept in {earlier}."
    )


def require_same(stored: Mapping[str, Any], settings: Mapping[str, Any], source: Path) -> None:
    before, now = json.loads(json.dumps([stored, settings]))  # tuples become lists
    changes = [
        f"{name} was {brief(before.get(name))} and is now {brief(value)}"
        for name, value in now.items()
        if before.get(name) != value
    ]
    if changes:
        is_other_data = any(change.startswith("data_checksum") for change in changes)
        raise UsageError(
            f"{source} was made with other settings: {'; '.join(changes)}. Nothing was changed. "
            f"Use those settings to resume, or choose another folder.{RANDOM_DATA * is_other_data}"
        )
