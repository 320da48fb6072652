"""Nothing in a run's folder is lost, and no run mixes two protocols."""

import shutil
from pathlib import Path

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.messages import UsageError
from qnorm_cuda.workflows.evaluation.run import Run
from qnorm_cuda.workflows.folders import PROTOCOL

from .helpers import Colours, quick, same_examples, tinted

FROZEN = Path(__file__).parent / "frozen"
X, Y = tinted(3)
# Each sample's folder, its protocol, and the call that made it.
OLD_RUNS = {
    "unfinished": (FROZEN / "evaluation-1", 1, Colours(), (X, Y), {}),
    "with risks": (
        *(FROZEN / "evaluation-3", 2, Colours(), (X, Y)),
        {"eps": 0.9, "risks": True, "risk_budget": 40},
    ),
    "sweep": (
        *(FROZEN.parents[1] / "results/frozen/sweep-1", 1, torch.nn.Identity()),
        *((X.mean((2, 3)), Y), {"sweep": [0.1, 0.2]}),
    ),
}


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("kind", OLD_RUNS)
def test_an_old_run_is_measured_again_and_keeps_its_files(tmp_path, kind):
    sample, protocol, model, data, options = OLD_RUNS[kind]
    out = shutil.copytree(sample, tmp_path / "run")
    with pytest.raises(UsageError, match="seed was 0 and is now 1"):
        quick(model, data, out=out, seed=1, **options)
    assert contents(out) == contents(sample)
    with pytest.warns(qn.QNormWarning, match=f"kept in .*protocol-{protocol}"):
        quick(model, data, out=out, **options)
    quick(model, data, out=out, **options)
    assert contents(out / f"protocol-{protocol}") == contents(sample)
    for found, fresh in zip(*map(qn.compare, (out, quick(model, data, **options))), strict=True):
        assert (found.z, found.settings["protocol"]) == (fresh.z, PROTOCOL)


def test_a_stop_while_the_old_files_move_loses_none(tmp_path, monkeypatch):
    out, rename = shutil.copytree(FROZEN / "evaluation-1", tmp_path / "run"), Path.rename

    def one_and_stop(path, target):
        rename(path, target)
        raise KeyboardInterrupt

    (out / "notes.txt").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", one_and_stop)
        with pytest.raises(KeyboardInterrupt):
            quick(Colours(), (X, Y), out=out)
    with pytest.warns(qn.QNormWarning, match="measured again"):
        found = quick(Colours(), (X, Y), out=out)
    assert same_examples(found, quick(Colours(), (X, Y)))
    assert contents(out / "protocol-1") == contents(FROZEN / "evaluation-1")
    assert (out / "notes.txt").exists()


def test_a_run_of_version_3_opens_and_is_not_measured_again(tmp_path, monkeypatch):
    out = shutil.copytree(FROZEN / "evaluation-4", tmp_path / "run")
    monkeypatch.setattr(Run, "work", lambda *_, **__: pytest.fail("it was measured again"))
    found, stored = quick(Colours(), (X, Y), out=out, measure=[]), qn.load(FROZEN / "evaluation-4")
    assert (found.z, found.robust_accuracy) == (stored.z, stored.robust_accuracy)


def test_a_sweep_keeps_its_earlier_values_and_a_refusal_writes_nothing(tmp_path):
    def run(sweep, model=None, **options):
        return quick(model or Colours(), (X, Y), sweep=sweep, out=tmp_path, **options)

    run([0.02])
    assert len(run([0.01])) == 1
    assert [each.settings["eps"] for each in qn.load(tmp_path)] == [0.01, 0.02]
    before, recoded = contents(tmp_path), Colours()
    recoded.register_forward_hook(lambda module, x, logits: logits / 2)
    with pytest.raises(UsageError, match="budget was 5"):
        run([0.005, 0.02], budget=6)
    with pytest.raises(UsageError, match="the model has changed"):
        run([0.005], recoded)
    assert contents(tmp_path) == before


def test_a_folder_is_not_resumed_with_another_search(tmp_path):
    def run(differentiable):
        tint = qn.Transform(lambda x, p: x * p[:, :, None, None], 3, differentiable=differentiable)
        return quick(Colours(), (X, Y), perturbation=tint, out=tmp_path)

    run(False)
    with pytest.raises(UsageError, match="gradient was False"):
        run(True)
