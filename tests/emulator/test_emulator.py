"""The emulator must catch planted faults, and find none in the real kernels."""

import array
import math
import subprocess
import sys

import pytest
import torch

from .build import ROOT, emulated_kernels, sanitized_environment

NONE, OUT_OF_BOUNDS, MISSING_BARRIER, EARLY_EXIT, MISALIGNED = range(5)


def words(*numbers):
    return array.array("q", numbers).tobytes()


def reverses(fault):
    values = torch.randn(256)
    expected = values.flip(0)
    emulated_kernels()["cuda.planted.float32"](words(values.data_ptr(), fault), 0, 0, 0)
    return torch.equal(values, expected)


def exp_cos_sin(x, dtype):
    values = torch.tensor([x, 0, 0, 0], dtype=getattr(torch, dtype))
    emulated_kernels()[f"cuda.elementary.{dtype}"](
        words(*(cell.data_ptr() for cell in values)), 0, 0, 0
    )
    return values[1:].tolist()


def run_sanitized(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, env=sanitized_environment(), cwd=ROOT, capture_output=True, text=True
    )


def test_the_kernels_get_the_gpus_exp_and_not_the_hosts_series():
    exp, _, _ = exp_cos_sin(88.5, "float32")  # the series is infinite from 88
    assert exp == pytest.approx(math.exp(88.5), rel=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_kernels_get_the_gpus_directions(dtype):
    """The host's go through a rounded pi, so they have no exact zeros."""
    found = [exp_cos_sin(turns, dtype)[1:] for turns in (-0.5, -0.25, 0, 0.25, 0.5)]
    assert found == [[-1, 0], [0, -1], [1, 0], [0, 1], [-1, 0]]
    assert exp_cos_sin(0.4, dtype)[1:] == pytest.approx(
        [math.cos(0.8 * math.pi), math.sin(0.8 * math.pi)]
    )


@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_a_missing_barrier_gives_a_wrong_answer(order, monkeypatch):
    monkeypatch.setenv("QNORM_EMULATOR_ORDER", order)
    assert reverses(NONE)
    assert not reverses(MISSING_BARRIER)


def test_a_lane_that_leaves_before_a_shuffle_is_an_error():
    with pytest.raises(RuntimeError, match="only some lanes"):
        reverses(EARLY_EXIT)
    assert reverses(NONE)


@pytest.mark.parametrize(
    ("fault", "report"),
    [(OUT_OF_BOUNDS, "heap-buffer-overflow"), (MISALIGNED, "misaligned address")],
)
def test_sanitizers_catch_a_bad_access(fault, report):
    done = run_sanitized("-c", f"from {__name__} import reverses; reverses({fault})")
    assert done.returncode != 0
    assert report in done.stderr
    assert "planted_kernel" in done.stderr or "planted.cu" in done.stderr


def test_the_real_kernels_are_clean_under_sanitizers():
    tests = "tests/ops/test_against_twins.py"
    done = run_sanitized("-m", "pytest", tests, "-qxs", "-k", "emulated-forward and not full_size")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert " passed" in done.stdout
