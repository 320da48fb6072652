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


def seconds(work: Work, device: torch.device, repeats: int = 1) -> float:
    """For one of so many calls in a row."""
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(repeats):
            work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / repeats
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - began) / repeats


class Contender:
    """Work that has already run once, to be checked and warmed up."""

    def __init__(self, work: Work, device: torch.device) -> None:
        self._work, self._device, self._repeats = work, device, 0
        self.laps: list[float] = []

    def lap(self) -> None:
        if not self._repeats:
            first = seconds(self._work, self._device)
            self._repeats = math.ceil(SHORTEST_LAP / first)
            if self._repeats == 1:
                return self.laps.append(first)
        return self.laps.append(seconds(self._work, self._device, self._repeats))

    @property
    def median(self) -> float:
        return statistics.median(self.laps)

    def times_as_long_as(self, other: "Contender") -> float:
        return statistics.median(a / b for a, b in zip(self.laps, other.laps, strict=True))
