"""Inputs that are kept: pictures for the report, and the adversarial inputs as a data set."""

import base64
import heapq
import io
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch import Tensor

from ...files import replacing, writing
from ..journal import Row
from .batch import Batch, Sight
from .measurement import Exhibit

SHOWN = 6
LARGEST_SIDE = 256
INPUTS = "inputs.npz"


def _rank(exhibit: Exhibit, row: Row) -> tuple[float, ...]:
    return *exhibit.rank(row), -row["index"]


def leaders(exhibit: Exhibit, rows: Iterable[Row]) -> list[Row]:
    pictured = (row for row in rows if exhibit.key in row.get("pictures", ()))
    return heapq.nlargest(SHOWN, pictured, key=lambda row: _rank(exhibit, row))


class Gallery:
    """Gives pictures to each row that is among the leaders that this process has seen.

    Those include the leaders of the whole run, and their number grows as its logarithm.
    """

    def __init__(self) -> None:
        self._leaders: dict[str, list[tuple[float, ...]]] = defaultdict(list)

    def illustrate(self, exhibit: Exhibit, batch: Batch) -> None:
        sights, best = batch.sights[exhibit.key], self._leaders[exhibit.key]
        if batch.x.dim() != 4 or batch.x.shape[1] not in (1, 3):
            return
        seen = [
            (row, x) for row, x in zip(batch.rows, batch.x, strict=True) if row["index"] in sights
        ]
        best[:] = heapq.nlargest(SHOWN, [*best, *(_rank(exhibit, row) for row, _ in seen)])
        for row, x in seen:
            row.setdefault("pictures", {}).pop(exhibit.key, None)
            if _rank(exhibit, row) in best:
                row["pictures"][exhibit.key] = _pictures(x.cpu().float(), sights[row["index"]])


def _pictures(clean: Tensor, sight: Sight) -> Row:
    from ...zoo.preprocessing import to_picture

    def encode(pixels: Tensor) -> str:
        picture, content = to_picture(pixels), io.BytesIO()
        picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
        picture.save(content, "PNG")
        return base64.b64encode(content.getvalue()).decode()

    changed = sight.input.cpu().float()
    black, white = min(float(clean.min()), 0), max(float(clean.max()), 1)
    images = [(image - black) / (white - black) for image in (clean, changed)]
    if not sight.transform:
        images.append(
            0.5 + 0.5 * (changed - clean) / (changed - clean).abs().max().clamp_min(1e-12)
        )
    return sight._asdict() | {"input": list(map(encode, images))}


class SavedInputs:
    """A file for each example while the run lasts, so that a stopped run loses none."""

    def __init__(self, run: Path) -> None:
        self.run, self.folder = run, run / "journal" / "inputs"

    def path(self, row: Row) -> Path:
        return self.folder / f"{row['index']}.npz"

    def keep(self, batch: Batch) -> None:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        for row, y in zip(batch.rows, batch.y, strict=True):
            if sight := batch.sights["strongest"].get(row["index"]):
                with replacing(self.path(row)) as file:
                    np.savez(file, x=_array(sight.input), y=_array(y))

    def join(self, indices: list[int]) -> None:
        parts = [dict(np.load(self.path({"index": index}))) for index in indices]
        x, y = (np.stack([part[name] for part in parts]) for name in "xy")
        with replacing(self.run / INPUTS) as file:
            np.savez(file, x=x, y=y, index=indices)


def _array(values: Tensor) -> np.ndarray:
    """NumPy lacks bfloat16."""
    is_narrow = values.is_floating_point() and values.element_size() < 4
    return (values.float() if is_narrow else values).cpu().numpy()
