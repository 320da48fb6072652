"""`qnorm-cuda train MODEL DATA`."""

import json
import shlex
import signal
import time

import numpy as np
import pytest
import torch

from ..evaluation.helpers import QUICK_FLAGS, save_images, tinted
from ..processes import command, exit_codes, start, start_ranks
from . import own_networks
from .runs import assert_same_run, metrics, stored, wait_for

NETWORKS = own_networks.__name__


def train(data, out, *flags, model="small"):
    quick = ("--epochs", 4, "--batch-size", 12, "--budget", 3, "--lr", 0.03)
    return command("train", f"{NETWORKS}:{model}", data, "--out", out, *quick, *flags)


def extras(*arguments):
    return train(*arguments, model="with_extras")


@pytest.fixture
def npz(tmp_path):
    """Bytes, sorted by class."""
    x, y = tinted(48)
    x, y = (x * 255).round().byte()[y.argsort()].numpy(), y.sort()[0].numpy()
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x[::4], y_test=y[::4])
    return tmp_path / "data.npz"


@pytest.mark.xdist_group("processes")
def test_it_is_killed_and_resumes_to_the_same_bits(npz, tmp_path):
    flags, killed = ("--epochs", 25, "--save-every", 0, "--validation", 6), tmp_path / "killed"
    process = start(train, npz, killed, *flags)
    wait_for(killed / "metrics.csv", process)
    time.sleep(0.02)
    process.kill()
    assert exit_codes(process) == [-signal.SIGKILL]
    assert 0 < stored(killed, "checkpoint.pth")["progress"]["step"] < 100
    runs = (start(train, npz, out, *flags) for out in (killed, tmp_path / "alone"))
    assert [exit_codes(run) for run in runs] == [[0], [0]]
    assert_same_run(killed, tmp_path / "alone")
    assert metrics(killed)[-1]["test_accuracy"] == 1


@pytest.mark.xdist_group("processes")
def test_two_ranks_train_it(npz, tmp_path):
    assert exit_codes(*start_ranks(2, extras, npz, tmp_path / "run")) == [0, 0]
    assert metrics(tmp_path / "run")[-1]["test_accuracy"] == 1
    one_row_each = "--batch-size", 23
    assert exit_codes(*start_ranks(2, train, npz, tmp_path / "other", *one_row_each)) == [2, 2]


@pytest.mark.parametrize("objective", ["standard", "adaptive"])
def test_a_final_softmax_changes_nothing(npz, tmp_path, objective):
    for model in "plain", "with_softmax":
        assert train(npz, tmp_path / model, "--objective", objective, model=model) == 0
    assert_same_run(tmp_path / "with_softmax", tmp_path / "plain")


@pytest.mark.parametrize(
    ("model", "moves"),
    [("pretrained", True), ("with_resting_norm", False), ("pretrained_with_fixed_norm", False)],
)
def test_a_frozen_norm_stays_frozen(npz, tmp_path, model, moves):
    assert train(npz, tmp_path / "run", "--epochs", 2, model=model) == 0
    assert stored(tmp_path / "run")["model"]["2.running_mean"].any() == moves


def test_the_test_set_may_be_float64_but_must_lie_within_the_bounds(tmp_path, capsys):
    x, y = tinted(12)
    for scale, code in (1, 0), (255, 2):
        np.savez(
            tmp_path / "a.npz", x_train=x.double(), y_train=y, x_test=scale * x.double(), y_test=y
        )
        assert train(tmp_path / "a.npz", tmp_path / str(scale), "--epochs", 1) == code
    assert "outside bounds" in capsys.readouterr().err


def test_a_folder_and_a_transform_give_weights_that_evaluate_reads(tmp_path, capsys):
    names = [f"{'abc'[n % 3]}/{n}.png" for n in range(12)]
    photos, run = tmp_path / "photos", tmp_path / "run"
    save_images(photos / "train", names)
    save_images(photos / "val", names[:6])
    assert train(photos, run, "--epochs", 12, model="with_transform") == 0
    assert f"with_transform {photos / 'val'} --weights" in capsys.readouterr().out
    own_networks.small().load_state_dict(stored(run)["model"])

    flags = [photos / "val", "--q", 1, "--budget", 5, "--steps", 1, "--out", tmp_path / "measured"]
    assert command("evaluate", run / "model.pth", *flags) == 2
    assert f"weights of {NETWORKS}:with_transform" in capsys.readouterr().err
    weights = ["--weights", run / "model.pth"]
    assert command("evaluate", f"{NETWORKS}:with_transform", *flags, *weights) == 0
    found = json.loads((tmp_path / "measured/results.json").read_text())
    assert found["clean_accuracy"]["value"] == 1
    assert found["clean_loss"]["value"] == pytest.approx(metrics(run)[-1]["test_loss"], rel=1e-3)


