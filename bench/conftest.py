"""Timing on each device, and the closing table of ratios."""

from collections import defaultdict

import pytest
import torch

MEDIANS: dict[str, dict[str, float]] = defaultdict(dict)


@pytest.fixture
def measure(benchmark, device):
    """Times `step` as one contender in a case. The table compares the others with "fused"."""

    def measure(case, contender, step):
        # A burst of launches, so that the wait for a GPU is not what is timed.
        repeats = 20 if device.type == "cuda" else 1

        def burst():
            for _ in range(repeats):
                step()
            if device.type == "cuda":
                torch.cuda.synchronize()

        benchmark.group = f"{case} on {device.type}"
        burst()
        benchmark(burst)
        if benchmark.stats:
            MEDIANS[benchmark.group][contender] = benchmark.stats.stats.median / repeats

    return measure


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    if MEDIANS:
        terminalreporter.section("median time of the fused kernel, and of the others over it")
    for case, medians in MEDIANS.items():
        if fused := medians.get("fused"):
            ratios = [f"{name} {t / fused:.1f}×" for name, t in medians.items() if name != "fused"]
            terminalreporter.line(f"{case:42}{fused * 1e6:10.0f} µs   {', '.join(ratios)}")
