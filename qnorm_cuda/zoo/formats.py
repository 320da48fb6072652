"""Every stored file names its format and version."""

from collections.abc import Mapping
from pathlib import Path

from ..messages import UsageError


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
