"""Launches, and waits for the device."""

import contextlib
import inspect
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)  # by operator, as in "aten::add"
    waits: Counter = field(default_factory=Counter)  # by the package's line that was running


class Tally:
    def __init__(self):
        self._open = []

    @contextlib.contextmanager
    def counting(self, counts=None):
        self._open.append(counts or Counts())
        try:
            yield self._open[-1]
        finally:
            self._open.pop()

    def launch(self, operator):
        for counts in self._open:
            counts.launches[operator._schema.name] += 1

    def wait(self):
        for counts in self._open:
            counts.waits[package_line()] += 1


def package_line():
    frame = inspect.currentframe()
    while frame := frame.f_back:
        if (module := frame.f_globals.get("__name__", "")).startswith("qnorm_cuda"):
            return f"{module}:{frame.f_lineno}"
    return "outside the package"
