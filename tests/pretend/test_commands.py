"""`train`, `reproduce`, `demo` and `doctor` on a GPU, whichever device is torch's default."""

import csv
import math

import pytest
import torch

from qnorm_cuda.cli import main

from ..training.runs import assert_same_run, metrics, stored
from .gpu import plain_cpu
from .internals import MnistCnn, interrupted_before_step, short_demo

TRAIN = ("--widths", 2, "--blocks", 1, "--limit", 12, "--batch-size", 4, "--epochs", 2)
TRAIN += ("--budget", 3, "--augment", "--validation", 4, "--save-every", 0, "--lr", 0.01)
REPRODUCE = ("--quick", "--limit", 4, "--test-limit", 3, "--ps-limit", 2, "--effort", 0.0001)
REPRODUCE += ("--widths", 2, "--m", 2, "--steps", 1)


def run(*words):
    return main(list(map(str, words)))


def means(path):
    with path.open(encoding="utf-8") as file:
        return {(r["part"], r["row"], r["column"]): float(r["mean"]) for r in csv.DictReader(file)}


@pytest.fixture
def devices_seen():
    """Of the inputs of every module that is called."""
    seen = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: (
            seen.add(inputs[0].device) if type(module) is torch.nn.Linear else None
        )
    ):
        yield seen


def test_train_agrees_with_the_cpu_and_resumes_to_the_same_bits(
    gpu, either_default, data, tmp_path, devices_seen, monkeypatch
):
    def train(out, *flags):
        return run("train", "cifar10-adaptive", "--data", data, "--out", out, *TRAIN, *flags)

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    whole, stopped, on_cpu = (tmp_path / name for name in ("whole", "stopped", "cpu"))
    with interrupted_before_step(3):
        assert train(stopped) == 130
    assert stored(stopped, "checkpoint.pth")["progress"]["step"] == 3
    assert train(stopped) == train(whole) == 0
    assert devices_seen == {gpu}
    assert_same_run(stopped, whole)
    assert all(weight.is_cpu for weight in stored(whole)["model"].values())

    with plain_cpu():
        assert train(on_cpu, "--device", "cpu") == 0
    found, expected = ([row["train_loss"] for row in metrics(out)] for out in (whole, on_cpu))
    assert found == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("table", "rows"), [(6, "pgd"), (7, "mc-10")])
def test_reproduce_agrees_with_the_cpu(
    table, rows, gpu, either_default, data, tmp_path, devices_seen
):
    def reproduce(out, *flags):
        flags = ("--table", table, "--rows", rows, *REPRODUCE, *flags)
        assert run("reproduce", "--data", data, "--out", out, *flags) == 0
        return means(out / f"table{table}.csv")

    found = reproduce(tmp_path / "gpu")
    assert devices_seen == {gpu}
    with plain_cpu():
        expected = reproduce(tmp_path / "cpu", "--device", "cpu")
    assert found
    assert found == pytest.approx(expected, rel=0.02)


def test_reproduce_finds_the_authors_standard_run(gpu, either_default, data, tmp_path, capsys):
    (folder := tmp_path / "runs/mnist/standard_10/checkpoints").mkdir(parents=True)
    with plain_cpu():
        torch.save({"epoch": 9, "model": MnistCnn().state_dict()}, folder / "checkpoint_9.pth")
    flags = ("--table", 5, "--rows", "standard", "--checkpoints", tmp_path / "runs", *REPRODUCE)
    assert run("reproduce", "--data", data, "--out", tmp_path / "out", *flags) == 0
    assert "loaded from standard_10/checkpoint_9.pth" in capsys.readouterr().out
    assert {row for _, row, _ in means(tmp_path / "out/table5.csv")} == {"Standard"}
    assert not (tmp_path / "out/models").exists()


def test_demo(gpu, either_default, digits_read_once, tmp_path, capsys):
    with short_demo():
        assert run("demo", "--examples", 2, "--epochs", 3, "--plot", tmp_path / "curve.png") == 0
    printed = capsys.readouterr().out
    assert f"native backend on {gpu}" in printed
    row = next(line for line in printed.splitlines() if line.startswith("ps_hmc"))
    gentlest, *_, steepest = (float(cell) for cell in row.split()[-5:-1])
    assert 0 < gentlest < steepest < math.inf
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_doctor_checks_the_gpus_kernels(default_gpu, capsys):
    assert run("doctor", "--strict") == 0
    name = torch.cuda.get_device_name(0)
    assert f"{default_gpu} ({name}): native kernels, which agree" in capsys.readouterr().out
