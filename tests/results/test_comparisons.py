"""Sweeps, and several evaluations in one table or plot."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qnorm_cuda as qn
from qnorm_cuda.cli import main
from qnorm_cuda.messages import UsageError
from qnorm_cuda.workflows.evaluation.summary import Mean

from ..evaluation.helpers import QUICK_FLAGS, Colours, quick, same_examples, save_images, tinted
from ..evaluation.test_long_runs import journalled
from ..evaluation.test_outputs import FROZEN, MARKUP, MODEL, Page
from ..processes import command, exit_codes, start_ranks

SWEEP = Path(__file__).parent / "frozen/sweep-1"
DATA = tinted(3)


def table_of(runs):
    return qn.Comparison(runs)._table()


def blunt():
    model = Colours()
    model.sharpness.data /= 2
    return model


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts() if "flag" not in str(text)]


@pytest.fixture(scope="module")
def two():
    models = {"sharp": Colours(), "blunt": blunt()}
    options = {"sweep": [0.3, 4 / 255], "budget": 30}  # enough for no flags
    return qn.compare({name: quick(m, DATA, **options) for name, m in models.items()})


def test_a_sweep_is_its_single_runs_and_resumes(tmp_path):
    def stop_in_the_second(module, inputs):
        if list(tmp_path.glob("eps-0.2/journal/*.jsonl")):
            raise KeyboardInterrupt

    model, options = Colours(), {"sweep": [0.1, 0.2], "out": tmp_path, "batch_size": 2}
    model.register_forward_pre_hook(stop_in_the_second)
    with pytest.raises(KeyboardInterrupt):
        quick(model, DATA, **options)
    found = quick(Colours(), DATA, **options)
    assert journalled(tmp_path / "eps-0.1") == [[0, 1, 2]]
    assert journalled(tmp_path / "eps-0.2") == [[0, 1], [2]]
    for eps, run, stored in zip([0.1, 0.2], found, qn.load(tmp_path), strict=True):
        assert same_examples(run, quick(Colours(), DATA, eps=eps, batch_size=2))
        assert same_examples(run, stored)
    with pytest.raises(UsageError, match="model_checksum was"):
        quick(blunt(), DATA, sweep=[0.3], out=tmp_path)


@pytest.mark.xdist_group("processes")
def test_two_ranks_share_a_sweep(tmp_path):
    photos = save_images(tmp_path / "photos", [f"{n % 3}/{n}.png" for n in range(4)])
    words = ["evaluate", MODEL, photos, "--eps", 0.1, 0.2, "--out", tmp_path / "run", *QUICK_FLAGS]
    assert exit_codes(*start_ranks(2, command, *words)) == [0, 0]
    assert journalled(tmp_path / "run/eps-0.2") == [[0, 1], [2, 3]]
    assert [run.count for run in qn.load(tmp_path / "run")] == [4, 4]


def test_each_value_gets_the_whole_of_a_list_of_batches():
    batches = list(zip(*(part.split(5) for part in tinted(20)), strict=True))
    assert [run.count for run in quick(Colours(), batches, sweep=torch.tensor([0, 0.1]))] == [
        20,
        20,
    ]


@pytest.mark.parametrize(
    ("flags", "symbol", "shown"),
    [
        (["--sigma"], "σ", "mean $Z_{100}$"),
        (["--noise", "l2", "--eps"], "ε", "robust accuracy"),
        (["--noise", "linf-clamped", "--eps"], "ε", "robust accuracy"),
    ],
)
def test_other_noises_are_swept_too(tmp_path, flags, symbol, shown):
    photos, out = save_images(tmp_path / "photos", ["0/a.png", "1/b.png"]), tmp_path / "run"
    words = [MODEL, photos, *flags, 0.1, 0.2, "--out", out, *QUICK_FLAGS]
    assert main(["evaluate", *map(str, words)]) == 0
    axes = qn.load(out).plot()
    assert (axes.get_xlabel(), axes.get_ylabel(), legend(axes)) == (symbol, shown, [MODEL])
    assert axes.lines[0].get_xdata().tolist() == [0.1, 0.2]


@pytest.mark.parametrize("flags", [["--noise", "l2"], ["--sigma", "1", "--eps", "1"]])
def test_a_noise_needs_its_own_size(flags, capsys):
    assert main(["evaluate", MODEL, "photos", *flags]) == 2
    assert "give the size of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sweep": 0.1}, "must be a list"),
        ({"sweep": []}, "from 1 to 1,000"),
        ({"sweep": [0.1, -1]}, "one is -1"),
        ({"sweep": [0.1, 0.1]}, "0.1 twice"),
        ({"sweep": [0.1], "eps": 0.1}, "give only one"),
        ({"sweep": [0.1], "data": iter([DATA])}, "reads the data again"),
        ({"eps": [0.1, 0.2]}, "for 3 channels.*sweep="),
    ],
)
def test_a_bad_sweep_is_refused_before_the_folder_is_made(tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        quick(**{"model": Colours(), "data": DATA, "out": tmp_path / "run"} | options)
    assert not (tmp_path / "run").exists()


def test_a_radius_for_each_channel_is_no_sweep_and_says_so():
    assert "sweep=" in quick(Colours(), DATA, eps=[0.1, 0.2, 0.3]).notes[0]


def test_the_commands(tmp_path, capsys):
    photos, out = save_images(tmp_path / "photos", ["0/a.png", "1/b.png"]), tmp_path / "run"
    words = ["--eps", "4/255", "0.3", MODEL, photos, "--out", out, *QUICK_FLAGS, "--budget", 60]
    assert main(["evaluate", *map(str, words)]) == 0
    assert re.search(r"Colours +4/255 .*\n.*Colours +0.3 ", capsys.readouterr().out)
    assert len(Page(out / "report.html").contents("svg")) == 3
    files = [tmp_path / f"a.{suffix}" for suffix in ("md", "svg")]
    assert main(["compare", str(out), "--show", "Z_1", *(f"--out={file}" for file in files)]) == 0
    assert len(files[0].read_text().splitlines()) == 4
    assert ">4/255<" in files[1].read_text()


def test_plots_go_against_the_size_or_q_and_name_what_differs(two):
    axes = two.plot()
    assert (axes.get_xlabel(), legend(axes)) == ("ε", ["sharp", "blunt"])
    shares = [run.robust_accuracy.value for run in two]
    assert axes.lines[0].get_xydata().tolist() == [[4 / 255, shares[1]], [0.3, shares[0]]]
    assert two.plot(show="Z_1").lines[-1].get_ydata()[1] == two[2].z[1].value
    assert legend(two.plot(against="q"))[:2] == ["sharp, ε = 0.3", "sharp, ε = 4/255"]
    with pytest.raises(UsageError, match=r"no figure 'Z_7'.* Z_100"):
        two.plot(show="Z_7")


def test_other_settings_and_other_weights_are_told_apart():
    runs = [quick(Colours(), DATA), quick(Colours(), DATA, budget=6), quick(blunt(), DATA)]
    with pytest.warns(qn.QNormWarning, match="different budgets"):
        axes = qn.compare(runs).plot()
    names = ["Colours (1), budget 5", "Colours (1), budget 6", "Colours (3), budget 5"]
    assert legend(axes) == names
    assert legend(qn.compare(runs[0], runs[0]).plot()) == ["Colours (1)", "Colours (2)"]


def test_a_run_of_the_last_release_compares_with_a_new_one():
    with pytest.warns(qn.QNormWarning, match="different protocols. An earlier release"):
        frame = qn.compare(FROZEN, {"new": quick(Colours(), DATA)}).to_frame()
    assert frame["setting"].fillna("").tolist() == ["old protocol 1", ""]
    assert frame["model"].tolist() == ["Colours", "new"]
    assert frame["clean_loss"][0] == pytest.approx(frame["clean_loss"][1], rel=1e-4)


def test_the_tables(two, tmp_path):
    odd = {"flags": {1: {}, 100: {"rising": 1}}, "clean_loss": Mean(1.5e-7, None, 0)}
    found = qn.Comparison([replace(two[0], name="=a_b|c & 5%", **odd), two[2]])
    for suffix in ("csv", "md", "tex", "npz"):
        found.save(tmp_path / f"t.{suffix}")
    first, second = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    assert (first["model"], float(second["Z_100"])) == ("'=a_b|c & 5%", two[2].z[100].value)
    z = [f"{mean.value:.4g}" for mean in two[0].z.values()]
    markdown, latex = ((tmp_path / f"t.{suffix}").read_text() for suffix in ("md", "tex"))
    assert rf"| =a\_b\|c \& 5% | 0.3 | 3 | 1.5e-07 | {z[0]} | {z[1]}† |" in re.sub(
        " +", " ", markdown
    )
    assert (
        rf"=a\_b\textbar{{}}c \& 5\% & 0.3 & 3 & 1.5$\times10^{{-7}}$ & {z[0]} & {z[1]}$^\dag"
        in latex
    )
    assert str(qn.load(tmp_path / "t.npz")) == str(found)
    with pytest.raises(UsageError, match="must end in one of"):
        found.save(tmp_path / "t.xlsx")


@given(st.text("\\{}$&%#_^~[]*|<>`a ", min_size=1) | st.just(MARKUP))
def test_a_name_stays_in_its_cell(two, name):
    found = qn.Comparison([replace(two[0], name=name)])
    heading, row = (table_of(found.runs).latex().splitlines()[n] for n in (2, 4))
    cell = re.split(r"(?<!\\)&", row)[0]
    assert len(re.findall(r"(?<!\\)&", row)) == heading.count("&")
    assert not set(re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[\[*]\}", "", cell)) & set("\\{}$%#_^~[")
    heading, _, row = table_of(found.runs).markdown().splitlines()[:3]
    assert re.sub(r"\\.", "", row).count("|") == heading.count("|")
    assert "<img" not in found._repr_html_()


def test_latex_gets_no_raw_greek_letter(two):
    name = "".join(map(chr, range(0x3B1, 0x3CA)))
    latex = table_of([replace(two[0], name=name + name.upper())]).latex()
    assert latex.isascii()
    assert r"$\kappa$$\lambda$" in latex
    assert r"K$\Lambda$M" in latex


def test_a_sweep_of_version_1_opens():
    stored = qn.load(SWEEP)
    assert stored.to_frame()["eps"].tolist() == [0.1]
    assert qn.load(SWEEP.parent / "saved-1/comparison.npz")[0].z == stored[0].z


def test_chosen_columns_give_a_row_for_each_model(two, tmp_path):
    two.save(saved := tmp_path / "two.npz")
    words = ["--out", tmp_path / "t.tex", "--columns", "robust_accuracy", "clean_accuracy"]
    assert main(["compare", *map(str, (saved, *words))]) == 0
    _, _, heading, _, *rows = (tmp_path / "t.tex").read_text().splitlines()
    assert heading.count("robust accuracy, $\\varepsilon$ = ") == 2
    cells = [r"0.0\% {[}0.0, 56.2]", *[r"100.0\% {[}43.8, 100.0]"] * 2]
    assert rows[:2] == [rf"{name} & 3 & {' & '.join(cells)} \\" for name in ("sharp", "blunt")]
    chosen = qn.compare(two, columns=["Z_100"], intervals=False)
    assert "[" not in str(chosen)
    frame = chosen.to_frame().set_index("model")
    value, low, high = (frame.loc["blunt", f"Z_100_at_eps_0.3{e}"] for e in ("", "_low", "_high"))
    assert low < value == two[2].z[100].value < high
    with pytest.raises(UsageError, match=r"no run has the figure 'Z_7'.*robust_accuracy"):
        qn.compare(two, columns=["Z_7"])


def test_different_norms_share_no_axis():
    noises = [0.1, 0.2, qn.L2Ball(1.0), qn.L2Ball(2.0)]
    found = quick(Colours(), DATA, sweep=noises, measure=["attack"])
    panels = [(axes.get_title(), *axes.lines[0].get_xdata()) for axes in found.plot()]
    assert panels == [("ℓ∞ noise", 0.1, 0.2), ("L2Ball", 1, 2)]
    with pytest.raises(UsageError, match="share no axis"):
        found.plot(qn.compare(found[0]).plot())


@given(st.text(min_size=1))
def test_latex_is_ascii_whatever_the_name(two, name):
    assert table_of([replace(two[0], name=name)]).latex().isascii()


def test_a_saved_comparison_of_version_2_opens():
    stored = qn.load(SWEEP.parent / "saved-2/comparison.npz")
    assert (stored.columns, stored.intervals) == (["robust_accuracy"], True)
    assert stored[0].robust_accuracy.value == 1
