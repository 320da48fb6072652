"""Kills, signals, full disks, NaN, and folders that hold something else."""

import errno
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from qnorm_cuda.messages import UsageError
from qnorm_cuda.workflows.folders import claim_folder
from qnorm_cuda.workflows.training.trainer import Trainer
from qnorm_cuda.zoo.checkpoints import load_network
from qnorm_cuda.zoo.networks import MnistCnn, PreActResNet

from ..data import write_binary_batches
from ..processes import exit_codes, start
from .runs import assert_same_run, metrics, stored, train, wait_for

FROZEN = Path(__file__).parent / "frozen" / "run-1"
FULL = ("--augment", "--validation", 4, "--save-every", 0)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def before_step(monkeypatch, number, act):
    step = Trainer.step

    def patched(trainer):
        if trainer.progress.step == number:
            act(trainer)
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", patched)


@pytest.mark.xdist_group("processes")
def test_killed_at_random_moments_it_resumes_to_the_same_bits(data, tmp_path):
    flags, killed, moments = (*FULL, "--epochs", 15), tmp_path / "killed", random.Random(0)
    assert exit_codes(start(train, data, tmp_path / "alone", *flags)) == [0]
    steps = [0]
    for _ in range(4):
        process = start(train, data, killed, *flags)
        wait_for(killed / "checkpoint.pth", process)
        while stored(killed, "checkpoint.pth")["progress"]["step"] == steps[-1]:
            assert process.is_alive()
        time.sleep(moments.uniform(0, 0.03))
        process.kill()
        assert exit_codes(process) == [-signal.SIGKILL]
        steps.append(stored(killed, "checkpoint.pth")["progress"]["step"])
    assert exit_codes(start(train, data, killed, *flags)) == [0]
    assert_same_run(killed, tmp_path / "alone")


@pytest.mark.parametrize(
    ("number", "flags"),
    [
        (signal.SIGINT, ["--optimiser", "adam"]),
        (signal.SIGTERM, ["--objective", "pgd", "--attack", "released", "--steps", 1]),
    ],
)
def test_a_signal_saves_first(data, tmp_path, monkeypatch, capsys, number, flags):
    handler = signal.getsignal(number)
    with monkeypatch.context() as patch:
        before_step(patch, 4, lambda trainer: os.kill(os.getpid(), number))
        assert train(data, tmp_path / "stopped", *flags) == 128 + number
    assert "step 5 is saved" in capsys.readouterr().err
    assert signal.getsignal(number) is handler
    assert stored(tmp_path / "stopped", "checkpoint.pth")["progress"]["step"] == 5
    assert train(data, tmp_path / "stopped", *flags) == train(data, tmp_path / "alone", *flags) == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "alone")


def test_a_full_disk_leaves_the_last_checkpoint(data, tmp_path, monkeypatch, capsys):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        before_step(patch, 5, lambda trainer: patch.setattr(os, "fsync", full))
        assert train(data, tmp_path / "full") == 2
    assert "checkpoint.pth: No space left on device" in capsys.readouterr().err
    assert stored(tmp_path / "full", "checkpoint.pth")["progress"]["step"] == 4
    assert not list(tmp_path.glob("full/*partial"))
    assert train(data, tmp_path / "full") == train(data, tmp_path / "alone") == 0
    assert_same_run(tmp_path / "full", tmp_path / "alone")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda bias: bias.data.fill_(torch.nan), "the loss is NaN or infinite at step 6"),
        (lambda bias: bias.register_hook(lambda g: g * torch.nan), "some weights are NaN"),
    ],
)
def test_nan_stops_and_leaves_the_last_good_checkpoint(
    data, tmp_path, monkeypatch, capsys, spoil, message
):
    before_step(monkeypatch, 5, lambda trainer: spoil(trainer.network.linear.bias))
    assert train(data, tmp_path, "--save-every", 0) == 2
    assert message in capsys.readouterr().err
    kept = stored(tmp_path, "checkpoint.pth")
    assert kept["progress"]["step"] == 5
    assert kept["model"]["linear.bias"].isfinite().all()


