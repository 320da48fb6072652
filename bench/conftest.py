"""The `race` fixture, and the closing table of ratios.

With --benchmark-disable it is a trial: each benchmark runs once, on its smallest problem.
"""

import time

import pytest
import torch

from .speed import problems
from .speed.peers import MISSING
from .speed.table import Row, markdown
from .speed.timing import keep_freed_memory

ROWS = pytest.StashKey[list[Row]]()
# The first value of each of these parameters is the only one that a trial takes.
SIZES = ("network", "shape", "target", "q", "goal", "batch_size", "call")


def pytest_configure(config):
    config.option.benchmark_quiet = True  # its own table has no ratios
    config.stash[ROWS] = []
    keep_freed_memory()
    if config.getoption("benchmark_disable"):
        problems.MOST_EXAMPLES = 4
        torch.compiler.set_stance(force_backend="eager")


def pytest_collection_modifyitems(config, items):
    if config.getoption("benchmark_disable"):
        kinds = {}
        for item in items:
            others = [value for name, value in item.callspec.params.items() if name not in SIZES]
            kinds.setdefault((item.originalname, *others), item)
        items[:] = kinds.values()


@pytest.fixture
def race(benchmark, device, pytestconfig):
    """Times contenders in turns. --benchmark-json has the figures in its `extra_info`."""

    def race(case, ours, others, seconds, rounds=3):
        """At least so many rounds, and more while they fit in `seconds`."""
        if benchmark.disabled:
            seconds, rounds = 0, 1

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
    if (rows := config.stash[ROWS]) and not config.getoption("benchmark_disable"):
        terminalreporter.section("our median time, and the others' time over ours")
        card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
        terminalreporter.line(f"torch {torch.__version__}, {torch.get_num_threads()} threads{card}")
        for line in markdown(rows):
            terminalreporter.line(line)
        if MISSING:
            terminalreporter.line(
                f'Left out: {", ".join(MISSING)}. `pip install ".[bench]"` adds them.'
            )
