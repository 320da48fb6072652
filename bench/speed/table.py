"""The closing table, in Markdown."""

from dataclasses import dataclass

RIVALS = ("eager", "compiled")


@dataclass(frozen=True)
class Row:
    """`ratios` has each other contender's time over ours."""

    case: str
    device: str
    seconds: float
    ratios: dict[str, float]

    def cells(self) -> list[str]:
        ratios = dict(self.ratios)
        copy, floor = ratios.pop("copy", None), ratios.pop("floor", None)
        limit = f"{copy:.0%} of copy" if copy else f"{1 / floor:.2f}× floor" if floor else ""
        rivals = [times(ratios.pop(name)) if name in ratios else "" for name in RIVALS]
        others = ", ".join(f"{name} {times(ratio)}" for name, ratio in ratios.items())
        return [self.case, self.device, duration(self.seconds), limit, *rivals, others]


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 2 else 1 if ratio < 20 else 0}f}×"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def markdown(rows: list[Row]) -> list[str]:
    heads = ["Case", "On", "Ours", "Limit", "Eager", "Compiled", "Others"]
    lines = [heads, *(row.cells() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
