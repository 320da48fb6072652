"""`qnorm-cuda train`: objectives, settings and schedules."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from qnorm_cuda.api import perturb
from qnorm_cuda.messages import UsageError
from qnorm_cuda.model import graphs
from qnorm_cuda.paper.recipes import RECIPES
from qnorm_cuda.workflows.ranks import Ranks
from qnorm_cuda.workflows.training.data import FLIP_AND_CROP, Batches, load_splits
from qnorm_cuda.workflows.training.schedules import learning_rate, q_at
from qnorm_cuda.workflows.training.settings import Settings
from qnorm_cuda.workflows.training.trainer import Trainer
from qnorm_cuda.zoo.checkpoints import load_network
from qnorm_cuda.zoo.datasets import Images

from ..emulator.graphs import EmulatedRecorder
from .runs import metrics, stored, train


@pytest.mark.parametrize("perturbation", ["linf", "spatial"])
@pytest.mark.parametrize("objective", ["standard", "mc", "ps", "pgd", "adaptive"])
def test_every_objective_learns(data, tmp_path, objective, perturbation, capsys):
    flags = ["--objective", objective, "--perturbation", perturbation, "--m", 2, "--steps", 2]
    flags += ["--widths", 6]  # a narrower one still gives one answer after so few steps
    assert train(data, tmp_path, *flags, "--epochs", 3, "--drops", "--warmup", 0) == 0
    rows = metrics(tmp_path)
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]
    assert load_network(tmp_path / "model.pth")(torch.rand(2, 3, 32, 32)).shape == (2, 10)
    assert "12/12 [" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("recipe", ["mnist-adaptive", "cifar10-pgd", "spatial-mc-10"])
def test_a_step_on_each_device_moves_every_weight(data, recipe, precision, device):
    small = {"widths": (2,), "steps": 1, "budget": 2, "m": 2, "batch_size": 2, "validation": 0}
    settings, ranks = (
        replace(RECIPES[recipe], **small, precision=precision, augment=True),
        Ranks(device),
    )
    trainer = Trainer(settings, load_splits(settings, data, ranks), ranks)
    before = [parameter.clone() for parameter in trainer.network.parameters()]
    assert trainer.step() > 0
    assert not any(map(torch.equal, before, trainer.network.parameters()))


@pytest.mark.parametrize("recipe", ["cifar10-adaptive", "cifar10-pgd"])
def test_one_graph_serves_a_whole_run(data, tmp_path, monkeypatch, recipe):
    recorder, flags = EmulatedRecorder(), ["--limit", 36, "--validation", 0, "--steps", 2]
    monkeypatch.setitem(graphs.RECORDERS, "cpu", lambda device: recorder)
    assert train(data, tmp_path / "replayed", *flags, "--graphs", recipe=recipe) == 0
    assert train(data, tmp_path / "eager", *flags, recipe=recipe) == 0
    assert len(recorder.tapes) == 1
    assert (
        metrics(tmp_path / "replayed")[0]["train_loss"]
        == metrics(tmp_path / "eager")[0]["train_loss"]
    )


def test_a_run_can_start_from_trained_weights(data, tmp_path, capsys):
    assert train(data, tmp_path / "a") == 0
    flags = ["--init", tmp_path / "a/model.pth", "--lr", 1e-9]
    assert train(data, tmp_path / "b", *flags) == 0
    torch.testing.assert_close(*(stored(tmp_path / run)["model"]["linear.weight"] for run in "ab"))
    assert train(data, tmp_path / "b", *flags[2:]) == 2
    assert "initial_weights was" in capsys.readouterr().err
    assert train(data, tmp_path / "c", *flags, "--widths", 3) == 2
    assert "holds another network" in capsys.readouterr().err


def test_early_stopping_keeps_the_best_epoch(data, tmp_path, monkeypatch):
    def ruinous_at_last(settings, epochs_done):
        return 0.1 if epochs_done < 4 else 50

    monkeypatch.setattr("qnorm_cuda.workflows.training.trainer.learning_rate", ruinous_at_last)
    flags = ["--validation", 10, "--steps", 2, "--epochs", 5]
    assert train(data, tmp_path, *flags, recipe="cifar10-pgd") == 0
    best = min(metrics(tmp_path), key=lambda row: row["validation_loss"])
    assert stored(tmp_path)["epoch"] == best["epoch"] < 5
    last = stored(tmp_path, "checkpoint.pth")["model"]
    assert not torch.equal(stored(tmp_path)["model"]["linear.bias"], last["linear.bias"])
    # The released attack runs in train mode: two probes, two steps, its score and the step itself.
    assert last["bn.num_batches_tracked"] == 5 * 3 * 6


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.toml", 'eps = "8/255"\nweight-decay = 0\nepochs = 9\nobjective = "standard"'),
        (
            "c.json",
            '\ufeff{"eps": "8/255", "weight_decay": 0, "epochs": 9, "objective": "standard"}',
        ),
    ],
)
def test_flags_beat_the_config_file_which_beats_the_recipe(data, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert train(data, tmp_path / "a", "--config", tmp_path / name) == 0
    settings = json.loads((tmp_path / "a/settings.json").read_text())
    assert [settings[n] for n in ("eps", "weight_decay", "epochs", "lr")] == [8 / 255, 0, 2, 0.1]
    config = ["--config", tmp_path / "a/settings.json"]
    assert train(data, tmp_path / "b", *config, recipe="mnist-pgd") == 0
    assert stored(tmp_path / "b")["settings"] == stored(tmp_path / "a")["settings"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("epoch = 3", "Did you mean 'epochs'"),
        ("lr = 0", "lr must be a positive"),
        ('lr = "fast"', "lr must be a finite number"),
        ("steps = 2.5", "steps must be a whole number"),
        ("drops = 0.5", "drops must be a list"),
        ("drops = [100, 150]", "shares of the run"),
        ("augment = 1", "true or false"),
        ('optimiser = "lion"', "'adam', 'sgd'"),
        ("eps = 8", "Did you mean 8/255"),
        ("validation = 40", "leaves none of the 40"),
        ("lr = ", "could not read the config file"),
        (f"m = {10**12}", "m is 1,000,000,000,000, but the limit is 1,000,000"),
        (f"limit = {10**30}", "but the limit is"),
        pytest.param(f"lr = {10**400}", "lr must be a finite number", id="a huge float"),
        ('objective = "ps"\nm = 100000\nL = 100000', "the limit is 10,000,000"),
        pytest.param(f"drops = {'[' * 70}{']' * 70}", "more than 64 levels", id="deep"),
        pytest.param(f"drops = {'[' * 9999}{']' * 9999}", "more than 64 levels", id="deeper"),
        pytest.param(f"{'a.' * 99999}a = 1", "more than 64 levels", id="a long dotted key"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(data, tmp_path, config, message, capsys):
    (tmp_path / "c.toml").write_text(config)
    assert train(data, tmp_path / "run", "--config", tmp_path / "c.toml") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["epochs", "budget", "m", "L", "steps", "widths", "blocks"])
def test_an_absurd_count_is_refused_at_once(data, tmp_path, name, capsys):
    assert train(data, tmp_path / "run", f"--{name}", 10**12) == 2
    assert f"{name} is 1,000,000,000,000, but the limit is" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_network_may_be_large_but_not_absurd():
    assert Settings(dataset="cifar10", widths=(256, 512, 1024), blocks=11).blocks == 11
    with pytest.raises(UsageError, match="the limits are 64 and 2,000,000,000"):
        Settings(dataset="cifar10", widths=(4096,), blocks=1000)


def test_schedules():
    steps, triangle = RECIPES["cifar10-standard"], RECIPES["spatial-standard"]
    rates = [learning_rate(steps, epoch) for epoch in (0, 99.9, 100, 133, 134)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001])
    rates = [learning_rate(triangle, epoch) for epoch in (0.5, 10, 20, 35, 50)]
    assert rates == pytest.approx([0.0025, 0.05, 0.1, 0.05, 0])
    powers = [q_at(Settings(q=100, warmup=2), epoch) for epoch in (0, 1, 2, 9)]
    assert powers == pytest.approx([1, 10, 100, 100])


@given(count=st.integers(10, 50), size=st.integers(1, 60), seed=st.integers(0, 2**40))
def test_an_epoch_has_each_image_once_in_a_new_order(count, size, seed):
    batches = Batches(Settings(batch_size=size, seed=seed), Images(*torch.zeros(2, count)))
    steps = torch.arange(2 * batches.per_epoch).view(2, -1).tolist()
    first, second = (torch.cat([batches.index(step) for step in epoch]).tolist() for epoch in steps)
    assert sorted(first) == sorted(second) == list(range(count))
    assert first != second


def test_augmentation_gives_every_flip_and_crop_and_nothing_else():
    image = torch.rand(1, 1, 32, 32)
    crops = pad(image, (4,) * 4, "reflect").unfold(2, 32, 1).unfold(3, 32, 1).reshape(81, 32, 32)
    found = perturb(image.repeat(2000, 1, 1, 1), FLIP_AND_CROP, 0, torch.arange(2000))
    known = torch.cat([crops, crops.flip(2)])
    distance, nearest = torch.cdist(found[:, 0, 9].double(), known[:, 9].double()).min(1)
    torch.testing.assert_close(found[:, 0], known[nearest])
    assert distance.max() < 1e-4
    assert len(nearest.unique()) == 162
