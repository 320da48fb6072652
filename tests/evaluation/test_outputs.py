"""The command, and the files that it writes."""

import base64
import io
import json
import math
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from qnorm_cuda.cli import main
from qnorm_cuda.workflows.evaluation.results import as_cell, read_results

from .helpers import QUICK_FLAGS, Colours, csv_rows, quick, save_images, tinted

FROZEN = Path(__file__).parent / "frozen/evaluation-1"
MODEL = "tests.evaluation.helpers:Colours"
MARKUP = "<img src=x onerror=alert(1)>{{7*7}}$\\bad$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data

    def contents(self, kind):
        return [base64.b64decode(s.partition(",")[2]) for s in self.sources if kind in s[:20]]


def test_the_command(tmp_path, capsys):
    photos, out = save_images(tmp_path / "photos", ["0/a.png", "1/b.png"]), tmp_path / "run"
    flags = ["--eps", "4/255", "--out", str(out), *QUICK_FLAGS]
    assert main(["evaluate", MODEL, str(photos), *flags]) == 0
    printed = capsys.readouterr()
    assert printed.err.index("Cost: 2 examples × up to 24 passes") < printed.err.index("2/2")
    assert "ε = 4/255" in printed.out
    assert str(read_results(out)) in printed.out

    results, rows = json.loads((out / "results.json").read_text()), csv_rows(out)
    assert (results["settings"]["seed"], results["versions"]["torch"]) == (0, torch.__version__)
    assert [(row["name"], row["q"]) for row in rows] == [
        (name, q) for name in ("0/a.png", "1/b.png") for q in ("1", "100")
    ]
    mean = np.mean([math.exp(float(row["log_value"])) for row in rows[1::2]])
    assert results["z"][1]["value"] == pytest.approx(mean)


def test_the_cost_is_what_the_model_is_asked_for(capsys):
    def passes(count):
        model, spent = Colours(), []
        model.register_forward_hook(
            lambda _, x, out: spent.append(len(out) * (1 + out.requires_grad))
        )
        quick(model, tinted(count), budget=30, progress=True, batch_size=1)
        return sum(spent) / 2

    each = (passes(3) - passes(1)) / 2 - 0.5  # the trial gives each a forward
    assert "× up to 74 passes" in capsys.readouterr().err
    assert 0.9 * 74 < each <= 74


def test_the_command_warns_and_fails_without_a_traceback(tmp_path, capsys, recwarn):
    photos = str(save_images(tmp_path, ["a.png"]))
    (tmp_path / "b.png").touch()
    assert main(["evaluate", MODEL, photos, "--quiet", *QUICK_FLAGS]) == 0
    assert capsys.readouterr().err.startswith("qnorm-cuda: warning: 1 of 2 examples could not")
    assert main(["evaluate", MODEL, photos, "--eps", "0.1", "--spatial", "--quiet"]) == 2
    assert capsys.readouterr().err.startswith("qnorm-cuda: give eps or")


@pytest.mark.filterwarnings("ignore:These runs have different")
def test_names_stay_text(tmp_path):
    photos = save_images(tmp_path / "photos", [f"={MARKUP}\x1b\n.png"])
    out, classes = tmp_path / "run", [f"@{MARKUP}", "-1+1", "+2"]
    quick(Colours(), photos, classes=classes, name=MARKUP, out=out)
    row = csv_rows(out)[0]
    assert (row["name"], row["label_name"]) == (f"'={MARKUP}\\x1b\\n.png", f"'@{MARKUP}")
    assert main(["compare", str(out), str(FROZEN), "--out", str(tmp_path / "both.html")]) == 0
    for page in (Page(out / "report.html"), Page(tmp_path / "both.html")):
        assert MARKUP in page.text
        assert "script" not in page.tags
        assert all(source.startswith("data:image/") for source in page.sources)
        assert b"<img" not in b"".join(page.contents("svg"))


@pytest.mark.parametrize(
    ("name", "cell"),
    [("a-b.png", "a-b.png"), (" =1", "' =1"), ("a;=1", "a;'=1"), ("-1", "'-1"), ("+1", "'+1")],
)
def test_no_cell_is_a_formula(name, cell):
    assert as_cell(name) == cell


def test_the_report_shows_the_most_fragile_beside_their_worst(tmp_path):
    x, y = tinted(30)
    y[0] = 1  # wrong from the start, and so with the largest loss
    found = quick(Colours(), (x, y), eps=0.02, out=tmp_path, batch_size=4)
    order = found.examples["log_value"].sum(0).argsort(descending=True)
    pictures = [
        np.asarray(Image.open(io.BytesIO(c)))
        for c in Page(tmp_path / "report.html").contents("png")
    ]
    clean, worst = (
        torch.tensor(np.stack(pictures[n::3])).permute(0, 3, 1, 2) / 255 for n in (0, 1)
    )
    assert order[0] == 0
    assert torch.allclose(clean, x[order[1:7]])
    assert (worst - clean).abs().max() == pytest.approx(0.02, abs=0.5 / 255)


def test_a_spatial_report_gives_the_worst_transform(tmp_path):
    photos, out = save_images(tmp_path / "photos", ["a.png"]), tmp_path / "run"
    assert main(["evaluate", MODEL, str(photos), "--spatial", "--out", str(out), *QUICK_FLAGS]) == 0
    page = Page(out / "report.html")
    assert "degrees:" in page.text
    assert "There are no labels" in page.text


def test_nan_losses_give_strict_json_and_a_flag(tmp_path):
    found = quick(lambda x: Colours()(x) * torch.nan, tinted(2)[0], out=tmp_path)
    assert found.flags[1]["nan"] == 2
    json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert math.isnan(read_results(tmp_path).clean_loss.value)


def test_runs_share_a_curve_and_unlike_ones_are_pointed_out(tmp_path, capsys, recwarn):
    results = json.loads((FROZEN / "results.json").read_text())
    results["settings"]["eps"] = 0.3
    (tmp_path / "results.json").write_text(json.dumps(results | {"name": "_other"}))
    out = tmp_path / "curve.svg"
    assert main(["compare", str(FROZEN), str(tmp_path), "--out", str(out)]) == 0
    assert "different values of eps" in capsys.readouterr().err
    assert ">Colours, ε = 0.03<" in out.read_text()
    assert ">_other, ε = 0.3<" in out.read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "finished evaluation"),
        ('{"format": "qnorm-cuda results", "version": 4}', "upgrade qnorm_cuda"),
        ('{"format": "qnorm-cuda results", "version": 1}', "is damaged"),
    ],
)
def test_results_that_cannot_be_read(tmp_path, capsys, content, cause):
    if content:
        (tmp_path / "results.json").write_text(content)
    assert main(["compare", str(tmp_path), "--out", str(tmp_path / "a.html")]) == 2
    assert cause in capsys.readouterr().err


def test_a_run_of_version_1_opens_and_its_columns_stay(tmp_path):
    stored = read_results(FROZEN)
    assert (stored.count, list(stored.z), stored.clean_accuracy.value) == (3, [1, 100], 1)
    found = quick(Colours(), tinted(3), out=tmp_path)
    assert found.clean_loss.value == pytest.approx(stored.clean_loss.value, rel=1e-4)
    assert list(csv_rows(tmp_path)[0])[:17] == list(csv_rows(FROZEN)[0])
