"""Taking some examples' rows out of a batch's regions and records, and putting them back.

Each of their tensors has a row for every example, or one row for all. A class lists any that are
laid out otherwise in `same_for_all`.
"""

import copy
from typing import Any

from torch import Tensor

from ..perturbations.region import Region
from .record import GradientWatch, Worst


def take_rows(whole: Any, rows: Tensor) -> Any:
    if isinstance(whole, Tensor):
        return whole if whole.shape[:1] in ((), (1,)) else whole[rows]
    if isinstance(whole, tuple):
        return tuple(take_rows(each, rows) for each in whole)
    if not isinstance(whole, Region | Worst | GradientWatch):
        return whole
    part, shared = copy.copy(whole), getattr(whole, "same_for_all", ())
    vars(part).update({k: take_rows(v, rows) for k, v in vars(whole).items() if k not in shared})
    return part


def put_rows(whole: Worst | GradientWatch, rows: Tensor, part: Any) -> None:
    for name, value in vars(whole).items():
        if isinstance(value, Tensor):
            value[rows] = vars(part)[name]
