"""Raising eps from 0, by `--ramp` or in the user's own loop."""

import math
import shutil

import pytest
from torch.nn.functional import cross_entropy

import qnorm_cuda as qn
from qnorm_cuda.workflows.training import trainer

from ..models import small_problem
from .runs import assert_same_run, metrics, train
from .test_nothing_is_lost import FROZEN, FULL, before_step, contents

PGD = ("--objective", "pgd", "--steps", 1)


@pytest.mark.parametrize("flags", [(), PGD], ids=["adaptive", "pgd"])
def test_the_network_sees_noise_that_rises_evenly_to_eps(data, tmp_path, monkeypatch, flags):
    sizes, make_objective = [], trainer.make_objective

    def watched(*arguments, **options):
        def watch(objective, given):
            network, x = given[:2]
            sizes.append(0)

            def measure(module, inputs):
                noise = inputs[0].view(len(x), -1, *x.shape[1:]) - x[:, None]
                sizes[-1] = noise.abs().max().item()  # the last call is the one that trains

            hooks.append(network.register_forward_pre_hook(measure))

        objective, hooks = make_objective(*arguments, **options), []
        objective.register_forward_pre_hook(watch)
        objective.register_forward_hook(lambda *_: hooks.pop().remove())
        return objective

    monkeypatch.setattr(trainer, "make_objective", watched)
    assert train(data, tmp_path, *flags, "--batch-size", 20, "--eps", 0.1, "--ramp", 1.5) == 0
    assert sizes == pytest.approx([0.1 / 6, 0.1 / 2, 0.5 / 6, 0.1], rel=0.01)


def test_it_resumes_within_the_ramp_and_refuses_another(data, tmp_path, monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    flags, stopped = ("--save-every", 0, "--ramp", 2), tmp_path / "stopped"
    assert train(data, tmp_path / "whole", *flags) == 0
    with monkeypatch.context() as patch:
        before_step(patch, 2, interrupt)
        assert train(data, stopped, *flags) == 130
    assert train(data, stopped, *flags, "--ramp", 1) == 2
    assert "ramp was 2.0 and is now 1.0" in capsys.readouterr().err
    assert train(data, stopped, *flags) == 0
    assert_same_run(stopped, tmp_path / "whole")


def test_a_run_from_before_the_setting_resumes_only_without_it(data, tmp_path, capsys):
    old = shutil.copytree(FROZEN, tmp_path / "old")
    assert train(data, old, *FULL, "--ramp", 1) == 2
    assert "ramp was None and is now 1.0" in capsys.readouterr().err
    assert contents(old).items() >= contents(FROZEN).items()
    assert train(data, old, *FULL) == 0
    assert len(metrics(old)) == 2


@pytest.mark.parametrize("q", [100, math.inf])
def test_a_calls_own_noise_may_start_at_zero_and_lasts_for_that_call(q):
    model, x, y = small_problem("cpu")
    loss = qn.QNormLoss(q, eps=0.2, seed=0)
    clean = cross_entropy(model.eval()(x), y).item()
    assert loss(model, x, y, eps=0, advance=False).item() == pytest.approx(clean, rel=1e-5)
    for own in ({"eps": 0.05}, {"perturbation": qn.L2Ball(0.5)}, {"perturbation": qn.Spatial()}):
        alone = qn.QNormLoss(q, **own, method=qn.Adaptive(10), seed=0)
        assert loss(model, x, y, **own, advance=False) == alone(model, x, y)
    assert loss(model, x, y) == qn.QNormLoss(q, eps=0.2, seed=0)(model, x, y)


def test_a_calls_eps_does_not_silently_replace_another_kind_of_noise():
    with pytest.raises(ValueError, match=r"not both.*Gaussian"):
        qn.QNormLoss(10, perturbation=qn.Gaussian(0.1))(*small_problem("cpu"), eps=0.2)
