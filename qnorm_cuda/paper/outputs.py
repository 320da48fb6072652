"""The files that results are written to."""

from pathlib import Path

from ..files import write_atomically
from ..workflows.wording import csv_text
from .plots import draw
from .results import Results
from .tables import latex, markdown

CSV_VERSION = 1


def write_outputs(results: Results, run: Path) -> list[Path]:
    contents = {"md": markdown(results).encode(), "csv": as_csv(results).encode()}
    if results.experiment.kind == "figure":
        contents |= draw(results)
    else:
        contents["tex"] = latex(results).encode()
    files = {run / f"{results.stem}.{suffix}": content for suffix, content in contents.items()}
    for path, content in files.items():
        write_atomically(path, content)
    return list(files)


def as_csv(results: Results) -> str:
    records = [
        {
            "part": entry.column.part,
            "row": entry.row,
            "column": entry.column.title,
            "iterations": entry.column.iterations or None,
            "mean": entry.mean,
            "sd": entry.sd,
            "published": entry.published and entry.published.mean,
            "published_sd": entry.published and entry.published.sd,
            "difference": entry.difference,
            "seeds": entry.seeds,
            "images": entry.images,
            "sampling_error": entry.sampling_error,
            "flagged": entry.flagged,
            "departures": "; ".join(results.departures),
            "version": CSV_VERSION,
        }
        for entry in results.entries
    ]
    return csv_text(records)
