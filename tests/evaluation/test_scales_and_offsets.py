"""Pixels and labels that are counted otherwise than the model counts them."""

import pytest
import torch

from qnorm_cuda import QNormWarning, Spatial
from qnorm_cuda.messages import UsageError

from .helpers import Colours, quick, save_images, tinted

X, Y = tinted(6)
BYTES = (X * 255).round().byte()


def from_bytes(images):
    return Colours()(images / 255)


@pytest.mark.parametrize("kind", ["tensor", "array", "folder"])
@pytest.mark.parametrize(
    "options",
    [
        {"eps": 8, "bounds": (0, 255)},
        {"eps": 0.5, "bounds": ([0] * 3, [255] * 3)},
        {"eps": 8, "bounds": None},
        {"perturbation": Spatial(), "bounds": (0, 255)},
    ],
)
def test_bytes_are_never_measured_on_two_scales(tmp_path, kind, options):
    data = {"tensor": (BYTES, Y), "array": (BYTES.numpy(), Y), "folder": tmp_path}[kind]
    save_images(tmp_path, ["0/a.png"])
    with pytest.raises(UsageError, match=r"divided by 255.*eps=8/255.*as floats"):
        quick(from_bytes, data, **options)


def test_both_cures_give_the_same_figures():
    floats = quick(from_bytes, (BYTES.float(), Y), eps=8, bounds=(0, 255))
    unit = quick(Colours(), (BYTES, Y), eps=8 / 255)
    assert floats.adversarial_loss.value == pytest.approx(unit.adversarial_loss.value, rel=1e-3)


def with_classes_around(images):
    return torch.nn.functional.pad(Colours()(images), (1, 6))


@pytest.mark.parametrize("first", [1, -1])
def test_labels_that_are_off_by_one_are_refused_until_the_user_says(first, tmp_path):
    data = X, Y + 1 + first
    with pytest.raises(UsageError, match=f"off by one.*--first-label {first}"):
        quick(with_classes_around, data, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert quick(with_classes_around, data, first_label=first).clean_accuracy.value == 1
    with pytest.warns(QNormWarning, match="near chance"):
        assert quick(with_classes_around, data, first_label=0).clean_accuracy.value == 0


def test_labels_in_another_order_are_not():
    with pytest.warns(QNormWarning, match="near chance"):
        found = quick(with_classes_around, (X, 9 - Y))
    assert "off by one" not in found.warnings[0]
