"""Checkpoints as other scripts save them."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qnorm_cuda.messages import UsageError
from qnorm_cuda.zoo.checkpoints import Checkpoint, load_network
from qnorm_cuda.zoo.examples import checksum
from qnorm_cuda.zoo.model_names import open_model
from qnorm_cuda.zoo.networks import PreActResNet

from .helpers import COLOURS, quick, save_images

FROZEN = Path(__file__).parent / "frozen/checkpoint-2/model.pth"
WEIGHTS, OTHERS = (PreActResNet((2,), 1).state_dict() for _ in range(2))


def prefixed(prefix, weights=WEIGHTS):
    return {prefix + name: value for name, value in weights.items()}


def loaded(path):
    """The weights that a network gets, which must be those of a network built from the file."""
    Checkpoint(path).load_into(network := PreActResNet((2,), 1))
    built = open_model(path, None, torch.device("cpu")).network
    torch.testing.assert_close(built.state_dict(), network.state_dict())
    return network.state_dict()


LAYOUTS = {
    "net": {"net": prefixed("module."), "acc": np.float32(0.9), "history": np.ones(3)},
    "model_state_dict": {"model": "resnet", "model_state_dict": WEIGHTS, "epoch": np.int32(3)},
    "Lightning": {"state_dict": prefixed("model."), "args": argparse.Namespace(lr=0.1)},
    "nested": {"model": {"state_dict": prefixed("net._orig_mod.")}, "format": "pt"},
    "averaged": prefixed("module.") | {"n_averaged": torch.tensor(4)},
    "twice": {"model": prefixed("module.model.") | prefixed("module.attacker.model.")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_are_found_under_other_keys(tmp_path, layout):
    torch.save(LAYOUTS[layout], tmp_path / "a.pth")
    torch.testing.assert_close(loaded(tmp_path / "a.pth"), WEIGHTS)


@given(
    wrappers=st.lists(st.sampled_from(["module.", "0.", "1.", "model.", "weight."]), max_size=3),
    keys=st.lists(st.sampled_from(["model", "best", "a.b", 3]), max_size=3),
)
def test_any_wrappers_and_keys_give_the_same_weights(tmp_path_factory, wrappers, keys):
    saved, fresh = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    stored = saved.state_dict(prefix="".join(wrappers))
    for key in keys:
        stored = {key: stored, "epoch": 3}
    torch.save(stored, path := tmp_path_factory.getbasetemp() / "wrapped.pth")
    Checkpoint(path).load_into(fresh)
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict())
    assert Checkpoint(path).checksum() == checksum(saved.state_dict().values())


@pytest.mark.parametrize(
    ("stored", "first", "second"),
    [
        ({"model": WEIGHTS, "model_ema": OTHERS}, "model", "model_ema"),
        ({"state": WEIGHTS | prefixed("ema.", OTHERS)}, "state", "state/ema"),
        (prefixed("student.") | prefixed("teacher.", OTHERS), "student", "teacher"),
    ],
)
def test_a_choice_of_weights_is_left_to_the_user(tmp_path, stored, first, second):
    torch.save(stored, tmp_path / "a.pth")
    with pytest.raises(UsageError, match=f"under '{first}', '{second}'.*a.pth:{second}"):
        loaded(tmp_path / "a.pth")
    torch.testing.assert_close(loaded(tmp_path / f"a.pth:{first}"), WEIGHTS)
    torch.testing.assert_close(loaded(tmp_path / f"a.pth:{second}"), OTHERS)


def test_a_wrappers_own_weights_are_not_dropped_unasked(tmp_path):
    torch.save(prefixed("model.") | {"normalizer.mean": torch.ones(3)}, tmp_path / "a.pth")
    with pytest.raises(UsageError, match=r"holds 'normalizer\.mean'.*a\.pth:model"):
        loaded(tmp_path / "a.pth")
    torch.testing.assert_close(loaded(tmp_path / "a.pth:model"), WEIGHTS)


@pytest.mark.parametrize(("widths", "blocks"), [((2,), 2), ((3,), 1), ((2, 2), 1)])
def test_a_larger_or_smaller_network_is_another_one(tmp_path, widths, blocks):
    networks = PreActResNet((2,), 1), PreActResNet(widths, blocks)
    for saved, other in (networks, networks[::-1]):
        torch.save(saved.state_dict(), tmp_path / "a.pth")
        with pytest.raises(UsageError, match="holds another network"):
            Checkpoint(tmp_path / "a.pth").load_into(other)


def test_files_without_checksums_still_load(tmp_path):
    torch.save(WEIGHTS, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(WEIGHTS, tmp_path / "quick.pth")
    for name in ("old.pth", "quick.pth"):
        torch.testing.assert_close(loaded(tmp_path / name), WEIGHTS)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Detected pickle protocol")
def test_a_sound_file_that_cannot_be_loaded_is_refused_as_what_it_is(tmp_path):
    torch.jit.script(nn.Linear(2, 2)).save(tmp_path / "script.pt")
    torch.save(WEIGHTS, tmp_path / "four.pth", pickle_protocol=4)
    for name, cause in (("script.pt", "is a TorchScript archive"), ("four.pth", "pickle protocol")):
        with pytest.raises(UsageError, match=cause):
            load_network(tmp_path / name)


def test_a_checkpoint_of_version_2_names_its_classes(tmp_path):
    save_images(tmp_path, [f"{name}/a.png" for name in COLOURS])
    found = quick("tests.evaluation.helpers:Colours", tmp_path, weights=FROZEN, device="cpu")
    assert (found.examples["label"].tolist(), found.clean_accuracy.value) == ([2, 1, 0], 1)
