import functools
import importlib.util

import pytest

from qnorm_cuda.cli import demo, main
from qnorm_cuda.ops import backend, native


def test_doctor_says_what_will_run(capsys):
    assert main(["doctor", "--strict"]) == 0
    printed = capsys.readouterr().out
    assert "CUDA kernels" in printed
    assert "native kernels, which agree with their torch twins" in printed


def test_doctor_says_why_the_twin_will_run(capsys, monkeypatch):
    monkeypatch.setattr(native, "MODULE", "_never_built")
    monkeypatch.setattr(native, "extension", native.extension.__wrapped__)
    monkeypatch.setattr(
        "qnorm_cuda.cli.doctor.native_obstacle", backend.native_obstacle.__wrapped__
    )
    assert main(["doctor"]) == 0
    assert "the torch twin, because no kernels were built" in capsys.readouterr().out
    assert main(["doctor", "--strict"]) == 1


def test_a_closed_pipe_ends_a_command_quietly(monkeypatch):
    class Closed:
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr("sys.stdout", Closed())
    assert main(["doctor"]) == 141


def test_demo(tmp_path, capsys, monkeypatch):
    pytest.importorskip("mlxtend")
    monkeypatch.setattr(demo, "Paper", functools.partial(demo.Paper, m=10, L=5))
    monkeypatch.setattr(demo, "AS_COSTLY", demo.Adaptive())
    plot = tmp_path / "curve.png"
    assert main(["demo", "--examples", "1", "--epochs", "1", "--plot", str(plot)]) == 0
    printed = capsys.readouterr().out
    assert "native backend" in printed
    row = next(line for line in printed.splitlines() if line.startswith("ps_hmc"))
    values = [float(cell) for cell in row.split()[-5:-1]]
    assert values == sorted(values)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_demo_names_what_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["demo"]) == 2
    assert "pip install mlxtend matplotlib" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--plot", "no/such/folder/a.png"], ["--examples", "501"]])
def test_demo_refuses_bad_flags_before_training(flags, capsys):
    pytest.importorskip("mlxtend")
    assert main(["demo", *flags]) == 2
    assert capsys.readouterr().err.startswith(f"qnorm-cuda: {flags[0]}")
