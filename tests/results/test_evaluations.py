"""An evaluation as a table, a plot and a file, and what its report says of flags and accuracies."""

import pickle
import shutil
from dataclasses import replace

import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import qnorm_cuda as qn
from qnorm_cuda.messages import UsageError
from qnorm_cuda.workflows.evaluation.evaluation import FLAG_MEANINGS
from qnorm_cuda.workflows.evaluation.summary import interval_of, share_of

from ..estimators.test_pickles import FROZEN as PICKLES
from ..evaluation.helpers import Colours, quick, same_examples, save_images, tinted
from ..evaluation.test_outputs import FROZEN, MARKUP, Page
from .test_estimates import FROZEN as SAVED


@pytest.fixture(scope="module")
def run():
    return quick(Colours(), tinted(4), name=MARKUP, budget=30)  # enough for no flags


def test_a_folder_and_a_file_both_give_it_back(tmp_path):
    photos = save_images(tmp_path / "photos", ["=a,b.png", "c;+é.png"])
    found = quick(Colours(), photos, out=tmp_path / "run")
    found.save(tmp_path / "saved.npz")
    for path in ("run", "run/results.json", "saved.npz"):
        again = qn.load(tmp_path / path)
        assert (str(again), again.z, again.settings) == (str(found), found.z, found.settings)
        pandas.testing.assert_frame_equal(again.to_frame(), found.to_frame(), check_exact=True)
    assert found.to_frame()["name"].tolist() == ["=a,b.png"] * 2 + ["c;+é.png"] * 2


def test_a_frames_means_are_the_figures(run):
    means = run.to_frame().groupby("q")[["value", "robust"]].mean()
    assert means["value"].to_dict() == pytest.approx({q: z.value for q, z in run.z.items()})
    assert means["robust"][1] == run.robust_accuracy.value


def test_flags_are_ringed_on_the_curve_and_explained_by_the_table(run, tmp_path):
    assert not [line for line in run.plot().lines if line.get_label() == "flagged"]
    flagged = replace(run, flagged=2, flags={1: {}, 100: {"rising": 2}})
    (rings,) = [line for line in flagged.plot().lines if line.get_label() == "flagged"]
    assert rings.get_xydata().tolist() == [[2, run.z[100].value]]
    qn.compare(flagged).save(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert b"flagged" in page.contents("svg")[0]
    for text in (page.text, flagged._repr_html_()):
        assert FLAG_MEANINGS["rising"] in text
        assert FLAG_MEANINGS["nan"] not in text
        assert "51.0% to 100.0%" in text
    assert "<img" not in flagged._repr_html_()


@given(st.integers(1, 300), st.floats(0, 1))
def test_an_accuracys_interval_is_wilsons(count, share):
    right = round(share * count)
    expected = binomtest(right, count).proportion_ci(method="wilson")
    found = interval_of(share_of(torch.arange(count) < right), count)
    assert found == pytest.approx(tuple(expected), abs=1e-4)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=20))
def test_an_interval_holds_its_share_and_stays_between_0_and_1(shares):
    values = torch.tensor(shares, dtype=torch.float64)
    mean = share_of(values, (values * (1 - values) / 3).sqrt())
    low, high = interval_of(mean, len(shares))
    assert 0 <= low <= mean.value + 1e-12
    assert mean.value - 1e-12 <= high <= 1


def test_noise_with_no_worst_case_has_no_such_rows(tmp_path):
    found = quick(Colours(), tinted(3), perturbation=qn.Gaussian(0.1), out=tmp_path)
    assert found.adversarial_loss is found.robust_accuracy is None
    assert qn.load(tmp_path).random_accuracy == found.random_accuracy
    assert [text.get_text() for text in found.plot().get_xticklabels()] == ["clean", "1", "100"]
    assert "robust accuracy" not in Page(tmp_path / "report.html").text


def test_what_the_last_release_stored_has_the_new_methods(tmp_path):
    assert qn.load(FROZEN).to_frame()["example"].tolist() == [0, 0, 1, 1, 2, 2]
    old = pickle.loads((PICKLES / "evaluation.pickle").read_bytes())
    old.save(tmp_path / "a.npz")
    assert same_examples(old, qn.load(tmp_path / "a.npz"))
    assert len(old.to_frame()) == 4


def test_a_saved_evaluation_of_version_1_opens():
    found, expected = qn.load(SAVED / "evaluation.npz"), qn.load(FROZEN)
    assert str(found) == str(expected)
    assert same_examples(expected, found)


@pytest.mark.parametrize("spoil", [lambda rows: rows[:-2], reversed, lambda rows: ["a;b\n", "1\n"]])
def test_an_edited_table_of_examples_leaves_the_means(tmp_path, spoil):
    table = shutil.copytree(FROZEN, tmp_path / "run") / "examples.csv"
    table.write_text("".join(spoil(table.read_text().splitlines(keepends=True))))
    with pytest.warns(qn.QNormWarning, match="only the means were read"):
        found = qn.load(tmp_path / "run")
    assert found.z == qn.load(FROZEN).z
    with pytest.raises(UsageError, match="only the means"):
        found.to_frame()