@pytest.mark.parametrize("objective", ["standard", "adaptive"])
def test_a_regression_finds_its_slopes(tmp_path, objective):
    x = np.random.default_rng(0).normal(size=(60, 2))
    np.savez(tmp_path / "a.npz", x=x.astype("f"), y=x @ [2, -1])
    flags = ["--loss", f"{NETWORKS}:squared_error", "--unbounded", "--objective", objective]
    flags += ["--eps", 0.01, "--lr", 0.3, "--epochs", 10]
    assert train(tmp_path / "a.npz", tmp_path / "run", *flags, model="line") == 0
    slopes = stored(tmp_path / "run")["model"]["weight"]
    torch.testing.assert_close(slopes, torch.tensor([[2.0, -1]]), atol=0.1, rtol=0)
    assert list(metrics(tmp_path / "run")[0]) == ["epoch", "lr", "train_loss"]


def test_other_inputs_may_have_a_large_eps_and_the_printed_command_measures_them(tmp_path, capsys):
    x = np.random.default_rng(0).normal(scale=100, size=(12, 2))
    np.savez(tmp_path / "a.npz", x=x, y=x.sum(1))
    flags = ["--loss", f"{NETWORKS}:squared_error", "--unbounded", "--eps", 5]
    assert train(tmp_path / "a.npz", tmp_path / "run", *flags, model="line") == 0
    assert stored(tmp_path / "run")["settings"]["eps"] == 5
    words = shlex.split(capsys.readouterr().out.partition("To measure it: qnorm-cuda")[2])
    assert command(*words, *QUICK_FLAGS, "--out", tmp_path / "report") == 0
    settings = json.loads((tmp_path / "report/settings.json").read_text())
    assert (settings["eps"], settings["bounds"], settings["loss"]) == (5, None, "squared_error")


def test_another_network_or_other_data_is_refused_by_a_used_folder(npz, tmp_path, capsys):
    assert train(npz, tmp_path / "run", "--epochs", 1) == 0
    assert train(npz, tmp_path / "run", "--epochs", 1, model="with_transform") == 2
    assert "own_network was" in capsys.readouterr().err
    np.savez(npz, x=tinted(48)[0], y=tinted(48)[1])
    assert train(npz, tmp_path / "run", "--epochs", 1) == 2
    assert "training_images was" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        ("frozen", [], "has weights to train"),
        ("line", [], "failed on inputs of shape (2, 3, 4, 4)"),
        ("small", ["--eps", 8], "Did you mean 8/255"),
        ("small", ["--eps", 8, "--unbounded"], "divided by 255"),
        ("small", ["--labels", "none"], "no labels"),
        ("small", ["--bounds", 0, 0.5], "outside bounds"),
        ("small", ["--batch-size", 47], "BatchNorm1d cannot train"),
        ("small", ["--loss", "mse"], "package.module:function"),
        ("small", ["--loss", "torch.nn.functional:cross_entropy"], "reduction='none'"),
    ],
)
def test_a_fault_is_named_before_anything_is_written(npz, tmp_path, capsys, model, flags, cause):
    assert train(npz, tmp_path / "run", *flags, model=model) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["mnist-adaptiv"], "Did you mean mnist-adaptive"),
        ([f"{NETWORKS}:small"], "needs its data too"),
        (["mnist-adaptive", "data.npz"], "leave out data.npz"),
        (["mnist-adaptive", "--unbounded"], "leave out --bounds"),
    ],
)
def test_a_recipe_and_a_model_are_not_mixed(tmp_path, capsys, words, cause):
    assert command("train", *words, "--out", tmp_path) == 2
    assert cause in capsys.readouterr().err
