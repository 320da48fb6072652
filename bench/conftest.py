"""The `race` fixture, and the closing table of ratios."""

import time

import pytest
import torch

from .speed.peers import MISSING
from .speed.table import Row, markdown
from .speed.timing import keep_freed_memory

ROWS = pytest.StashKey[list[Row]]()


def pytest_configure(config):
    config.option.benchmark_quiet = True  # its own table has no ratios
    config.stash[ROWS] = []
    keep_freed_memory()


@pytest.fixture
def race(benchmark, device, pytestconfig):
    """Times contenders in turns. --benchmark-json has the figures in its `extra_info`."""

    def race(case, ours, others, seconds, rounds=3):
        """At least so many rounds, and more while they fit in `seconds`."""

        def take_turns():
            start = time.perf_counter()
            while len(ours.laps) < rounds or time.perf_counter() - start < seconds:
                for contender in (ours, *others.values()):
                    contender.lap()

        benchmark.pedantic(take_turns)
        ratios = {name: contender.times_as_long_as(ours) for name, contender in others.items()}
        benchmark.extra_info.update(case=case, seconds=ours.median, ratios=ratios)
        pytestconfig.stash[ROWS].append(Row(case, device.type, ours.median, ratios))

    return race


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash[ROWS]:
        terminalreporter.section("our median time, and the others' time over ours")
        card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
        terminalreporter.line(f"torch {torch.__version__}, {torch.get_num_threads()} threads{card}")
        for line in markdown(rows):
            terminalreporter.line(line)
        if MISSING:
            terminalreporter.line(
                f'Left out: {", ".join(MISSING)}. `pip install ".[bench]"` adds them.'
            )
