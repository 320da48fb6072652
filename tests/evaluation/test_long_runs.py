"""Kills, resumes and ranks."""

import contextlib
import gc
import io
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from qnorm_cuda.cli import main
from qnorm_cuda.messages import UsageError
from qnorm_cuda.zoo.data_names import open_data

from ..processes import exit_codes, start_ranks
from .helpers import QUICK_FLAGS, Colours, quick, same_examples, save_images, tinted

ROOT = Path(__file__).parents[2]
# Also shows, at no further cost, that importing the package loads no optional library.
PROGRAM = """
import sys
import qnorm_cuda
assert not {"qnorm_cuda.workflows", "qnorm_cuda.zoo"} & set(sys.modules)
from qnorm_cuda.cli import main
assert not {"PIL", "matplotlib", "timm", "torchvision", "transformers"} & set(sys.modules)
sys.exit(main())
"""


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    photos = save_images(tmp_path_factory.mktemp("photos"), [f"{n % 3}/{n}.png" for n in range(7)])
    model = "tests.evaluation.helpers:Colours"
    return ["evaluate", model, str(photos), *QUICK_FLAGS, "--batch-size", "2", "--device", "cpu"]


@pytest.fixture(scope="module")
def uninterrupted(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert main([*command, "--out", str(out)]) == 0
    return outputs(out)


def outputs(folder):
    results = json.loads((folder / "results.json").read_text())
    del results["versions"]  # of the libraries that happen to be loaded
    report = (folder / "report.html").read_text(encoding="utf-8").partition("<h2>Settings")[0]
    return results, (folder / "examples.csv").read_bytes(), report


def journalled(folder):
    """The indices in each process's file."""
    files = (path.read_text().splitlines()[1:] for path in folder.glob("journal/*.jsonl"))
    return sorted([row["index"] for line in lines for row in json.loads(line)] for lines in files)


def start(arguments, **environment):
    command = [sys.executable, "-c", PROGRAM, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)


def test_a_killed_and_resumed_run_equals_an_uninterrupted_one(command, uninterrupted, tmp_path):
    command = [*command, "--out", str(tmp_path)]
    with start(command, KILL_AFTER="90") as killed:
        assert killed.wait(timeout=300) == -signal.SIGKILL
    (saved,) = journalled(tmp_path)
    assert 0 < len(saved) < 7
    assert main(command) == 0
    assert journalled(tmp_path) == [saved, list(range(len(saved), 7))]
    assert outputs(tmp_path) == uninterrupted


def printing_into(folder, arguments):
    with (folder / os.environ["RANK"]).open("w") as file, contextlib.redirect_stdout(file):
        return main(arguments)


def test_two_ranks_agree_with_one(command, uninterrupted, tmp_path, tmp_path_factory):
    printed = tmp_path_factory.mktemp("printed")
    ranks = start_ranks(2, printing_into, printed, [*command, "--out", str(tmp_path)])
    assert exit_codes(*ranks) == [0, 0]
    first, second = ((printed / rank).read_text() for rank in "01")
    assert ("robust accuracy" in first, second) == (True, "")
    assert journalled(tmp_path) == [[0, 1, 4, 5], [2, 3, 6]]
    assert outputs(tmp_path) == uninterrupted


def test_a_terminal_that_lacks_a_symbol_still_gets_the_table(command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main([*command, "--limit", "1"]) == 0
    terminal.seek(0)
    assert "robust accuracy" in terminal.read()


def test_a_stream_resumes(tmp_path):
    def batches(stop=None):
        for number, batch in enumerate(zip(*(t.split(5) for t in tinted(30)), strict=True)):
            if number == stop:
                raise KeyboardInterrupt
            yield batch

    with pytest.raises(KeyboardInterrupt):
        quick(Colours(), batches(stop=5), out=tmp_path, batch_size=10)
    resumed = quick(Colours(), batches(), out=tmp_path, batch_size=10)
    assert journalled(tmp_path) == [list(range(20)), list(range(20, 30))]
    assert same_examples(resumed, quick(Colours(), batches(), batch_size=10))


def test_another_measurement_is_refused_and_changes_nothing(tmp_path):
    def files():
        return {path: path.read_bytes() for path in out.rglob("[!.]*.*")}

    photos, out = save_images(tmp_path / "photos", ["0/a.png", "1/b.png"]), tmp_path / "run"
    quick(Colours(), photos, out=out)
    before, retrained, recoded = files(), Colours(), Colours()
    retrained.sharpness.data += 1
    recoded.register_forward_hook(lambda module, x, logits: logits / 2)
    for model, options, cause in [
        (Colours(), {"eps": 0.1}, "eps was 0.03 and is now 0.1"),
        (Colours(), {"labels": "none"}, "label_checksum was"),
        (Colours(), {"classes": ["1", "0", "2"]}, "label_checksum was"),
        (retrained, {}, "model_checksum was"),
        (recoded, {}, "the model has changed"),
    ]:
        with pytest.raises(UsageError, match=cause):
            quick(model, photos, out=out, **options)
    save_images(photos, ["1/b.png"])
    with pytest.raises(UsageError, match="data_checksum was"):
        quick(Colours(), photos, out=out)
    assert files() == before


def test_a_run_stopped_before_any_result_can_be_given_other_settings(tmp_path):
    def interrupt(module, inputs):
        if (tmp_path / "settings.json").exists():
            raise KeyboardInterrupt

    model = Colours()
    model.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        quick(model, tinted(9), out=tmp_path)
    assert quick(Colours(), tinted(9), out=tmp_path, limit=2).count == 2


def test_ten_times_the_examples_take_ten_times_the_calls_and_no_more_inputs_are_held():
    def calls_and_inputs_held(count):
        model, held = Colours(), []

        def batches():
            for number in range(count // 16):
                if number == count // 16 - 1:
                    tensors = [o for o in gc.get_objects() if type(o) is torch.Tensor]
                    held.append(sum(t.shape[-2:] == (5, 5) for t in tensors))
                yield tinted(16, side=5)

        assert quick(model, batches(), q=1, batch_size=16).count == count
        return model.calls, *held

    (few_calls, few_held), (many_calls, many_held) = map(calls_and_inputs_held, (32, 320))
    assert 7 * few_calls < many_calls <= 10 * few_calls
    assert many_held <= few_held


def test_an_npy_file_is_not_read_whole(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((2000, 3, 32, 32), np.uint8))
    tracemalloc.start()
    try:
        examples = open_data(tmp_path / "a.npy", None, None, "test")
        assert all(examples.read(index).image.shape == (3, 32, 32) for index in range(0, 2000, 20))
        assert tracemalloc.get_traced_memory()[1] < 2000 * 3072 / 5
    finally:
        tracemalloc.stop()
