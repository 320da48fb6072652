"""Timing contenders in turns, so that a machine whose speed drifts still gives steady ratios."""

import ctypes
import math
import platform
import statistics
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]

SHORTEST_LAP = 0.004  # seconds; quicker work is repeated, so that the clock is not what is timed
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def keep_freed_memory() -> None:
    """As torch does on a GPU. Otherwise whoever allocates pays for page faults, erratically."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


class Stopwatch:
    """It runs from when it is made. On a GPU it times the device's work, by events."""

    def __init__(self, device: torch.device) -> None:
        self._event = _event_now() if device.type == "cuda" else None
        self._began = time.perf_counter()

    def read(self) -> float:
        if self._event is None:
            return time.perf_counter() - self._began
        now = _event_now()
        now.synchronize()
        return self._event.elapsed_time(now) / 1000


def _event_now() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds(work: Work, device: torch.device, repeats: int = 1) -> float:
    """For one of so many calls in a row."""
    watch = Stopwatch(device)
    for _ in range(repeats):
        work()
    return watch.read() / repeats


class Times:
    """Seconds, a figure for each round."""

    def __init__(self, *laps: float) -> None:
        self.laps = list(laps)

    def lap(self) -> None:
        """Nothing, where the figures come from elsewhere."""

    @property
    def median(self) -> float:
        return statistics.median(self.laps)

    def times_as_long_as(self, other: "Times") -> float:
        if len(self.laps) != len(other.laps):
            return self.median / other.median
        return statistics.median(a / b for a, b in zip(self.laps, other.laps, strict=True))


class Contender(Times):
    """Work that has already run once, to be checked and warmed up."""

    def __init__(self, work: Work, device: torch.device) -> None:
        super().__init__()
        self._work, self._device, self._repeats = work, device, 1

    def lap(self) -> None:
        self.laps.append(seconds(self._work, self._device, self._repeats))
        self._repeats = math.ceil(SHORTEST_LAP / min(self.laps))
