"""Going on until a value settles, and what is shown of one that did not."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.cli import main
from qnorm_cuda.messages import UsageError

from .helpers import Colours, quick, same_examples, tinted


@pytest.mark.parametrize("noise", [{"eps": 0.2}, {"perturbation": qn.Spatial()}], ids=str)
@pytest.mark.filterwarnings("ignore:ps_.*examples")
def test_a_tolerance_reaches_the_estimator(noise):
    data, estimator = tinted(2), qn.ps_hmc if "eps" in noise else qn.ps_mh
    found = quick(Colours(), data, q=30, budget=100, tolerance=0.05, **noise)
    for method, is_same in ((qn.Adaptive(100, 0.05), True), (qn.Adaptive(100), False)):
        alone = estimator(Colours(), *data, [30], method=method, seed=0, **noise)
        assert torch.equal(found.examples["log_value"], alone.log_value.double()) == is_same


def test_a_run_keeps_its_tolerance(tmp_path):
    options = {"budget": 40, "tolerance": 0.05, "batch_size": 2, "out": tmp_path}
    whole = quick(Colours(), tinted(4), **options)
    (journal,) = tmp_path.glob("journal/*")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:2]))
    assert same_examples(quick(Colours(), tinted(4), **options), whole)
    for other in (None, 0.1):
        with pytest.raises(UsageError, match=f"tolerance was 0.05 and is now {other}"):
            quick(Colours(), tinted(4), **options | {"tolerance": other})
    with pytest.warns(qn.QNormWarning, match="different tolerances"):
        both = qn.compare(tmp_path, quick(Colours(), tinted(4), budget=40))
    assert "tolerance 0.05" in str(both)


def test_the_flag_lifts_the_budget_and_zero_is_refused(tmp_path, capsys):
    np.savez(data := tmp_path / "data.npz", **dict(zip("xy", tinted(1), strict=True)))
    command = ["evaluate", f"{Colours.__module__}:Colours", str(data), "--q", "1", "--steps", "2"]
    command += ["--out", str(tmp_path / "run"), "--tolerance"]
    assert main([*command, "0"]) == 2
    assert "tolerance must be a positive" in capsys.readouterr().err
    assert main([*command, "0.1"]) == 0
    assert qn.load(tmp_path / "run").settings.items() >= {("tolerance", 0.1), ("budget", 5000)}


def test_a_flagged_mean_shows_no_sampling_error_anywhere(tmp_path):
    found = quick(Colours(), tinted(4), eps=0.2)
    z = {
        1: found.z[1]._replace(sampling_error=0.0011),
        100: found.z[100]._replace(sampling_error=0.0022),
    }
    run = replace(found, z=z, flags={1: {}, 100: {"rising": 1}})
    qn.compare(run).save(tmp_path / "page.html")
    for text in (str(run), run._repr_html_(), (tmp_path / "page.html").read_text("utf-8")):
        assert ("± 0.0011" in text, "± 0.0022" in text, "in doubt" in text) == (True, False, True)
    qn.compare(run).save(table := tmp_path / "table.csv")
    (row,) = csv.DictReader(table.read_text().splitlines())
    assert (row["Z_1_sampling_error"], row["Z_100_sampling_error"]) == ("0.0011", "nan")
    assert row["Z_100_flags"] == "1 rising"


def test_in_doubt_is_explained_only_where_a_cell_says_it():
    run = replace(quick(Colours(), tinted(4), rho=0.1, risk_budget=20), flags={1: {}, 100: {}})
    run = replace(run, risks={"ProbAcc_0.1": run.risks["ProbAcc_0.1"]._replace(flags={"rough": 1})})
    assert [text.count("in doubt") for text in (str(run), run._repr_html_())] == [2, 0]
    assert "flagged in Z_q." in str(run)


def test_an_accuracys_interval_lets_doubtful_examples_count_either_way():
    sound = replace(quick(Colours(), tinted(4)), flags={1: {}, 100: {}})
    blind = replace(sound, flags={1: {"no_gradient": 1}, 100: {"no_gradient": 1}})
    low = qn.Comparison([sound, blind]).to_frame()["robust_accuracy_low"]
    assert low[1] == pytest.approx(low[0] - 1 / 4)
