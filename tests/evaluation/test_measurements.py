"""Choosing measurements, adding them to a folder, and what each one gives."""

import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binom
from torch import nn

import qnorm_cuda as qn
from qnorm_cuda.api import anytime_bounds, progress_bar
from qnorm_cuda.cli import main
from qnorm_cuda.messages import UsageError

from .helpers import QUICK_FLAGS, Colours, Decoy, csv_rows, quick, same_examples, tinted
from .test_outputs import MODEL, Page

DATA = tinted(12)
EPS = 0.18  # which breaks some of them


def spent(call, model=None):
    """The passes that a call asks of its model, and its result."""
    model, counts = model or Colours(), []
    model.register_forward_hook(lambda _, x, out: counts.append(len(out) * (1 + out.requires_grad)))
    result = call(model)
    return sum(counts) / 2, result


def test_the_attack_alone_costs_little_more_than_its_estimator():
    data = tinted(48)
    alone, expected = spent(lambda model: qn.attack(model, *data, eps=EPS, seed=0))
    passes, found = spent(lambda m: quick(m, data, eps=EPS, measure=["attack"], attack_budget=None))
    assert alone < passes < 1.2 * alone
    assert 0 < found.robust_accuracy.value == expected.robust_accuracy < 1
    assert (found.z, found.adversarial_loss, found.random_accuracy) == ({}, None, None)
    assert found.clean_loss.value == pytest.approx(expected.clean_loss.mean().item())


@pytest.mark.parametrize("noise", [{"eps": EPS}, {"perturbation": qn.Spatial()}], ids=str)
@pytest.mark.parametrize("order", [("attack", "qnorm"), ("qnorm", "attack")])
def test_a_folder_gains_a_measurement_and_repeats_nothing(order, noise, tmp_path):
    def run(measure, out=tmp_path):
        return spent(lambda model: quick(model, DATA, measure=measure, out=out, **noise))

    (first, part), (second, both), (trial, again) = (run([name]) for name in (*order, order[0]))
    whole, expected = run(None, out=None)
    assert first + second - trial == whole
    assert str(both) == str(again) == str(qn.load(tmp_path)) == str(expected) != str(part)
    assert same_examples(expected, both)


def test_a_run_with_no_q_has_every_form(tmp_path):
    found = quick(Colours(), DATA, eps=EPS, measure="attack", out=tmp_path)
    stored = qn.load(tmp_path)
    assert str(stored) == str(found)
    assert stored.to_frame().equals(found.to_frame())
    assert len(csv_rows(tmp_path)) == len(found.to_frame()) == 12
    assert "The most fragile images" in Page(tmp_path / "report.html").text
    assert qn.compare(found).plot().get_ylabel() == "robust accuracy"
    with pytest.raises(UsageError, match="--measure qnorm"):
        found.plot()


def test_a_larger_attack_budget_goes_only_to_the_unbroken(tmp_path, monkeypatch):
    def run(budget):
        return quick(Decoy(), data, eps=0.3, measure=["attack"], attack_budget=budget, out=tmp_path)

    def attack(model, x, y, **options):
        attacked.append(options["index"].tolist())
        return qn.attack(model, x, y, **options)

    data, attacked = (torch.tensor([[0.5, 0.5], [0.1, 0.1], [0.54, 0.54]]), torch.zeros(3)), []
    monkeypatch.setattr(qn.api, "attack", attack)
    unbroken = run(5).examples["robust"].nonzero()[:, 0].tolist()
    assert run(1000).examples["robust"].tolist() == [False, False, True]
    assert attacked == [[0, 1, 2], unbroken]
    with pytest.raises(UsageError, match="attack_budget was 1000 and is now 500"):
        run(500)
    kept = quick(Decoy(), data, eps=0.3, measure=[], out=tmp_path)
    assert (kept.settings["attack_budget"], len(attacked)) == (1000, 2)


