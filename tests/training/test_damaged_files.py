"""Stored files that are damaged."""

import shutil

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.files import parse
from qnorm_cuda.messages import UsageError
from qnorm_cuda.workflows.journal import Journal
from qnorm_cuda.zoo.networks import PreActResNet

from ..processes import command
from .runs import stored, train

WEIGHTS = PreActResNet((2,), 1).state_dict()
DEEP = "[" * 100_000 + "]" * 100_000
pytestmark = pytest.mark.filterwarnings("always::qnorm_cuda.QNormWarning")


def flip_a_bit(path):
    """In a weight, where `torch.load` notices nothing."""
    content, saved = bytearray(path.read_bytes()), torch.load(path, weights_only=True)
    content[content.index(saved.get("model", saved)["linear.bias"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[:2000])


def empty(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("damage", [flip_a_bit, cut])
@pytest.mark.parametrize("hub", ["", "timm:"])
def test_evaluate_refuses_damaged_weights(tmp_path, damage, hub):
    torch.save(WEIGHTS, path := tmp_path / "pytorch_model.bin")
    damage(path)
    with pytest.raises(UsageError, match=r"pytorch_model\.bin is damaged"):
        qn.evaluate(f"{hub}{tmp_path}" if hub else path, torch.rand(1, 3, 32, 32), device="cpu")


@pytest.mark.parametrize("damage", [flip_a_bit, cut, empty])
def test_a_damaged_model_is_rebuilt_and_a_damaged_checkpoint_refused(
    data, tmp_path, damage, capsys
):
    assert train(data, tmp_path) == 0
    expected = stored(tmp_path)["model"]
    damage(tmp_path / "model.pth")
    assert train(data, tmp_path) == 0
    assert "rebuilding it from checkpoint.pth" in capsys.readouterr().err
    torch.testing.assert_close(stored(tmp_path)["model"], expected, rtol=0, atol=0)

    for name in ("checkpoint.pth", "model.pth"):
        damage(tmp_path / name)
    for name in ("checkpoint.pth", "model.pth"):
        assert train(data, tmp_path) == 2
        assert f"qnorm-cuda: {tmp_path / name} is damaged" in capsys.readouterr().err
        (tmp_path / name).unlink()
    assert train(data, tmp_path) == 0  # as the messages advise


def test_a_model_is_no_checkpoint(data, tmp_path, capsys):
    assert train(data, tmp_path) == 0
    (tmp_path / "model.pth").replace(tmp_path / "checkpoint.pth")
    assert train(data, tmp_path) == 2
    assert "it holds only weights" in capsys.readouterr().err


def test_reproduce_measures_no_damaged_model(data, tmp_path, capsys):
    flags = ["--table", 6, "--rows", "standard", "--quick", "--limit", 4, "--test-limit", 2]
    flags += ["--effort", 0.0001, "--widths", 2, "--data", data, "--out", tmp_path]
    assert command("reproduce", *flags) == 0
    (model,) = tmp_path.rglob("model.pth")
    flip_a_bit(model)
    model.with_name("checkpoint.pth").unlink()
    shutil.rmtree(tmp_path / "cells")
    assert command("reproduce", *flags) == 2
    assert "model.pth is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--seeds", "--effort"])
def test_reproduce_refuses_an_absurd_count(tmp_path, flag, capsys):
    assert command("reproduce", "--table", 4, "--out", tmp_path, flag, 10**12) == 2
    assert "the limit is 1,000" in capsys.readouterr().err


def test_nesting_is_read_up_to_its_limit():
    assert str(parse("[" * 64 + "]" * 64)).count("[") == 64
    with pytest.raises(ValueError, match="more than 64 levels"):
        parse('{"a":' * 65 + "1" + "}" * 65)


def test_deep_json_is_refused_by_name(data, tmp_path, capsys):
    (path := tmp_path / "settings.json").write_text(DEEP)
    for out, flags in ((tmp_path, []), (tmp_path / "run", ["--config", path])):
        assert train(data, out, *flags) == 2
        assert f"{path}: it is nested more than 64 levels" in capsys.readouterr().err


def test_a_deep_line_of_a_journal_counts_as_damaged(tmp_path):
    Journal(tmp_path).append([{"index": 0}])
    (path,) = tmp_path.glob("*.jsonl")
    path.write_text(f"{path.read_text()}{DEEP}\n")
    with pytest.warns(qn.QNormWarning, match="Line 3 .* is damaged"):
        assert list(Journal(tmp_path).rows()) == [{"index": 0}]
