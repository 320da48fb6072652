"""Results as a figure."""

import io
import textwrap

from .results import Results
from .tables import departure_lines


def draw(results: Results) -> dict[str, bytes]:
    """The figure as PNG and as PDF."""
    from matplotlib.figure import Figure

    notes = textwrap.wrap(f"Departures from the paper: {'; '.join(departure_lines(results))}.", 150)
    figure = Figure(figsize=(9, 3.6 + 0.13 * len(notes)), layout="constrained")
    parts = results.parts()
    for axes, (part, entries) in zip(figure.subplots(1, len(parts)), parts.items(), strict=True):
        for title in dict.fromkeys(entry.column.title for entry in entries):
            curve = [entry for entry in entries if entry.column.title == title]
            counts, means = [e.column.iterations for e in curve], [e.mean for e in curve]
            spread = [entry.sd or 0 for entry in curve]
            axes.errorbar(counts, means, spread, marker="o", markersize=4, label=title)
        axes.set(title=part, xscale="log", xlabel="iterations (model calls)", ylabel="mean $Z_q$")
        axes.grid(alpha=0.3)
    figure.axes[0].legend()  # the left-hand curves meet, and so leave room
    figure.suptitle(results.title)
    figure.supxlabel("\n".join(notes), fontsize=7.5, x=0.01, ha="left", parse_math=False)
    files = {suffix: io.BytesIO() for suffix in ("png", "pdf")}
    for suffix, file in files.items():
        figure.savefig(file, format=suffix, dpi=130)
    return {suffix: file.getvalue() for suffix, file in files.items()}
