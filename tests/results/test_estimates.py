"""An estimate as a table, a plot and a file."""

import contextlib
import json
import math
import pickle
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import qnorm_cuda as qn
from qnorm_cuda.messages import UsageError

from ..models import ESTIMATORS, small_problem

pytestmark = pytest.mark.filterwarnings("ignore::qnorm_cuda.QNormWarning")
FROZEN = Path(__file__).parent / "frozen/saved-1"


def assert_same(found, expected):
    for name in (field.name for field in fields(expected)):
        left, right = getattr(found, name), getattr(expected, name)
        if name in ("estimator", "q", "backend", "noise", "settings") or right is None:
            assert left == right
        else:
            torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def curve():
    found = ESTIMATORS["mc"](*small_problem(), q=[10, 1, math.inf])
    flag = torch.zeros(3, 4, dtype=torch.bool)
    flag[0, 2] = True
    return replace(found, flags={"one": flag, "two": flag.clone()})


@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_estimate_is_shown_and_saved_whole(name, tmp_path):
    found = ESTIMATORS[name](*small_problem())
    found.save(tmp_path / "estimate")
    assert_same(qn.load(tmp_path / "estimate"), found)
    frame = found.to_frame()
    assert frame["value"].tolist() == pytest.approx(found.value.tolist())
    assert set(found.diagnostics) <= set(frame)
    assert found.plot().lines[0].get_ydata() == pytest.approx(found.value.tolist())
    assert f"<td>{float(found):.4g}</td>" in found._repr_html_()


def test_a_frame_has_a_row_for_each_example_and_q(curve):
    frame = curve.to_frame().set_index(["example", "q"])
    assert len(frame) == 12
    assert frame.loc[(3, 1), "log_value"] == curve.log_value[1, 3]
    assert frame.loc[(3, 1), "clean_loss"] == curve.clean_loss[3]
    assert frame[frame["flagged"]]["flags"].to_dict() == {(2, 10): "one two"}


def test_a_plot_goes_in_order_of_q_and_rings_flagged_points(curve):
    axes = Figure().subplots()
    assert curve.plot(axes) is axes
    means = curve.value.mean(1).tolist()
    assert [text.get_text() for text in axes.get_xticklabels()] == ["1", "10", "worst"]
    assert axes.lines[0].get_ydata() == pytest.approx([means[1], means[0], means[2]])
    assert axes.lines[-1].get_ydata() == pytest.approx([means[0]])


def test_a_flagged_value_is_shown_with_no_error(curve):
    for text in (repr(curve), curve._repr_html_()):
        at_10, at_1 = text.split("Z_10")[1].split("Z_1")
        assert ("in doubt" in at_10, "±" in at_10) == (True, False)
        assert ("in doubt" in at_1, "±" in at_1) == (False, True)
    one = replace(curve, q=10, log_value=curve.log_value[0], stderr=curve.stderr[0])
    (bars,) = replace(one, flags={"one": curve.flags["one"][0]}).plot().collections
    assert [bar[0, 0] for bar in bars.get_segments()] == [0, 1, 3]


def test_an_estimate_with_no_q_and_values_of_zero(tmp_path):
    logs = torch.tensor([-math.inf, -200, -1, 0])
    found = replace(ESTIMATORS["mc"](*small_problem()), estimator="<b>", q=None, log_value=logs)
    assert "q" not in found.to_frame()
    assert found.to_frame()["value"].tolist()[:2] == [0, pytest.approx(math.exp(-200), abs=0)]
    assert "zero" in found.plot().get_legend_handles_labels()[1]
    assert "<b>" not in found._repr_html_()
    found.save(tmp_path / "a.npz")
    assert_same(qn.load(tmp_path / "a.npz"), found)


def test_an_estimate_of_no_examples():
    model, x, y = small_problem()
    found = qn.mc(model, x[:0], y[:0], q=[1, 2])
    assert (len(found.to_frame()), len(found.plot().lines)) == (0, 0)
    assert "0 examples" in found._repr_html_()


def test_code_is_stored_as_its_name_and_tensors_as_they_are(curve, tmp_path):
    eps = torch.rand(3, dtype=torch.bfloat16)
    settings = {"perturbation": qn.Transform(torch.add, 3), "loss": torch.nn.MSELoss(), "eps": eps}
    replace(curve, settings=settings).save(tmp_path / "a.npz")
    stored = qn.load(tmp_path / "a.npz").settings
    torch.testing.assert_close(stored.pop("eps"), eps, rtol=0, atol=0)
    assert stored == {"perturbation": "Transform(add, dimensions=3)", "loss": "MSELoss"}


PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
KEYS = st.sampled_from(["is", "items", 1.0])


@given(st.recursive(PLAIN, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(KEYS, v)))
def test_any_plain_setting_comes_back(tmp_path, curve, value):
    replace(curve, settings={"value": value}).save(tmp_path / "a.npz")
    assert repr(qn.load(tmp_path / "a.npz").settings["value"]) == repr(value)


def test_a_damaged_file_is_refused_or_read_right(curve, tmp_path):
    curve.save(path := tmp_path / "a.npz")
    whole = path.read_bytes()
    for place in range(0, len(whole), 97):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        with contextlib.suppress(UsageError):
            assert_same(qn.load(path), curve)
        path.write_bytes(whole[:place])
        with pytest.raises(UsageError, match=r"a\.npz is damaged"):
            qn.load(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "upgrade qnorm_cuda"),
        ({"result": {"is": "record", "class": "QNormLoss", "fields": {"q": 1}}}, "QNormLoss"),
    ],
)
def test_an_outline_that_this_version_did_not_write(tmp_path, change, cause):
    outline = json.dumps({"format": "qnorm-cuda saved result", "version": 1} | change)
    np.savez(tmp_path / "a.npz", outline=np.frombuffer(outline.encode(), np.uint8))
    with pytest.raises(UsageError, match=cause):
        qn.load(tmp_path / "a.npz")


def test_pickles_are_not_opened(curve, tmp_path):
    (tmp_path / "a.pickle").write_bytes(pickle.dumps(curve))
    np.savez(tmp_path / "b.npz", outline=np.array([curve], dtype=object))
    for name in ("a.pickle", "b.npz"):
        with pytest.raises(UsageError, match="not written by a result's save"):
            qn.load(tmp_path / name)


def test_a_saved_estimate_of_version_1_opens():
    found = qn.load(FROZEN / "estimate.npz")
    assert found.q == (1, math.inf)
    assert found.settings["perturbation"] == qn.Spatial(rotation=(-5, 20))
    assert found.settings["method"] == qn.Adaptive(20)
    assert found.worst_input.shape == (2, 3, 8, 8)
    stored = pandas.read_csv(FROZEN / "estimate.csv").drop(columns="flags")
    pandas.testing.assert_frame_equal(found.to_frame()[list(stored)], stored)


def test_distances_plot_as_robust_accuracy_against_eps():
    distances = torch.tensor([0.5, 0, math.inf, 0.25])
    own = {"estimator": "min_distance", "q": None, "settings": {"norm": 2}, "stderr": None}
    found = replace(ESTIMATORS["mc"](*small_problem()), log_value=distances.log(), **own)
    axes = found.plot()
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("ε (ℓ2)", "robust accuracy")
    expected = [[0, 0.75], [0.25, 0.5], [0.5, 0.25], [0.525, 0.25]]
    assert axes.lines[0].get_xydata() == pytest.approx(np.array(expected))
    assert "median distance  0.25" in str(found)
