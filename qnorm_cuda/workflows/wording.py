"""Counts and times as people say them, and text for tables."""

import csv
import io
import unicodedata
from collections.abc import Mapping, Sequence

GREEK = {
    letter: f"$\\{name.capitalize() if letter.isupper() else name}$"
    for letter in "αβγδζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
    for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
}
# LaTeX has no commands for the letters that look like Latin ones.
GREEK |= zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)  # noqa: RUF001
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would be arguments of the line break before
    "*": "{*}",
    **GREEK,
    "ε": r"$\varepsilon$",
    "ϵ": r"$\epsilon$",
    "ς": r"$\varsigma$",
    "µ": r"$\mu$",
    "ℓ": r"$\ell$",
    "∞": r"$_\infty$",
    "×": r"$\times$",
    "±": r"$\pm$",
    "−": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "†": r"$^\dagger$",
}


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


def latex_text(text: str) -> str:
    return text.translate(str.maketrans(LATEX))


def csv_text(rows: Sequence[Mapping[str, object]]) -> str:
    """The first row's keys are the headings."""
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