def test_other_settings_data_or_files_are_refused(data, tmp_path, capsys):
    run = tmp_path / "run"
    assert train(data, run) == 0
    before = contents(run)
    assert train(data, run, "--lr", 0.2) == 2
    assert "lr was 0.1 and is now 0.2" in capsys.readouterr().err
    assert train(write_binary_batches(tmp_path / "other", each=9), run) == 2
    assert "training_images was" in capsys.readouterr().err
    assert train(data, run) == 0
    assert contents(run) == before
    assert train(data, tmp_path) == 2
    assert "holds other files" in capsys.readouterr().err
    assert train(data, run / "model.pth") == 2
    assert contents(run) == before


def test_a_run_that_saved_nothing_frees_its_folder(data, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        before_step(patch, 0, lambda trainer: torch.empty(2**60, dtype=torch.uint8))
        assert train(data, tmp_path) == 2
    assert "out of memory at step 1" in capsys.readouterr().err
    assert train(data, tmp_path, "--chunk", 6, "--samples", 3) == 0
    assert "--m will have no effect" in capsys.readouterr().out


def test_a_folder_serves_one_run_at_a_time(tmp_path):
    with claim_folder(tmp_path, "kind", 1, {}), pytest.raises(UsageError, match="another run"):
        claim_folder(tmp_path, "kind", 1, {}).__enter__()


def test_a_run_of_version_1_resumes(data, tmp_path):
    """It was stopped after step 4 of 6."""
    shutil.copytree(FROZEN, tmp_path / "old")
    assert train(data, tmp_path / "old", *FULL) == 0
    assert metrics(tmp_path / "old")[0] == metrics(FROZEN)[0]
    assert stored(tmp_path / "old", "checkpoint.pth")["objective"]["_extra_state"][2] == 6
    assert load_network(FROZEN / "checkpoint.pth").linear.in_features == 2


@pytest.mark.parametrize(("version", "step"), [(1, 5), (1, 8), (2, 5)])
@pytest.mark.filterwarnings("always::qnorm_cuda.QNormWarning")
def test_a_run_never_mixes_two_searches(data, tmp_path, monkeypatch, capsys, version, step):
    """Version 1 had another search at this budget. Step 8 is the last."""
    run, flags = tmp_path / "run", ("--budget", 30)
    with monkeypatch.context() as patch:
        patch.setattr("qnorm_cuda.workflows.training.trainer.VERSION", version)
        before_step(patch, step - 1, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
        assert train(data, run, *flags) == 128 + signal.SIGTERM
    before, is_mixed = contents(run), (version, step) == (1, 5)
    steps = []
    before_step(monkeypatch, 0, steps.append)
    assert train(data, run, *flags) == 0
    assert ("another search" in capsys.readouterr().err) == is_mixed
    assert bool(steps) == is_mixed  # whether it took the first step again
    del before[".lock"]
    kept = [contents(path) for path in run.iterdir() if path.is_dir()]
    assert kept == [before] * is_mixed
    assert train(data, tmp_path / "alone", *flags) == 0
    assert_same_run(run, tmp_path / "alone")


def test_the_authors_checkpoints_load(tmp_path):
    network = PreActResNet((2, 3, 4), blocks=2)
    weights = {f"module.{name}": value for name, value in network.state_dict().items()}
    torch.save({"epoch": 9, "model": weights, "opt": {"lr": np.float64(0.1)}}, tmp_path / "a.pth")
    torch.testing.assert_close(load_network(tmp_path / "a.pth").state_dict(), network.state_dict())
    assert {"layer2.0.shortcut.0.weight", "bn.bias", "linear.bias"} < set(network.state_dict())
    assert [*MnistCnn().state_dict()][::2] == [f"net.{n}.weight" for n in (0, 2, 5, 7)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(1, 1), "could run code"),
        (torch.nn.Linear(1, 1).state_dict(), "package.module:function"),
        ({"format": "qnorm-cuda checkpoint", "version": 3}, "upgrade qnorm_cuda"),
        (b"PK\x03\x04 cut short", "is damaged"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    path = tmp_path / "a.pth"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(UsageError, match=message):
        load_network(path)
