"""What a measurement is. They live in `measurements/`, and nothing else names them."""

import abc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...api import Table
from ..journal import Row
from .batch import Batch
from .conditions import Conditions
from .summary import Examples, Summary


class Plot(NamedTuple):
    """A part of the report, which `plot(against=)` also draws.

    Attributes:
        is_in: Whether an evaluation has what it needs.
        draw: Takes axes, and evaluations by their names.
    """

    against: str
    title: str
    text: str
    is_in: Callable[[Summary], object]
    draw: Callable[[Any, list[tuple[str, Summary]]], None]


class Exhibit(NamedTuple):
    """Pictures in the report: of the batches' `sights[key]`, for the rows of the highest rank."""

    key: str
    title: str
    text: str
    rank: Callable[[Row], tuple[float, ...]]


def setting(default: Any, help: str, asks: bool = False, may_change: bool = False) -> Any:
    """A keyword of `evaluate`, and a flag of the command.

    Args:
        asks: Whether giving it asks for its measurement.
        may_change: Whether a folder that has been measured with one value takes another, though
            never a smaller count.
    """
    return field(default=default, metadata={"help": help, "asks": asks, "may_change": may_change})


@dataclass
class Measurement(abc.ABC):
    """Its other fields are its settings, which `__post_init__` checks.

    Attributes:
        asked_as: What `measure=` calls it. Several may share that.
        order: Its place, in the work and in the report.
        columns: What it keeps of each example. A list in a row has an entry for each q.
        meanings: Of the flags that its figures may have.
    """

    conditions: Conditions

    asked_as: ClassVar[str]
    order: ClassVar[int]
    columns: ClassVar[Mapping[str, type]]
    meanings: ClassVar[Mapping[str, str]] = {}
    plot: ClassVar[Plot | None] = None
    exhibit: ClassVar[Exhibit | None] = None

    @classmethod
    def fields(cls) -> dict[str, Mapping[str, Any]]:
        """Each setting's name, and the arguments that declared it."""
        return {each.name: each.metadata for each in fields(cls)[1:]}

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def settings(self) -> dict[str, Any]:
        return {name: np.asarray(getattr(self, name)).tolist() for name in self.fields()}

    @property
    def attacks(self) -> bool:
        """Whether it looks for the worst input, which `save_inputs` keeps."""
        return False

    def obstacle(self) -> str | None:
        """Why it makes no sense under its conditions, if it does not."""
        return None

    def is_done(self, row: Row) -> bool:
        return row.get("done", {}).get(self.name) == self.settings

    def borrow(self, rows: Iterable[Row]) -> None:
        """Takes what does not depend on the size of the noise from the other runs of a sweep."""
        return

    @abc.abstractmethod
    def passes(self) -> float:
        """The most that one example costs."""

    @abc.abstractmethod
    def measure(self, batch: Batch) -> None:
        """Fills in its columns."""

    @abc.abstractmethod
    def summarise(self, examples: Examples) -> dict[str, Any]:
        """Its part of the fields of a `Summary`."""

    def tables(self, examples: Examples, class_name: Callable[[int], str]) -> list[Table]:
        """For the report."""
        return []
