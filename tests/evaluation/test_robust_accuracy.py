"""Which wrong classes count."""

from dataclasses import replace

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda import api

from .helpers import Decoy, quick

DATA = torch.full((4, 2), 0.5), torch.zeros(4, dtype=torch.int64)


def evaluate(**options):
    return quick(
        Decoy(), DATA, **{"q": 1, "eps": 0.3, "steps": 10, "attack_budget": None} | options
    )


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


@pytest.mark.parametrize("estimator", ["ps_hmc", "pgd"])
def test_a_wrong_class_counts_though_another_search_met_a_larger_loss(estimator, monkeypatch):
    def lucky(*arguments, **options):
        found = getattr(qn, estimator)(*arguments, **options)
        return replace(
            found, worst_input=torch.full_like(found.worst_input, 0.2), worst_loss=found.clean_loss
        )

    assert evaluate(attack_budget=5).robust_accuracy.value == 1  # too few passes to reach class 4
    monkeypatch.setattr(api, estimator, lucky)
    assert evaluate(attack_budget=5).robust_accuracy.value == 0


def test_compare_points_out_different_attack_budgets():
    with pytest.warns(qn.QNormWarning, match="different attack budgets"):
        qn.compare(evaluate(attack_budget=5), evaluate(attack_budget=6))