@pytest.mark.parametrize("batches", [0, 1])
def test_a_measurement_that_was_given_up_binds_only_if_it_saved_work(
    batches, tmp_path, monkeypatch
):
    def stopping(*arguments, **options):
        if options["index"][0] >= 6 * batches:
            raise KeyboardInterrupt
        return qn.ps_hmc(*arguments, **options)

    before = quick(Colours(), DATA, measure=["attack"], out=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(qn.api, "ps_hmc", stopping)
        with pytest.raises(KeyboardInterrupt):
            quick(Colours(), DATA, out=tmp_path, batch_size=6)
    assert str(quick(Colours(), DATA, measure=["attack"], out=tmp_path)) == str(before)
    assert qn.load(tmp_path).examples.keys() == before.examples.keys()
    if batches:
        with pytest.raises(UsageError, match="budget was 5"):
            quick(Colours(), DATA, out=tmp_path, budget=6)
    else:
        assert quick(Colours(), DATA, out=tmp_path, budget=6).z


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"measure": ["robust"]}, "measure must be one of"),
        ({"measure": ["attack"], "perturbation": qn.Gaussian(0.1)}, "no worst case"),
        ({"measure": ["attack"], "loss": torch.dist}, "needs classes"),
        ({"threshold": -1}, "threshold must be a positive"),
        ({"proof_draws": 10}, "add risks"),
        ({"measure": ["risks"], "save_inputs": True}, "needs --out, and an attack"),
        ({"save_inputs": True, "out": None}, "needs --out"),
    ],
)
def test_a_bad_choice_is_refused_before_any_work(options, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        quick(Colours(), DATA, **{"out": tmp_path / "run"} | options)
    assert not (tmp_path / "run").exists()


def test_an_unknown_keyword_is_named():
    with pytest.raises(TypeError, match="no argument 'budgets'"):
        quick(Colours(), DATA, budgets=5)


@pytest.mark.parametrize("is_late", [False, True])
def test_saved_inputs_are_data_on_which_clean_accuracy_is_the_robust_one(is_late, tmp_path):
    np.savez(data := tmp_path / "data.npz", x=DATA[0], y=DATA[1])
    words = ["evaluate", MODEL, str(data), "--eps", str(EPS), "--out", str(tmp_path / "run")]
    words += [*QUICK_FLAGS, "--attack-budget", "50", "--limit", "9", "--measure", "attack", "qnorm"]
    if is_late:
        assert main(words) == 0
    assert main([*words, "--save-inputs"]) == 0
    with np.load(inputs := tmp_path / "run/inputs.npz") as saved:
        assert np.abs(saved["x"] - DATA[0].numpy()[saved["index"]]).max() == pytest.approx(EPS)
    source, moved = qn.load(tmp_path / "run"), quick(Colours(), inputs, measure=[])
    assert 0 < moved.clean_accuracy.value == source.robust_accuracy.value < 1
    assert torch.equal(moved.examples["label"], source.examples["label"])


def with_chance(chance, count, **options):
    """Class 1 is right and wins above 0, so under N(0, 1) an example at x fails with Φ(-x)."""
    x = torch.full((count, 1), -torch.special.ndtri(torch.tensor(chance).double()).item())
    noise = {"perturbation": qn.Gaussian(1.0), "bounds": None, "measure": [], "risk_budget": 200}
    return quick(nn.Identity(), (x, torch.ones(count)), **noise | options)


def test_a_chance_far_under_rho_is_proved_and_one_above_it_is_not():
    low, high = (with_chance(chance, 8, rho=1e-4, batch_size=2**14) for chance in (1e-6, 2e-4))
    assert low.risks["ProbAcc_0.0001_proved"].value == 1
    assert high.risks["ProbAcc_0.0001_proved"].value == 0
    assert 36_000 < low.examples["plain_draws"].min() <= low.examples["plain_draws"].max() <= 10**5
    assert high.examples["plain_draws"].median() < 36_000  # it stops once no proof is in reach


def test_another_rho_goes_on_from_the_draws_that_were_made(tmp_path):
    with_chance(1e-9, 2, rho=0.1, out=tmp_path)
    found, fresh = (with_chance(1e-9, 2, rho=0.001, out=out) for out in (tmp_path, None))
    assert same_examples(fresh, found)
    assert with_chance(1e-9, 2, rho=0.001, proof_draws=3000).examples["plain_draws"].max() < 100


@pytest.mark.parametrize("chance", [0.003, 0.02, 0.1, 0.5])
def test_the_bound_holds_if_it_is_looked_at_after_every_draw(chance):
    """The exact chance that it ever falls under the truth, by following every path of counts."""
    counts, wrong = torch.arange(40.0, dtype=torch.float64), 0
    draws = torch.arange(1.0, 2000, dtype=torch.float64)[:, None].expand(-1, 40)
    is_under = (anytime_bounds(counts.expand_as(draws), draws, 0.95)[1] < chance).numpy()
    paths = binom.pmf(counts, 0, chance)
    for stops in is_under:
        paths = (1 - chance) * paths + chance * np.append(0, paths[:-1])
        wrong += paths[stops].sum()
        paths[stops] = 0
    assert 0.01 < wrong <= 0.05


def test_plain_draws_correct_a_search_that_found_nothing():
    def notched(x):
        return nn.functional.pad(0.01 * x[:, 1:] - 1 + 2 * ((x[:, :1] - 0.3).abs() < 0.001), (1, 0))

    data = torch.full((6, 2), 0.5), torch.zeros(6)
    found = quick(notched, data, eps=0.5, rho=1e-4, risk_budget=200, batch_size=4096)
    assert found.risks["ProbAcc_0.0001"].value == found.robust_accuracy.value == 0
    assert "no_failure" not in found.risks["failure_probability"].flags


def test_a_threshold_gives_a_regression_its_chance_of_failure(tmp_path):
    """The error is standard normal, so its square passes 9 with the chance 2Φ(-3)."""
    options = {"perturbation": qn.Gaussian(1.0), "bounds": None, "threshold": 9, "out": tmp_path}
    data = torch.zeros(4, 1), torch.zeros(4)
    found = quick(nn.Identity(), data, loss=lambda out, y: (out[:, 0] - y).square(), **options)
    exact = math.erfc(3 / math.sqrt(2))
    assert found.risks["failure_probability"].value == pytest.approx(exact, rel=0.3)
    assert qn.load(tmp_path).risks["ProbAcc_0.1_proved"].value == 1


def test_the_report_shows_typical_failures_and_the_chance_by_class(tmp_path):
    x = torch.tensor([[0.5, 0.45, 0.1], [0.1, 0.9, 0.1]]).view(2, 3, 1, 1).expand(-1, -1, 4, 4)
    options = {"eps": 0.2, "rho": 0.1, "measure": [], "classes": ["red", "green", "blue"]}
    found = quick(Colours(), (x, torch.arange(2)), out=tmp_path, **options)
    assert found.examples["failure_class"].tolist() == [1, -1]
    text = Page(tmp_path / "report.html").text
    assert "A random draw: green" in text.partition("Typical failures")[2]
    assert f"redgreen (100%)1{found.examples['failure_probability'][0]:.3g}green1none found" in text


def test_a_log_gets_few_updates_of_a_bar(capsys):
    clock = iter(np.arange(0, 1000, 0.1))
    with progress_bar(total=500) as bar:
        bar._time = lambda: bar.start_t + next(clock)
        for _ in range(500):
            bar.update()
    assert 2 <= capsys.readouterr().err.count("/500") <= 6


NEW = """
from dataclasses import dataclass
from ..measurement import Measurement, setting
from ..summary import Risk, mean_of

@dataclass
class Brightness(Measurement):
    gain: float = setting(1.0, "a factor")
    asked_as, order, columns = "brightness", 60, {"brightness": float}

    def passes(self):
        return 0

    def measure(self, batch):
        batch.record(brightness=self.gain * batch.x.flatten(1).mean(1))

    def summarise(self, examples):
        values = examples["brightness"]
        return {"others": {"brightness": Risk(*mean_of(values), len(values), {})}}
"""
PROGRAM = """
import sys, pkgutil, qnorm_cuda
found = pkgutil.iter_modules
pkgutil.iter_modules = lambda path: found((path.append(sys.argv[1]), path)[1])
import qnorm_cuda.workflows.evaluation.measurements
pkgutil.iter_modules = found
from qnorm_cuda.cli import main
sys.exit(main(sys.argv[2:]))
"""


def test_a_new_measurement_is_one_file(tmp_path):
    (tmp_path / "brightness.py").write_text(NEW)
    np.savez(data := tmp_path / "data.npz", x=DATA[0], y=DATA[1])
    words = ["evaluate", MODEL, data, "--gain", "2", "--out", tmp_path / "run", "--quiet"]
    command = [sys.executable, "-c", PROGRAM, tmp_path, *words, "--measure", "brightness"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], capture_output=True)
    expected = pytest.approx(2 * DATA[0].mean().item())
    assert qn.compare(tmp_path / "run").to_frame()["brightness"].item() == expected
    assert np.mean([float(row["brightness"]) for row in csv_rows(tmp_path / "run")]) == expected


