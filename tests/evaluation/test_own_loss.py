"""`evaluate(loss=...)`: regression, segmentation and several tags."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import qnorm_cuda as qn
from qnorm_cuda.cli import main
from qnorm_cuda.messages import UsageError

from .helpers import QUICK_FLAGS, Colours, csv_rows, quick, same_examples, save_images, tinted
from .test_outputs import Page

FROZEN = Path(__file__).parent / "frozen/evaluation-2"
X, Y = tinted(6)


def brightness():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 1, bias=False))
    nn.init.constant_(model[1].weight, 1 / 48)
    return model


def squared_error(outputs, y):
    return (outputs[:, 0] - y).square()


def by_pixel(outputs, y):
    return cross_entropy(outputs, y, reduction="none").mean((1, 2))


def by_tag(outputs, y):
    return binary_cross_entropy_with_logits(outputs, y.float(), reduction="none").sum(1)


def by_class(outputs, y):
    return cross_entropy(outputs, y, reduction="none")


def test_a_regression_has_its_exact_figures_and_a_report_without_accuracies(tmp_path):
    """The error is 0.1 plus the mean of 48 uniform numbers in ±0.2."""
    x, y = X + 3, (X + 3).mean((1, 2, 3)) - 0.1
    options = {"eps": 0.2, "bounds": None, "budget": 200, "steps": 10, "q": 1}
    found = quick(brightness(), (x, y), loss=squared_error, out=tmp_path, **options)
    assert found.clean_loss.value == pytest.approx(0.01, rel=1e-3)
    assert found.z[1].value == pytest.approx(0.01 + 0.04 / 144, abs=4 * found.z[1].sampling_error)
    assert found.adversarial_loss.value == pytest.approx(0.09, rel=1e-3)
    assert found.clean_accuracy is found.random_accuracy is found.robust_accuracy is None
    text = Page(tmp_path / "report.html").text
    assert "squared_error" in text
    assert "accuracy" not in text + str(found) + found._repr_html_()
    assert same_examples(found, qn.load(tmp_path))


TASKS = {
    "masks": (lambda: nn.Conv2d(3, 4, 3, padding=1), (4 * X[:, 0]).byte(), by_pixel),
    "tags": (Colours, X[:, :, 0, 0] > 0.3, by_tag),
    "images": (nn.Tanh, X, lambda outputs, y: (outputs - y).square().mean((1, 2, 3))),
}


@pytest.mark.parametrize("form", ["pair", "dataset", "loader", "batches", "npz"])
@pytest.mark.parametrize("task", TASKS)
def test_targets_reach_the_loss_as_they_are(task, form, tmp_path):
    (make, y, loss), out = TASKS[task], tmp_path / "run" if form == "npz" else None
    np.savez(tmp_path / "a.npz", x=X, y=y)
    data = {
        "pair": (X, y),
        "dataset": TensorDataset(X, y),
        "loader": DataLoader(TensorDataset(X, y), batch_size=4, shuffle=True),
        "batches": zip(X.split(4), y.split(4), strict=True),
        "npz": tmp_path / "a.npz",
    }[form]
    found = quick(model := make(), data, loss=loss, out=out)
    expected = loss(model(X), y.long() if task == "masks" else y)
    assert found.examples["clean_loss"].tolist() == pytest.approx(expected.tolist(), rel=1e-4)
    assert found.clean_loss.value < found.adversarial_loss.value
    assert out is None or len(Page(out / "report.html").contents("png")) == 3 * 6


def test_the_command_takes_a_loss_and_numbers_from_a_label_file(tmp_path):
    photos, out = save_images(tmp_path / "photos", ["a.png", "b.png"]), tmp_path / "run"
    (tmp_path / "ages.csv").write_text("file,label\na.png,31.5\nb.png,-2\n")
    flags = ["--labels", str(tmp_path / "ages.csv"), "--out", str(out), *QUICK_FLAGS]
    flags += ["--loss", f"{__name__}:squared_error"]
    assert main(["evaluate", f"{__name__}:brightness", str(photos), *flags]) == 0
    expected = squared_error(brightness()(tinted(2)[0]), torch.tensor([31.5, -2]))
    found = [float(row["clean_loss"]) for row in csv_rows(out)[::2]]
    assert found == pytest.approx(expected.tolist(), rel=1e-4)


def test_class_names_still_become_indices(tmp_path):
    photos = save_images(tmp_path, ["red/1.png", "green/2.png"])
    options = {"classes": ["red", "green", "blue"]}
    own, usual = (quick(Colours(), photos, loss=loss, **options) for loss in (by_class, None))
    assert own.clean_loss.value == pytest.approx(usual.clean_loss.value, rel=1e-4)


def test_an_example_whose_target_is_missing_is_skipped():
    y = torch.tensor([1, torch.nan, 1, 1, 1, 1])
    with pytest.warns(qn.QNormWarning, match="1 of 6 examples could not be read"):
        found = quick(brightness(), (X, y), loss=squared_error)
    assert found.skipped == [{"name": "1", "cause": "its target contains NaN"}]


@pytest.mark.parametrize(
    ("data", "loss", "cause"),
    [
        (X, squared_error, "needs a target for each example"),
        ((X, Y[:5]), squared_error, "6 inputs need 6 targets"),
        ((X, [[1], [1, 2]] * 3), squared_error, "differ in shape"),
        ((X, ["1.5", "N/A"] * 3), squared_error, r"'N/A' \(row 1\) is not a number"),
        ((X, Y), lambda outputs, y: outputs.mean(), "reduction='none'"),
        ((X, Y), lambda outputs, y: -outputs, "non-negative"),
        ((X, Y), by_pixel, "or the loss failed"),
        ((X, Y), nn.MSELoss, "must be a function"),
        ((X, Y + 0.5), None, "give loss="),
    ],
)
def test_a_fault_is_named_before_the_folder_is_made(tmp_path, data, loss, cause):
    with pytest.raises(UsageError, match=cause):
        quick(brightness(), data, loss=loss, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_results_of_version_2_open_and_refuse_another_loss(tmp_path):
    assert json.loads((FROZEN / "results.json").read_text())["version"] == 2
    stored, out = qn.load(FROZEN), shutil.copytree(FROZEN, tmp_path / "run")
    assert (stored.robust_accuracy, len(stored.to_frame())) == (None, 4)
    data = X[:2].flatten(1), torch.ones(2)
    with pytest.raises(UsageError, match="loss was 'squared_error'"):
        quick(brightness(), data, loss=lambda outputs, y: outputs.abs(), out=out)


def test_compare_tells_two_nameless_losses_apart_whatever_the_models():
    losses = [lambda v, y, power=power: (v[:, 0] - y).abs() ** power for power in (2, 2, 1)]
    models = [nn.Sequential(nn.Flatten(), nn.Linear(48, 1)) for _ in losses]
    first, same, other = (quick(m, (X, Y), loss=f) for m, f in zip(models, losses, strict=True))
    assert len(qn.compare(first, same)) == 2
    with pytest.warns(qn.QNormWarning, match="different losses"):
        qn.compare(first, other)
