"""Counts and times as people say them, and text for tables."""

import csv
import io
from collections.abc import Mapping, Sequence


def counted(count: int, noun: str = "example") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(max(1, round(seconds)), "second")


def notes_of(error: BaseException) -> str:
    """The advice that was added to an error, which `str` leaves out. Each note starts a line."""
    return "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))


def csv_text(rows: Sequence[Mapping[str, object]]) -> str:
    """The rows' keys are the headings."""
    writer = csv.DictWriter(text := io.StringIO(), {key: None for row in rows for key in row})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
