"""The chance of a wrong class, ProbAcc and CVaR, from the call to the files."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qnorm_cuda as qn
from qnorm_cuda.cli import main
from qnorm_cuda.messages import UsageError
from qnorm_cuda.workflows.evaluation.measurements.risks import Chance

from .helpers import QUICK_FLAGS, Colours, csv_rows, quick, same_examples, tinted

FROZEN = Path(__file__).parent / "frozen/evaluation-3"
# Class 1 is right and wins above 0, so under N(0, 1) an example at x fails with chance Φ(-x).
PLACES = torch.tensor([[-1.0], [0.5], [2.0], [4.0], [16.0]])
EXACT = torch.special.log_ndtr(-PLACES[:, 0].double()).exp()
LINE = {"perturbation": qn.Gaussian(1.0), "bounds": None, "q": 1}


def on_a_line(**options):
    return quick(torch.nn.Identity(), (PLACES, torch.ones(5)), **LINE | options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return on_a_line(risks=True, out=out), out


def test_the_figures_have_their_exact_values_under_both_conventions(run):
    risks, examples = run[0].risks, run[0].examples
    assert EXACT[-1] < 1e-50
    gaps = (examples["failure_probability"] / EXACT).log() / examples["failure_stderr"]
    assert gaps.abs().max() < 4
    for ending, exact in (("", EXACT), ("_if_right", EXACT[1:])):
        right = risks[f"stays_right{ending}"]
        assert right.examples == len(exact)
        assert right.value == pytest.approx(1 - exact.mean().item(), abs=4 * right.sampling_error)
        assert right.sampling_error < 0.01
        assert risks[f"failure_probability{ending}"].value == pytest.approx(1 - right.value)
        for rho in (0.1, 0.01, 1e-6):
            assert risks[f"ProbAcc_{rho:g}{ending}"].value == (exact <= rho).double().mean()

    worst = torch.special.ndtri(0.05 * (torch.arange(10_000) + 0.5) / 10_000)
    exact = torch.nn.functional.softplus(-(PLACES + worst)).mean().item()
    assert risks["CVaR_0.05"].value == pytest.approx(exact, abs=4 * risks["CVaR_0.05"][1])


def test_every_form_of_the_result_has_them(run, tmp_path):
    found, out = run
    found.save(tmp_path / "saved.npz")
    for again in map(qn.load, (out, tmp_path / "saved.npz")):
        assert (again.risks, str(again)) == (found.risks, str(found))
        chances = again.to_frame()["failure_probability"].tolist()
        assert chances == pytest.approx(found.examples["failure_probability"], rel=1e-8, abs=0)
    json.loads((out / "results.json").read_text(), parse_constant=pytest.fail)
    assert 0 < float(csv_rows(out)[-1]["failure_probability"]) < 1e-50
    assert "How likely a failure is" in (out / "report.html").read_text("utf-8")

    both = qn.compare({"with": found, "without": on_a_line()})
    assert both.to_frame()["ProbAcc_0.01_if_right"].fillna(-1).tolist() == [0.5, -1]
    for suffix in ("md", "tex", "html"):
        both.save(path := tmp_path / f"table.{suffix}")
        assert "ProbAcc 0.01 (right when clean)" in path.read_text("utf-8")
    with pytest.raises(
        UsageError, match=r"without has nothing to plot against rho.*--measure risks"
    ):
        both.plot(against="rho")


def test_the_plot_is_probacc_at_every_rho(run):
    for result in (run[0], qn.compare(run[0])):
        axes = result.plot(against="rho")
        assert axes.get_xscale() == "log"
        for line, shares in zip(axes.lines[:2], ([0.2, 0.4, 0.6], [0.25, 0.5, 0.75]), strict=True):
            assert np.interp([1e-20, 1e-3, 0.1], *line.get_data()) == pytest.approx(shares)


def test_no_failure_found_is_a_bound_and_never_zero(tmp_path):
    found = quick(Colours(), tinted(3), rho=[0.5, 1e-6], risk_budget=200, out=tmp_path)
    bound = 1 - 0.025 ** (1 / 30)  # of 30 plain draws, with half of the risk
    chance = found.risks["failure_probability"]
    assert chance == (0, None, None, 3, {"no_failure": 3}, pytest.approx(bound))
    assert found.risks["ProbAcc_0.5"].flags == {}
    assert found.risks["ProbAcc_1e-06"].flags == {"unproven": 3}
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in (
        str(found),
        str(qn.compare(found)),
        page.replace("&lt;", "<").replace("&gt;", ">"),
    ):
        assert "< 0.116" in text
        assert "> 88.4%" in text
    assert qn.compare(found).to_frame()["stays_right_low"][0] < 1 - bound


def risks_of(columns, rho):
    return dict(Chance(None, rho).figures(columns))


def example(value, stderr=0.1, bound=1.0, flagged=False):
    columns = {"probability": value, "stderr": stderr, "upper_bound": bound}
    columns = {f"failure_{k}": torch.tensor([v], dtype=torch.float64) for k, v in columns.items()}
    return columns | {
        "failure_log_value": columns["failure_probability"].log(),
        "failure_flagged": torch.tensor([flagged]),
        "no_failure": torch.tensor([value == 0 and not flagged]),
    }


@pytest.mark.parametrize(
    ("columns", "share", "flags"),
    [
        (example(0.009), 1, {"too_close": 1}),
        (example(0.011), 0, {"too_close": 1}),
        (example(0.008), 1, {}),
        (example(0.013), 0, {}),
        (example(1e-9, flagged=True, bound=0.02), 1, {"too_close": 1}),
        (example(1e-9, flagged=True, bound=0.009), 1, {}),
        (example(0.1, flagged=True), 0, {"too_close": 1}),
        (example(0.3, flagged=True), 0, {}),
        (example(0, math.inf, flagged=True, bound=0.02), 1, {"too_close": 1}),
        (example(0, math.inf, bound=0.02), 1, {"unproven": 1}),
    ],
)
def test_which_examples_are_too_close_to_call(columns, share, flags):
    found = risks_of(columns, [0.01])["ProbAcc_0.01"]
    assert (found.value, found.flags) == (share, flags)


def test_the_error_of_a_rough_chance_spans_its_bounds():
    found = risks_of(example(1e-40, flagged=True, bound=0.01), [0.1])
    assert found["failure_probability"].sampling_error == pytest.approx(0.01)
    assert found["stays_right"].sampling_error == pytest.approx(0.01)


@given(st.lists(st.tuples(st.floats(0, 1.2), st.floats(0, 9)), min_size=1, max_size=5))
def test_shares_lie_in_order_between_0_and_1(estimates):
    rows = [example(*estimate) for estimate in estimates]
    found = risks_of({k: torch.cat([row[k] for row in rows]) for k in rows[0]}, [0.1, 1e-50])
    assert 0 <= found["ProbAcc_1e-50"].value <= found["ProbAcc_0.1"].value <= 1
    assert 0 <= found["stays_right"].value <= 1


def test_a_failure_that_only_its_estimator_met_breaks_the_example():
    def model(x):  # wrong in a band that is flat, and too narrow for a few draws
        return torch.where((x - 0.4).abs() < 0.002, -1, 1 + x)

    data = torch.full((1, 1), 0.5), torch.ones(1)
    without, found = (quick(model, data, eps=0.2, q=1, rho=rho) for rho in (None, 0.1))
    assert (without.robust_accuracy.value, found.robust_accuracy.value) == (1, 0)


def test_a_run_resumes_and_takes_another_rho_but_no_other_alpha(tmp_path):
    options = {"risks": True, "risk_budget": 40, "batch_size": 2, "out": tmp_path}
    whole = on_a_line(**options)
    (journal,) = tmp_path.glob("journal/*")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:2]))
    resumed = on_a_line(**options)
    assert same_examples(resumed, whole)
    assert resumed.risks == whole.risks
    assert "ProbAcc_0.3" in on_a_line(**options, rho=0.3).risks
    for change in ({"alpha": 0.1}, {"risk_budget": 50}, {"proof_draws": 10}):
        with pytest.raises(UsageError, match="made with other settings"):
            on_a_line(**options | change)


def test_a_stored_run_opens_with_all_its_risks():
    stored = qn.load(FROZEN)
    assert stored.risks["ProbAcc_0.1_if_right"].examples == 3
    found = quick(Colours(), tinted(3), eps=0.9, risks=True, risk_budget=40)
    assert found.risks.keys() >= stored.risks.keys()


def test_another_loss_gets_cvar_alone():
    found = on_a_line(loss=lambda out, y: (out[:, 0] - y).square(), risks=True, risk_budget=40)
    assert list(found.risks) == ["CVaR_0.05"]


def test_the_flags_in_a_sweep(tmp_path, capsys):
    np.savez(tmp_path / "data.npz", **dict(zip("xy", tinted(3), strict=True)))
    model, out = f"{Colours.__module__}:Colours", str(tmp_path / "run")
    flags = [*QUICK_FLAGS, "--eps", "0.1", "0.9", "--risk-budget", "20", "--rho", "0.1", "1e-9"]
    assert main(["evaluate", *flags, model, str(tmp_path / "data.npz"), "--out", out]) == 0
    printed = capsys.readouterr().out
    assert ("ProbAcc 1e-09 (all)" in printed, "CVaR" in printed) == (True, False)
    for choice in (["--show", "ProbAcc_0.1"], ["--against", "rho"]):
        assert main(["compare", out, *choice, "--out", str(tmp_path / "plot.svg")]) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"rho": rho}, "rho must lie between") for rho in (0, [0.1, 1], [], "0.1", math.nan)),
        ({"alpha": 5}, "alpha must lie between"),
        ({"risks": [0.1]}, "give values as rho"),
        ({"risk_budget": 100}, "add risks to --measure"),
        ({"risks": True, "risk_budget": 5}, "risk_budget must be"),
        ({"rho": 0.1, "loss": torch.dist}, "give threshold"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        on_a_line(out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
