"""Tables: of numbers, for pandas, and of text, for a terminal, a page or a paper."""

import html
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from ..messages import require_extra

if TYPE_CHECKING:
    from pandas import DataFrame

IN_DOUBT = "in doubt"  # in place of a ± that would mislead
WITHHELD = "withheld"
AS_IS = 'class="tex2jax_ignore mathjax_ignore"'  # or notebooks would typeset dollar signs
MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]<>|$&~]")

GREEK = {
    letter: f"$\\{name.capitalize() if letter.isupper() else name}$"
    for letter in "αβγδζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
    for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
}
# LaTeX has no commands for the letters that look like Latin ones.
GREEK |= zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)  # noqa: RUF001
SYMBOLS = "varepsilon epsilon varsigma mu ell times pm leq geq infty"
LETTERS = "ss o O ae AE l L"
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would be arguments of the line break before
    "*": "{*}",
    "−": "$-$",
    "\N{EN DASH}": "--",
    "†": r"$^\dagger$",
    **GREEK,
    **{c: f"{{\\{name}}}" for c, name in zip("ßøØæÆłŁ", LETTERS.split(), strict=True)},
    **{sign: f"$\\{name}$" for sign, name in zip("εϵςµℓ×±≤≥∞", SYMBOLS.split(), strict=True)},
}
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def shown(value: float, form: str) -> str:
    return WITHHELD if math.isnan(value) else format(value, form)


def to_numpy(values: Tensor) -> np.ndarray:
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()


def long_frame(columns: Mapping[str, Any]) -> "DataFrame":
    """A row for each example and q, from columns that broadcast to (len(q), B)."""
    require_extra("evaluate", "pandas")
    import pandas

    arrays = (to_numpy(c) if isinstance(c, Tensor) else np.asarray(c) for c in columns.values())
    flat = [array.T.flatten() for array in np.broadcast_arrays(*arrays)]
    return pandas.DataFrame(dict(zip(columns, flat, strict=True)))


def latex_text(text: str) -> str:
    """ASCII that pdflatex takes with no package. A letter that it lacks becomes its code point."""

    def letter(character: str) -> str:
        if character in LATEX or character.isascii():
            return LATEX.get(character, character)
        parts = unicodedata.normalize("NFD", character)
        if parts[0].isascii() and parts[1:] in ACCENTS:
            return f"\\{ACCENTS[parts[1:]]}{{{parts[0]}}}"
        return f"(U+{ord(character):04X})"

    return "".join(map(letter, text)).replace(r"\ell$$\infty", r"\ell_\infty")


class Table(NamedTuple):
    """Cells as a reader sees them. The first `names` columns hold text, and the others figures.

    Every form escapes its text.
    """

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1
    notes: Sequence[str] = ()
    caption: str = ""

    def text(self) -> str:
        return "\n".join([*map("  ".join, self._padded([self.headings, *self.rows])), *self.notes])

    def markdown(self) -> str:
        rule = [":--" if side == "l" else "--:" for side in self._sides]
        rows = [[MARKDOWN_SPECIALS.sub(r"\\\g<0>", cell) for cell in row] for row in self.rows]
        lines = [f"| {' | '.join(row)} |" for row in self._padded([self.headings, rule, *rows])]
        return "\n".join([*lines, *(f"\n{note}" for note in self.notes)]) + "\n"

    def latex(self) -> str:
        """A `tabular` that needs no package."""

        def line(cells: Sequence[str]) -> str:
            texts = list(map(latex_text, cells))
            for number in range(self.names, len(texts)):
                text = re.sub(r"(?<=\d)e\+?(-?)0*(\d+)", r"$\\times10^{\1\2}$", texts[number])
                texts[number] = re.sub(r"^Z\\_([^,]+)", r"$Z$\\textsubscript{\1}", text)
            return " & ".join(texts) + r" \\"

        across = rf"\multicolumn{{{len(self.headings)}}}{{l}}"
        notes = [rf"{across}{{\footnotesize {latex_text(note)}}} \\" for note in self.notes]
        body = [r"\hline", line(self.headings), r"\hline", *map(line, self.rows), r"\hline", *notes]
        return "\n".join([rf"\begin{{tabular}}{{{self._sides}}}", *body, "\\end{tabular}\n"])

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            starts = [f'<{tag} style="text-align: left">'] * self.names + [f"<{tag}>"] * len(cells)
            pairs = zip(starts, map(html.escape, cells), strict=False)
            return f"<tr>{''.join(f'{start}{cell}</{tag}>' for start, cell in pairs)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return (
            f"<table {AS_IS}><caption>{html.escape(self.caption)}</caption>"
            f"<thead>{line('th', self.headings)}</thead><tbody>{body}</tbody></table>"
        ) + "".join(f"<p {AS_IS}>{html.escape(note)}</p>" for note in self.notes)

    @property
    def _sides(self) -> str:
        return ("l" * self.names).ljust(len(self.headings), "r")

    def _padded(self, rows: list[Sequence[str]]) -> list[list[str]]:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        forms = [f"{'<' if n < self.names else '>'}{width}" for n, width in enumerate(widths)]
        return [list(map(format, row, forms)) for row in rows]
