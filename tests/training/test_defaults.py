"""What `train` does unasked: it raises eps, keeps tilts, validates, and ends no run in silence."""

import json
import shutil

import numpy as np
import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.cli.settings import read_config
from qnorm_cuda.paper.recipes import RECIPES
from qnorm_cuda.workflows.ranks import Ranks
from qnorm_cuda.workflows.training.data import Batches, load_splits
from qnorm_cuda.workflows.training.settings import Settings
from qnorm_cuda.workflows.training.trainer import Trainer
from qnorm_cuda.workflows.wording import csv_text
from qnorm_cuda.zoo.datasets import Images

from ..evaluation.helpers import save_images, tinted
from ..processes import command
from . import own_networks, runs
from .runs import metrics, stored
from .test_nothing_is_lost import FROZEN, before_step
from .test_own_network import NETWORKS, npz, train  # noqa: F401 (a fixture)

OURS = RECIPES["mnist-adaptive"]


def test_settings_follow_the_choices_that_they_depend_on():
    assert OURS.keeps_tilts
    assert OURS.budget == 3
    assert OURS.ramp == OURS.epochs / 2
    assert OURS.changed(epochs=40).ramp == 20
    assert OURS.changed(epochs=40, ramp=0).ramp == 0
    for fresh in ({"epochs": 2}, {"keep_tilts": False}, {"perturbation": "spatial"}):
        assert not OURS.changed(**fresh).keeps_tilts
        assert OURS.changed(**fresh).budget == 10
        assert OURS.changed(**fresh, budget=4).budget == 4
    assert OURS.changed(epochs=2, keep_tilts=True).budget == 3
    assert [OURS.held_out(count) for count in (399, 400, 60_000)] == [0, 20, 500]
    assert RECIPES["mnist-mc-10"].changed(epochs=3).ramp is None