def distances_of_colours(x, y, norm):
    """To where another channel's mean passes the true one's, if no pixel meets a bound."""
    means = x.mean((2, 3))
    gap = means.gather(1, y[:, None])[:, 0] - means.topk(2).values[:, 1]
    return (gap / 2 * (1 if norm == math.inf else 32**0.5)).double()


@pytest.mark.parametrize(("ball", "norm"), [(qn.LinfBall, math.inf), (qn.L2Ball, 2)])
def test_distances_are_in_the_norm_of_the_ball(ball, norm, tmp_path):
    exact = distances_of_colours(*DATA, norm)
    options = {"perturbation": ball(float(exact.mean())), "bounds": None, "out": tmp_path}
    quick(Colours(), DATA, measure=["distance"], **options)
    found = qn.load(tmp_path)
    assert found.examples["distance"].tolist() == pytest.approx(exact.tolist(), rel=0.02)
    assert found.others["median_distance"].value == pytest.approx(float(exact.median()), rel=0.02)
    assert found.plot().get_xlabel() == ("ε (ℓ2)" if norm == 2 else "ε (ℓ∞)")
    assert "Robust accuracy at every ε" in Page(tmp_path / "report.html").text


def test_a_wrong_class_that_only_the_distance_found_breaks_the_example():
    def weak(*arguments, **options):
        return qn.attack(*arguments, **options | {"perturbation": qn.LinfBall(0.01)})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(qn.api, "attack", weak)
        found = quick(Colours(), DATA, eps=0.4, measure=["attack", "distance"])
    assert found.robust_accuracy.value == 0
    with pytest.raises(UsageError, match="needs classes and a norm"):
        quick(Colours(), DATA, perturbation=qn.Spatial(), measure=["distance"])


