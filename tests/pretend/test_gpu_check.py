"""The check for a machine with a GPU: its order, its deadline, and going on where it stopped."""

import sys

import pytest
import torch

from bench import digits_on_device, gpu_check

from .internals import MnistCnn


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs steps that are lines of Python, and returns the status and those that started."""
    started = tmp_path / "started"

    def run(*flags, **programs):
        def step(name):
            program = f"print({name!r}, file=open({str(started)!r}, 'a'), flush=True)\n"
            return gpu_check.Step(name, [sys.executable, "-c", program + programs[name]], 1)

        started.write_text("")
        monkeypatch.setattr(gpu_check, "SITE", tmp_path)
        monkeypatch.setattr(gpu_check, "stages", lambda *_: [[step(name)] for name in programs])
        status = gpu_check.main(["--rehearse", "--logs", str(tmp_path), *flags])
        return status, started.read_text().split()

    return run


def test_the_most_valuable_steps_come_first_and_all_end_within_ten_minutes():
    names = [step.name for stage in gpu_check.stages("cuda") for step in stage]
    assert names[:4] == ["build", "doctor", "digits", "speeds"]
    assert gpu_check.SECONDS < 600


def test_a_second_run_takes_only_the_steps_that_have_not_passed(run):
    assert run(build="", digits="exit(1)", tests="") == (1, ["build", "digits", "tests"])
    assert run(build="", digits="", tests="") == (0, ["digits"])


def test_nothing_starts_after_the_deadline_or_a_failed_build(run, capsys):
    assert run("--seconds", "0", build="", tests="") == (1, [])
    assert run(build="exit(1)", tests="") == (1, ["build"])
    assert "tests       NOT RUN" in capsys.readouterr().out


def test_the_digits_can_come_from_idx_files(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mlxtend", None)
    monkeypatch.setattr(digits_on_device, "POWERS", (10,))
    torch.save(MnistCnn().state_dict(), weights := tmp_path / "weights.pth")
    assert digits_on_device.main(["cpu", "--mnist", str(data), str(weights), "--examples=1"]) == 0
    assert "the first 1 test digits" in capsys.readouterr().out
