"""Ctrl-C and SIGTERM, held back until the work has been saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

ECHO = 1.0  # seconds within which a repeat is torchrun passing the same Ctrl-C on


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int, saved: str) -> None:
        super().__init__(f"stopped; {saved}. The same command resumes")
        self.exit_code = 128 + number


@dataclass
class Signals:
    number: int = 0  # of the first signal, or 0
    arrived: float = 0.0

    def note(self, number: int, frame: object) -> None:
        if not self.number:
            self.number, self.arrived = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.arrived > ECHO:
            raise KeyboardInterrupt


@contextlib.contextmanager
def deferred_signals() -> Iterator[Signals]:
    """The caller polls `number`. A second Ctrl-C stops at once."""
    signals = Signals()
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(signal.signal, number, signal.signal(number, signals.note))
        yield signals