@pytest.mark.parametrize(("flags", "q"), [((), 1000), (("--objective", "pgd"), float("inf"))])
def test_the_best_epoch_is_chosen_under_the_whole_threat(tmp_path, flags, q):
    x, y = tinted(1)
    x, y = x.repeat(400, 1, 1, 1), y.repeat(400)  # so that those held out are known
    np.savez(data := tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    flags = *flags, "--batch-size", 200, "--eps", 0.2, "--ramp", 100
    assert train(data, tmp_path / "run", *flags, model="plain") == 0
    best = min(metrics(tmp_path / "run"), key=lambda row: row["validation_loss"])
    assert stored(tmp_path / "run")["epoch"] == best["epoch"]
    (model := own_networks.plain()).load_state_dict(stored(tmp_path / "run")["model"])
    expected = qn.ps_hmc(model, x[:1], y[:1], q, eps=0.2, seed=0)
    assert best["validation_loss"] == pytest.approx(float(expected), rel=0.03)


def test_a_run_that_collapses_ends_with_an_error_and_no_model(npz, tmp_path, capsys):  # noqa: F811
    for _ in range(2):  # running it again changes nothing
        assert train(npz, tmp_path / "bad", "--lr", 1e-9, model="one_answer") == 2
        assert "has collapsed" in capsys.readouterr().err
        assert not (tmp_path / "bad" / "model.pth").exists()
    assert stored(tmp_path / "bad", "checkpoint.pth")["epoch"] == 4
    assert train(npz, tmp_path / "trial", "--epochs", 1, "--lr", 1e-9, model="one_answer") == 0
    assert "4 steps are too few" in capsys.readouterr().out


def test_a_regression_can_collapse_too(tmp_path, capsys):
    x = torch.rand(48, 2)
    np.savez(data := tmp_path / "data.npz", x=x.numpy(), y=x.sum(1).numpy())
    flags = "--loss", f"{NETWORKS}:squared_error", "--objective", "mc"
    assert train(data, tmp_path / "run", *flags, model="dead") == 2
    assert "has collapsed" in capsys.readouterr().err


def test_a_half_precision_network_gets_through_the_start_of_the_ramp(npz, tmp_path):  # noqa: F811
    assert train(npz, tmp_path / "run", model="in_bfloat16") == 0
    assert metrics(tmp_path / "run")[-1]["test_accuracy"] == 1


def test_the_source_names_the_value_that_each_augmented_pixel_shows():
    pixels = torch.rand(9, 3, 20, 12)
    batches = Batches(Settings(augment=True), Images(pixels, torch.zeros(9)))
    index = batches.index(0)
    shown = pixels[index].flatten(1).gather(1, batches.source(0, index).flatten(1))
    torch.testing.assert_close(shown.view_as(pixels), batches.examples(0, index)[0])
    assert not torch.equal(shown.view_as(pixels), pixels[index])


def test_tilts_are_stored_as_their_images_were_before_flips_and_crops(data):
    settings, ranks = OURS.changed(augment=True, validation=0), Ranks(torch.device("cpu"))
    trainer = Trainer(settings, load_splits(settings, data, ranks), ranks)
    trainer.step()
    index = trainer.batches.index(0)
    is_fitted = trainer.objective.state_dict()["tilts"][index] != 0
    was_shown = torch.zeros_like(is_fitted).scatter(
        1, trainer.batches.source(0, index).flatten(1), 1
    )
    assert not is_fitted[~was_shown].any()
    assert is_fitted[was_shown].float().mean() > 0.9


def test_the_weak_attack_is_named_and_kept_for_the_papers_recipes(data, npz, tmp_path, capsys):  # noqa: F811
    flags = "--steps", 1, "--validation", 4, "--epochs", 1
    assert runs.train(data, tmp_path / "paper", *flags, recipe="cifar10-pgd") == 0
    for text in (capsys.readouterr().out, (tmp_path / "paper" / "metrics.csv").read_text()):
        assert "released attack (weak)" in text
    assert train(npz, tmp_path / "own", "--objective", "pgd", "--attack", "released") == 2
    assert "only to reproduce their tables" in capsys.readouterr().err


def test_first_weights_with_another_class_order_are_refused(tmp_path, capsys):
    save_images(photos := tmp_path / "photos", [f"{'abc'[n % 3]}/{n}.png" for n in range(12)])
    (order := tmp_path / "order.txt").write_text("c\na\nb\n")
    assert train(photos, tmp_path / "first", "--classes", order, model="with_transform") == 0
    again = photos, tmp_path / "second", "--init", tmp_path / "first" / "model.pth"
    assert train(*again, model="with_transform") == 2
    assert "in another order" in capsys.readouterr().err
    assert train(*again, "--classes", order, model="with_transform") == 0


def test_a_run_of_version_1_goes_on_with_the_defaults_that_it_began_with(data, tmp_path):
    old = shutil.copytree(FROZEN, tmp_path / "old")
    flags = "--widths", 2, "--blocks", 1, "--batch-size", 12, "--augment", "--epochs", 2
    flags += "--no-keep-tilts", "--ramp", 0  # which are no change
    assert command("train", "cifar10-adaptive", "--data", data, "--out", old, *flags) == 0
    began = json.loads((FROZEN / "settings.json").read_text())
    for name in ("budget", "epochs", "keep_tilts", "ramp", "validation"):
        assert stored(old)["settings"][name] == began.get(name)


def test_a_run_of_version_2_resumes_with_its_tilts(data, tmp_path):
    """It was stopped after step 2 of 4."""
    old = shutil.copytree(FROZEN.with_name("run-2"), tmp_path / "old")
    words = "train", "cifar10-adaptive", "--data", data, "--config", old / "settings.json", "--out"
    assert command(*words, old) == command(*words, tmp_path / "whole") == 0
    found, expected = (metrics(run)[-1]["train_loss"] for run in (old, tmp_path / "whole"))
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.filterwarnings("ignore::qnorm_cuda.QNormWarning")
def test_a_flat_hinge_neither_spoils_validation_nor_stops_a_resumed_run(npz, tmp_path, monkeypatch):  # noqa: F811
    def interrupt(_):
        raise KeyboardInterrupt

    flags = "--loss", f"{NETWORKS}:hinge", "--validation", 6, "--epochs", 10, "--lr", 0.2
    with monkeypatch.context() as patch:
        before_step(patch, 36, interrupt)
        assert train(npz, tmp_path / "run", *flags, model="plain") == 130
    assert train(npz, tmp_path / "run", *flags, model="plain") == 0
    assert metrics(tmp_path / "run")[-1]["validation_loss"] == 0
    assert stored(tmp_path / "run")["epoch"] == 10


def test_metrics_may_gain_a_column_after_an_upgrade():
    assert csv_text([{"a": 1}, {"a": 2, "b": 3}]).split() == ["a,b", "1,", "2,3"]


def test_a_config_of_version_1_keeps_no_tilts():
    assert not OURS.changed(**read_config(FROZEN / "settings.json") | {"epochs": 8}).keeps_tilts


def test_a_network_with_no_input_gradient_is_validated_too(npz, tmp_path):  # noqa: F811
    flags = "--objective", "mc", "--validation", 6
    assert train(npz, tmp_path / "run", *flags, model="without_input_gradient") == 0
    first, *_, last = (row["validation_loss"] for row in metrics(tmp_path / "run"))
    assert 0 < last < first
