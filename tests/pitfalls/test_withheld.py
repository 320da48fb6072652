"""A figure that cannot be right is NaN or an error, and no more is shown than is known."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import qnorm_cuda as qn

from .calls import BY_GRADIENT, ESTIMATORS, examples, heard, log_values, perceptron
from .test_plain_form import QUICK, RISKS, figures, network


def rooted(x):
    """Class 0 wins, but its score is NaN where the first feature is under 0.5."""
    return torch.stack([3 + (x[:, 0] - 0.5).sqrt(), x[:, 1]], dim=1)


NEAR_NAN = torch.tensor([[0.9, 0.5], [0.501, 0.5], [0.2, 0.5]]), torch.zeros(3).long()


@pytest.mark.filterwarnings("ignore::qnorm_cuda.QNormWarning")
@pytest.mark.parametrize("name", ["adaptive", "paper", "mc", "pgd", "gaussian", "attack", "cvar"])
def test_only_the_examples_that_met_a_nan_have_no_value(name):
    found = (ESTIMATORS | RISKS)[name](rooted, *NEAR_NAN)
    assert found.value.isnan().tolist() == found.worst_loss.isnan().tolist() == [False, True, True]
    assert found.diagnostics["withheld_log_value"][0].isnan()
    assert found.robust_accuracy in (None, 1 / 3)
    assert "withheld" in str(found)


def test_what_was_measured_is_kept_across_batches():
    found, said = heard(qn.mc, rooted, *NEAR_NAN, [1, 2], m=50, seed=0, batch_size=1)
    assert found.diagnostics["withheld_log_value"].isfinite().tolist() == [[False, True, False]] * 2
    assert "2 of 3 examples had a NaN loss" in said


def test_a_nan_is_a_failure():
    found, _ = heard(qn.failure_probability, rooted, *NEAR_NAN, method=qn.MonteCarlo(400), seed=0)
    assert found.value.tolist() == pytest.approx([0, 0.48, 1], abs=0.1)


@pytest.mark.parametrize("noise", [{}, {"perturbation": qn.Transform(lambda x, u: x - u / 9, 2)}])
def test_evaluate_counts_a_nan_as_wrong_and_gives_no_mean_loss(noise, tmp_path):
    heard(qn.evaluate, rooted, NEAR_NAN, out=tmp_path, **QUICK | noise)
    found = qn.load(tmp_path)
    assert found.clean_accuracy.value == pytest.approx(2 / 3)
    assert found.robust_accuracy.value == pytest.approx(1 / 3)
    assert math.isnan(found.z[10].value)
    assert math.isnan(found.adversarial_loss.value)
    assert "withheld" in (tmp_path / "report.html").read_text(encoding="utf-8")


def signs(x):
    """Class 1 wins where the first feature passes 0.6."""
    return nn.functional.pad((x[:, :1] - 0.6).sign() + 0.1 * (40 * x[:, 1:]).sin().sign(), (1, 0))


def test_without_a_gradient_only_a_broken_example_has_a_verdict(tmp_path):
    x, y = torch.tensor([[0.58, 0.5], [0.2, 0.5]]), torch.zeros(2).long()
    broken, both = (heard(qn.attack, signs, x[:n], y[:n], eps=0.1, seed=0)[0] for n in (1, 2))
    assert broken.robust_accuracy == 0
    assert both.value.isnan().tolist() == [False, True]
    assert math.isnan(both.robust_accuracy)
    options = {"eps": 0.1, "rho": 0.01, "risk_budget": 100, "out": tmp_path}
    found, _ = heard(qn.evaluate, signs, (x, y), **QUICK | options)
    assert math.isnan(found.risks["ProbAcc_0.01"].value)
    assert "nan" not in str(found)
    assert found.clean_accuracy.value == 1
    assert math.isnan(found.robust_accuracy.value)
    assert math.isnan(found.z[10].value)


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda x: (4096 * x).long() / 4096])
@pytest.mark.parametrize("name", [*BY_GRADIENT, *RISKS])
def test_a_gradient_that_misses_the_main_path_is_refused(name, cut):
    model, weak, (x, y) = network(scale=10), network(scale=0.001), examples()
    with pytest.raises(ValueError, match=r"does not predict.*straight-through"):
        figures(name, lambda x: model(cut(x)) + weak(x), x, y)


def test_even_if_memory_runs_out_during_the_check():
    def call(x):
        calls.append(len(x))
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return model(x.detach()) + weak(x)

    model, weak, calls = network(scale=10), network(scale=0.001), []
    assert "does not predict" in heard(qn.pgd, call, *examples())[1]


@pytest.mark.parametrize("count", [1, 8])
def test_but_a_harmless_detach_is_not(count):
    model, (x, y) = network(scale=3), examples(count)
    found = log_values("pgd", lambda x: model(x) - model(x).detach().amax(1, keepdim=True), x, y)
    torch.testing.assert_close(found, log_values("pgd", model, x, y))


@pytest.mark.parametrize("task", ["multi_label_classification", "regression"])
@pytest.mark.parametrize("name", ["adaptive", "mc", "loss"])
def test_a_model_whose_config_names_another_task_needs_a_loss(name, task):
    model, (x, y) = perceptron(), examples()
    model[1].config = SimpleNamespace(problem_type=task)
    with pytest.raises(ValueError, match=f"problem_type.*{task}.*loss="):
        log_values(name, lambda x: model(x), x, y)
    assert log_values(name, model, x, y, loss=lambda z, y: z.exp().sum(1)).isfinite().all()


def test_an_attack_shows_no_worst_case():
    found = qn.attack(perceptron(), *examples(), budget=10)
    assert "Z_inf" not in str(found)
    assert "worst loss" not in found._repr_html_()


def test_probacc_gives_what_is_proved_beside_its_estimate():
    def model(x):
        return nn.functional.pad(0.01 * x[:, 1:] - 1 + 2 * ((x[:, :1] - 0.3).abs() < 1e-7), (1, 0))

    data = torch.full((4, 2), 0.5), torch.zeros(4).long()
    found = qn.evaluate(model, data, eps=0.5, rho=1e-8, risk_budget=100, **QUICK)
    assert "4 unproven" in str(found)
    assert found.risks["ProbAcc_1e-08_proved"].value == 0
    assert qn.compare(found).to_frame()["ProbAcc_1e-08_low"].item() == 0


def test_a_failure_probability_of_no_examples_has_its_bounds():
    found = qn.failure_probability(perceptron(), *examples(0))
    assert found.upper_bound().shape == found.lower_bound().shape == (0,)