@pytest.mark.parametrize("eps", [0.4, [0.4, 0.4, 0.4]], ids=["one radius", "one for each channel"])
@pytest.mark.parametrize("order", [("attack", "distance"), ("distance", "attack")])
def test_an_attack_lowers_the_distances_in_either_order(order, eps, tmp_path, monkeypatch):
    def weak(*arguments, **options):
        found = qn.min_distance(*arguments, **options)
        return replace(found, log_value=found.log_value + 2)

    def inside(*arguments, **options):
        return qn.attack(*arguments, **options | {"perturbation": qn.LinfBall(0.3)})

    monkeypatch.setattr(qn.api, "min_distance", weak)
    monkeypatch.setattr(qn.api, "attack", inside)
    for name in order:
        quick(Colours(), DATA, eps=eps, measure=[name], attack_budget=50, out=tmp_path)
    found = qn.load(tmp_path)
    assert found.robust_accuracy.value == 0
    assert found.examples["distance"].max() <= 0.3 + 1e-6
    assert (found.examples["distance"] >= distances_of_colours(*DATA, math.inf) - 1e-6).all()


def test_a_sweep_measures_the_distance_once_for_each_norm(tmp_path, monkeypatch):
    def counted(*arguments, **options):
        norms.append(options["norm"])
        return qn.min_distance(*arguments, **options)

    options, norms = {"measure": ["attack", "distance"], "distance_budget": 50}, []
    single = quick(Colours(), DATA, eps=EPS, **options)
    monkeypatch.setattr(qn.api, "min_distance", counted)
    quick(Colours(), DATA, sweep=[0.4, qn.L2Ball(1.0), 0.1], out=tmp_path, **options)
    (added,) = quick(Colours(), DATA, sweep=[EPS], out=tmp_path, **options)
    assert norms == [math.inf, 2]
    assert same_examples(single, added)
    quick(Colours(), DATA, sweep=[0.2], out=tmp_path, **options | {"distance_budget": 60})
    assert len(norms) == 3
