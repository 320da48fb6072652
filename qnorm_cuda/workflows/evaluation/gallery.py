"""The most fragile examples, and their pictures."""

import base64
import heapq
import io
import math
from collections.abc import Iterable

from torch import Tensor

from ..journal import Row

SHOWN = 6
LARGEST_SIDE = 256

Fragility = tuple[bool, bool, float, int]


def fragility(row: Row) -> Fragility:
    """First those that were right and were broken, and then by the height of their whole curve.

    The worst loss alone would not do: it is often largest where the model is surest.
    """
    height = float(sum(row["log_value"]))
    height = -math.inf if math.isnan(height) else height
    return row.get("predicted") == row.get("label"), not row.get("robust"), height, -row["index"]


def most_fragile(rows: Iterable[Row]) -> list[Row]:
    return heapq.nlargest(SHOWN, (row for row in rows if "pictures" in row), key=fragility)


class Gallery:
    """Gives pictures to each row that is among the most fragile that this process has seen.

    Those include the most fragile of the whole run, and their number grows as its logarithm.
    """

    def __init__(self) -> None:
        self._leaders: list[Fragility] = []

    def illustrate(self, rows: list[Row], x: Tensor, worst_input: Tensor) -> None:
        if x.dim() != 4 or x.shape[1] not in (1, 3):
            return
        self._leaders = heapq.nlargest(SHOWN, [*self._leaders, *map(fragility, rows)])
        for row, clean, worst in zip(rows, x.cpu().float(), worst_input.cpu().float(), strict=True):
            if fragility(row) in self._leaders:
                row["pictures"] = self._pictures(clean, worst, not row["worst_transform"])

    def _pictures(self, clean: Tensor, worst: Tensor, shows_change: bool) -> dict[str, str]:
        black, white = min(float(clean.min()), 0), max(float(clean.max()), 1)
        images = {"clean": clean, "worst": worst}
        images = {name: (image - black) / (white - black) for name, image in images.items()}
        if shows_change:
            change = worst - clean
            images["change"] = 0.5 + 0.5 * change / change.abs().max().clamp_min(1e-12)
        return {name: _encode(image) for name, image in images.items()}


def _encode(pixels: Tensor) -> str:
    from ...zoo.preprocessing import to_picture

    picture, content = to_picture(pixels), io.BytesIO()
    picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    picture.save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()
