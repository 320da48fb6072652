"""`qnorm-cuda reproduce`, at a tiny size."""

import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.paper.cells import merge
from qnorm_cuda.paper.experiments import EXPERIMENTS
from qnorm_cuda.paper.measures import Measure
from qnorm_cuda.paper.recipes import RECIPES
from qnorm_cuda.paper.scale import choose_rows
from qnorm_cuda.zoo.checkpoints import load_network
from qnorm_cuda.zoo.datasets import load_dataset
from qnorm_cuda.zoo.networks import MnistCnn, PreActResNet

from ..data import write_binary_batches
from ..evaluation.helpers import Decoy
from ..processes import command, exit_codes, start_ranks

FROZEN = Path(__file__).parent / "frozen" / "run-1"
TINY = ("--quick", "--limit", 4, "--test-limit", 3, "--ps-limit", 2, "--effort", 0.0001)
TINY += ("--widths", 2, "--m", 2, "--steps", 1)


def reproduce(data, out, *flags):
    return command("reproduce", "--data", data, "--out", out, *TINY, *flags)


def records(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def means(path):
    return {(r["part"], r["row"], r["column"]): float(r["mean"]) for r in records(path)}


@pytest.mark.parametrize("numbers", [(4, 5), (6,), (7,)], ids=str)
def test_every_table(data, tmp_path, numbers, capsys):
    for number in numbers:
        assert reproduce(data, tmp_path, "--table", number) == 0
        table, found = EXPERIMENTS[f"table {number}"], records(tmp_path / f"table{number}.csv")
        assert len(found) == len(table.rows) * len(table.columns)
        assert {record["part"] for record in found} == {"as published", "corrected"}
        for record in (record for record in found if record["published"]):
            difference = float(record["mean"]) - float(record["published"])
            assert float(record["difference"]) == pytest.approx(difference)
        for suffix in ("md", "tex", "csv"):
            text = (tmp_path / f"table{number}.{suffix}").read_text("utf-8")
            assert "training images: 4 (paper: all)" in text
            assert "seeds: 1 (paper: 3)" in text
            assert "not the original set" in text
        latex = (tmp_path / f"table{number}.tex").read_text("utf-8")
        assert latex.isascii()
        flagged = {(r["part"], r["row"]) for r in found if float(r["flagged"] or 0)}
        assert latex.count("& flagged &") == len(flagged) >= (number != 5)
    # Table 5 adds only the attack to Table 4's cells.
    assert ("To do: 10 measures of 10 models" in capsys.readouterr().out) == (5 in numbers)
    shutil.rmtree(tmp_path / "models")  # the MNIST checkpoints are large


@pytest.mark.parametrize("number", [2, 3])
def test_every_figure(data, tmp_path, number):
    assert reproduce(data, tmp_path, "--figure", number) == 0
    assert (tmp_path / f"figure{number}.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / f"figure{number}.pdf").read_bytes().startswith(b"%PDF")
    found = records(tmp_path / f"figure{number}.csv")
    assert {record["column"] for record in found} == {"MC", "PS", "the default estimator"}
    assert len({record["part"] for record in found}) == 2
    assert "curves end at 100 iterations" in found[0]["departures"]


def test_cells_are_the_estimators_means_over_the_seeds(data, tmp_path):
    assert reproduce(data, tmp_path, "--table", 6, "--rows", "standard", "--seeds", 2) == 0
    x, y = load_dataset("cifar10", data, train=False).take(slice(3)).examples()
    calls = {
        ("as published", "MC q=10"): lambda m, **o: qn.mc(m, x, y, 10, m=2, **o),
        ("as published", "PS q=100"): lambda m, **o: qn.ps_hmc(
            m, x[:2], y[:2], 100, method=qn.Paper(2, 1), **o
        ),
        ("as published", "Adversarial"): lambda m, **o: qn.pgd(
            m, x, y, steps=1, variant="released", **o
        ),
        ("corrected", "Adversarial"): lambda m, **o: qn.pgd(m, x, y, steps=1, **o),
    }
    models = [load_network(tmp_path / f"models/cifar10-standard-seed{s}/model.pth") for s in (0, 1)]
    found = {(r["part"], r["column"]): r for r in records(tmp_path / "table6.csv")}
    for key, call in calls.items():
        values = torch.tensor([float(call(model, seed=seed)) for seed, model in enumerate(models)])
        assert float(found[key]["mean"]) == pytest.approx(values.mean().item(), rel=1e-5)
        assert float(found[key]["sd"]) == pytest.approx(values.std().item(), rel=1e-3)


def test_it_resumes_merges_and_refuses_other_settings(data, tmp_path, monkeypatch, capsys):
    def run(folder, *flags):
        return reproduce(data, tmp_path / folder, "--table", 7, *flags)

    assert run("whole", "--rows", "standard,mc-10") == 0
    done, measure = [], Measure.run

    def interrupted(self, *arguments):
        done.append(self.name)
        if len(done) == 4:
            raise KeyboardInterrupt
        return measure(self, *arguments)

    monkeypatch.setattr(Measure, "run", interrupted)
    assert [run("a", "--rows", "Standard") for _ in range(2)] == [130, 0]
    assert len(done) == len(set(done)) + 1
    assert run("b", "--rows", "MC q=10") == 0
    assert run("c", "--rows", "standard", "--lr", 0.5) == 0

    assert (
        reproduce(
            tmp_path / "no data",
            tmp_path / "both",
            "--table",
            7,
            "--merge",
            tmp_path / "a",
            tmp_path / "b",
        )
        == 0
    )
    assert means(tmp_path / "both/table7.csv") == means(tmp_path / "whole/table7.csv")
    assert "not run or not found: MC q=1, MC q=100" in capsys.readouterr().out
    assert run("both", "--merge", tmp_path / "c") == 2
    assert run("both", "--rows", "standard", "--lr", 0.5) == 2
    assert capsys.readouterr().err.count("lr was 0.1 and is now 0.5") == 2


def test_a_row_never_mixes_two_models(data, tmp_path, capsys):
    def run(folder, *flags, data=data):
        return reproduce(data, tmp_path / folder, "--table", 6, "--rows", "standard", *flags)

    other = write_binary_batches(tmp_path / "other")
    (other / "data_batch_1.bin").write_bytes((other / "data_batch_2.bin").read_bytes())
    assert run("a") == run("b", data=other) == 0
    with pytest.warns(qn.QNormWarning, match="same settings, but other weights"):
        assert merge(tmp_path / "a", tmp_path / "b") == 0
    assert run("c", "--merge", tmp_path / "a", "--test-limit", 4) == 0
    assert not list(tmp_path.glob("c/models/*/checkpoint.pth"))  # it did not train again
    shutil.rmtree(tmp_path / "c/models")
    assert run("c", "--test-limit", 5) == 2
    assert "model.pth, which is gone" in capsys.readouterr().err
    assert run("a", "--test-limit", 5, data=write_binary_batches(other, test=9)) == 2
    assert "test_images was" in capsys.readouterr().err


def save_as_the_authors(root, run, epoch, network, config=None):
    (folder := root / run / "checkpoints").mkdir(parents=True, exist_ok=True)
    stored = {"epoch": epoch, "model": network.state_dict(), "opt": {}}
    torch.save(stored, folder / f"checkpoint_{epoch}.pth")
    if config:
        (root / run / "config.json").write_text(json.dumps(config))


def test_the_authors_checkpoints_stand_in_for_training(data, tmp_path, capsys):
    root = tmp_path / "experiments"
    save_as_the_authors(root, "mnist/adversarial", 9, MnistCnn())
    augmented = {"data": {"training": {"flip_crop": True}}}
    save_as_the_authors(root, "cifar10/standard", 49, PreActResNet((2,), 1), augmented)
    for run, epoch in [
        ("random_sampling_p=10", 99),
        ("random_sampling_p=10", 199),
        ("random_sampling_p=10_seed=2", 199),
        ("rs_p=100_200_epochs", 199),
    ]:
        save_as_the_authors(root, f"cifar10/{run}", epoch, PreActResNet((2,), 1))

    flags = ["--checkpoints", root, "--seeds", 3]
    assert reproduce(data, tmp_path / "run", "--table", 6, *flags) == 0
    printed = capsys.readouterr().out
    assert "Not found: PGD-10, a cifar10 run named adversarial" in printed
    assert "not found: Standard, MC q=1, MC q=100, MC q=1000, PGD-10" in printed
    assert "loaded from random_sampling_p=10/checkpoint_199.pth" in printed
    assert {(r["row"], r["seeds"]) for r in records(tmp_path / "run/table6.csv")} == {
        ("MC q=10", "2")
    }
    assert reproduce(data, tmp_path / "run", "--table", 7, *flags) == 0
    assert {r["row"] for r in records(tmp_path / "run/table7.csv")} == {"Standard", "MC q=100"}
    assert not (tmp_path / "run/models").exists()
    assert reproduce(data, tmp_path / "run", "--table", 4, "--rows", "ps", *flags) == 2
    assert "has none of these rows" in capsys.readouterr().err
    save_as_the_authors(root, "cifar10/rs_p=100", 9, PreActResNet((2,), 1))
    assert reproduce(data, tmp_path / "run", "--table", 7, *flags) == 2
    assert "both runs of one row and seed" in capsys.readouterr().err


@pytest.mark.xdist_group("processes")
def test_two_ranks_agree_with_one(data, tmp_path):
    flags = ("--table", 5, "--rows", "mc-10")
    assert exit_codes(*start_ranks(2, reproduce, data, tmp_path / "two", *flags)) == [0, 0]
    assert reproduce(data, tmp_path / "one", *flags) == 0
    one, two = (
        json.loads(next(tmp_path.glob(f"{name}/cells/*/projected*.json")).read_text())["means"]
        for name in ("one", "two")
    )
    assert two == pytest.approx(one, rel=1e-3)


def test_a_dry_run_prints_the_full_cost_and_writes_nothing(data, tmp_path, capsys):
    flags = ["--table", 5, "--data", data, "--out", tmp_path / "run", "--rows", "mc-1", "--dry-run"]
    assert command("reproduce", *flags) == 0
    # Three seeds of 10 epochs × 40 images × 50 draws, and of 10 images × (100 + 100 + 1,000).
    assert "9 measures of 3 models, 96.0k passes" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_rows_go_by_several_names(data, tmp_path, capsys):
    table = EXPERIMENTS["table 4"]
    assert choose_rows(table, ["pgd", "mnist-ps-10", "MC q=1,standard"]) == [
        "Standard",
        "MC q=1",
        "PS q=10",
        "PGD-50",
    ]
    assert len(choose_rows(table, ["mc"])) == 4
    assert reproduce(data, tmp_path, "--table", 7, "--rows", "ps") == 2
    assert "has no row 'ps': its rows are 'Standard', 'MC q=1'" in capsys.readouterr().err


def test_the_corrected_accuracy_counts_what_only_attack_finds():
    model, (x, y) = Decoy(), (torch.full((2, 2), 0.5), torch.zeros(2, dtype=torch.int64))
    (measure,) = EXPERIMENTS["table 5"].columns[-1].measures
    found = (
        m.run(model, RECIPES["mnist-pgd"], x, y, {}) for m in (measure, replace(measure, attack=0))
    )
    assert [figures["accuracy"].tolist() for figures in found] == [[0, 0], [100, 100]]


def as_protocol_2_left_it(folder):
    """With a figure that no method gives, in each cell whose method has changed."""
    (folder / "settings.json").write_bytes(
        (FROZEN.with_name("run-2") / "settings.json").read_bytes()
    )
    for path in list(folder.glob("cells/*/*-protocol*")):
        old = path.rename(path.with_name(re.sub(r"-protocol\d+", "", path.name)))
        if old.is_file():
            cell = json.loads(old.read_text())
            old.write_text(json.dumps(cell | {"means": cell["means"] | {"accuracy": -1}}))


@pytest.mark.filterwarnings("always:An earlier release")
def test_finishing_an_old_run_measures_again_only_what_has_changed(data, tmp_path, capsys):
    def run(folder, *flags):
        assert reproduce(data, tmp_path / folder, "--table", 5, *flags) == 0
        return means(tmp_path / folder / "table5.csv")

    old, key = tmp_path / "old", ("corrected", "Standard", "Robust")
    fresh = run("old", "--rows", "standard")
    as_protocol_2_left_it(old)
    assert run("old", "--rows", "standard")[key] == run("copy", "--merge", old)[key] == -1
    assert run("new", "--merge", old, "--rows", "standard") == fresh
    assert "To do: 1 measure of 1 model" in capsys.readouterr().out

    cells = {path: path.read_bytes() for path in old.glob("cells/**/*.json*")}
    assert key not in run("old", "--rows", "mc-1")
    assert run("old", "--rows", "standard")[key] == fresh[key]
    assert means(old / "protocol-2/table5.csv")[key] == -1
    assert all(path.read_bytes() == content for path, content in cells.items())


@pytest.mark.parametrize("sample", ["run-1", "run-2", "run-3"])
def test_a_stored_run_still_gives_its_table(data, tmp_path, sample):
    shutil.copytree(frozen := FROZEN.with_name(sample), tmp_path / "old")
    assert reproduce(tmp_path / "no data", tmp_path / "old", "--table", 5, "--rows", "pgd") == 0
    found = records(tmp_path / "old/table5.csv")
    for record in found:  # the columns that have been added since
        del record["attack"], record["published_attack"]
    assert found == records(frozen / "table5.csv")


def test_every_figure_of_the_weak_attack_names_it(data, tmp_path, capsys):
    shutil.copytree(FROZEN.with_name("run-3"), tmp_path / "run")
    assert reproduce(data, tmp_path / "run", "--table", 5, "--rows", "pgd") == 0
    weak, strong = "weak released attack", "projected PGD and qnorm_cuda.attack"
    found = [(r["attack"], r["published_attack"]) for r in records(tmp_path / "run/table5.csv")]
    assert found == [("", ""), (weak, weak), (strong, weak)]
    files = [(tmp_path / f"run/table5.{suffix}").read_text("utf-8") for suffix in ("md", "tex")]
    for text in (capsys.readouterr().out, *files):
        assert text.count(f"Robust ({weak})") == 1
        assert text.count(f"91.55 ({weak})") == 2
        assert "overstates robustness" in text
