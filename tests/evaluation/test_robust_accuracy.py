"""Which wrong classes count, now and in a run that an earlier release began."""

import json
from dataclasses import replace

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.messages import UsageError
from qnorm_cuda.workflows.evaluation import protocol

from .helpers import Decoy, quick

DATA = torch.full((4, 2), 0.5), torch.zeros(4, dtype=torch.int64)


def evaluate(**options):
    return quick(
        Decoy(), DATA, **{"q": 1, "eps": 0.3, "steps": 10, "attack_budget": None} | options
    )


def as_the_first_release_left_it(folder):
    """Stopped before its first batch was saved."""
    settings = json.loads((folder / "settings.json").read_text())
    del settings["protocol"], settings["attack_budget"]
    (folder / "settings.json").write_text(json.dumps(settings | {"version": 1}))
    for file in folder.glob("journal/*"):
        file.unlink()


@pytest.mark.parametrize("noise", [{}, {"eps": None, "perturbation": qn.L2Ball(0.3 * 2**0.5)}])
def test_attack_gives_the_accuracy_and_pgd_the_loss(noise):
    found, options = evaluate(**noise), {"eps": 0.3, "seed": 0} | noise
    ascent, attack = (
        qn.pgd(Decoy(), *DATA, steps=10, **options),
        qn.attack(Decoy(), *DATA, **options),
    )
    assert (found.robust_accuracy.value, attack.robust_accuracy, ascent.robust_accuracy) == (
        0,
        0,
        1,
    )
    assert (found.examples["worst_loss"] >= ascent.worst_loss).all()
    assert (ascent.worst_loss > attack.worst_loss).all()


def test_an_old_run_resumes_by_its_own_protocol_and_says_so(tmp_path):
    new = evaluate(out=tmp_path)
    with pytest.raises(UsageError, match="attack_budget was 1000 and is now 50"):
        evaluate(out=tmp_path, attack_budget=50)
    as_the_first_release_left_it(tmp_path)
    with pytest.raises(UsageError, match="protocol was None and is now 2"):
        evaluate(out=tmp_path, attack_budget=1000)
    old = evaluate(out=tmp_path)
    assert (old.robust_accuracy.value, old.z) == (1, new.z)
    assert "old protocol has no `attack`" in old.notes[0]
    assert not new.notes


@pytest.mark.parametrize("estimator", ["ps_hmc", "pgd"])
def test_a_wrong_class_counts_though_another_search_met_a_larger_loss(estimator, monkeypatch):
    def lucky(*arguments, **options):
        found = getattr(qn, estimator)(*arguments, **options)
        return replace(
            found, worst_input=torch.full_like(found.worst_input, 0.2), worst_loss=found.clean_loss
        )

    assert evaluate(attack_budget=5).robust_accuracy.value == 1  # too few passes to reach class 4
    monkeypatch.setattr(protocol, estimator, lucky)
    assert evaluate(attack_budget=5).robust_accuracy.value == 0


def test_compare_points_out_different_attack_budgets():
    with pytest.warns(qn.QNormWarning, match="different attack budgets"):
        qn.compare(evaluate(attack_budget=5), evaluate(attack_budget=6))
