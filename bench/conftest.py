"""The `race` fixture, and the closing table of ratios."""

import pytest
import torch

from .speed.table import Row, markdown
from .speed.timing import Contender, keep_freed_memory

ROWS = pytest.StashKey[list[Row]]()


def pytest_configure(config):
    config.option.benchmark_quiet = True  # its own table has no ratios
    config.stash[ROWS] = []
    keep_freed_memory()


@pytest.fixture
def race(benchmark, device, pytestconfig):
    """Times `ours` and the others in turns. Each must have been run, and checked, before."""

    def race(case, ours, others, rounds):
        first = Contender(ours, device)
        rest = {name: Contender(work, device) for name, work in others.items()}

        def others_go():
            for contender in rest.values():
                contender.lap()

        benchmark.pedantic(first.lap, setup=others_go, rounds=rounds)
        ratios = {name: contender.times_as_long_as(first) for name, contender in rest.items()}
        benchmark.extra_info.update(case=case, seconds=first.median, ratios=ratios)
        pytestconfig.stash[ROWS].append(Row(case, device.type, first.median, ratios))

    return race


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash[ROWS]:
        terminalreporter.section("our median time, and the others' time over ours")
        card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
        terminalreporter.line(f"torch {torch.__version__}, {torch.get_num_threads()} threads{card}")
        for line in markdown(rows):
            terminalreporter.line(line)
