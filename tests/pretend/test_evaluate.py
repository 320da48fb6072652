"""`evaluate` and `compare` on a GPU, whichever device is torch's default."""

import functools
import json

import pytest
import torch

import qnorm_cuda as qn
from qnorm_cuda.cli import main

from ..evaluation.helpers import COLOURS, QUICK_FLAGS, Colours, quick, save_images, tinted
from ..models import Wrapped
from .calls import TOLERANCE
from .gpu import plain_cpu

pytestmark = pytest.mark.usefixtures("either_default")


def assert_agree(found, expected):
    torch.testing.assert_close(found.examples, expected.examples, rtol=TOLERANCE, atol=TOLERANCE)


def on_the_cpu(count, **options):
    with plain_cpu():
        data = tinted(count)
        return data, quick(Colours(), data, **options)


@pytest.mark.parametrize("options", [{}, {"perturbation": qn.Spatial()}], ids=["ball", "spatial"])
def test_it_agrees_with_the_cpu(options, gpu):
    data, expected = on_the_cpu(3, **options)
    assert_agree(quick(Colours().to(gpu), data, **options), expected)


def test_the_risks_agree_with_the_cpu(gpu, tmp_path):
    options = {"eps": 0.9, "risks": True, "risk_budget": 20}
    data, expected = on_the_cpu(3, **options)
    assert_agree(quick(Colours().to(gpu), data, out=tmp_path, **options), expected)


def test_a_plain_function_runs_where_its_data_is(gpu):
    (data, expected), model, seen = on_the_cpu(3), Colours().to(gpu), set()

    def function(x):
        seen.add(x.device)
        return model(x)

    assert_agree(quick(function, tuple(tensor.to(gpu) for tensor in data)), expected)
    assert seen == {gpu}


def test_a_partial_runs_where_its_module_is(gpu):
    data, expected = on_the_cpu(3)
    assert_agree(quick(functools.partial(Colours().to(gpu)), data), expected)


def test_a_stopped_run_resumes(gpu, tmp_path):
    (data, expected), rows = on_the_cpu(4), []

    def stopping(model, x):
        if any(file.read_text().count("\n") > 1 for file in tmp_path.glob("journal/*")):
            raise KeyboardInterrupt
        return model(x)

    def run(call, out):
        return quick(Wrapped(Colours().to(gpu), call), data, out=out, batch_size=2)

    def counting(model, x):
        rows[-1] += len(x)
        return model(x)

    with pytest.raises(KeyboardInterrupt):
        run(stopping, tmp_path)
    for out in (tmp_path, None):
        rows.append(0)
        assert_agree(run(counting, out), expected)
    assert rows[0] < rows[1]
    assert "data:image" in (tmp_path / "report.html").read_text("utf-8")


def test_the_commands_evaluate_and_compare(gpu, tmp_path, capsys):
    with plain_cpu():
        images = save_images(tmp_path / "images", [f"{n}/{c}.png" for n, c in enumerate(COLOURS)])
    runs = {"cpu": ["--device", "cpu"], "gpu": []}
    for name, flags in runs.items():
        flags = [*flags, *QUICK_FLAGS, "--size", "4", "--name", f"on-{name}"]
        model = f"{Colours.__module__}:Colours"
        assert main(["evaluate", model, str(images), "--out", str(tmp_path / name), *flags]) == 0
    assert f"on {gpu}" in "".join(capsys.readouterr())
    expected, found = (
        [z["value"] for z in json.loads((tmp_path / name / "results.json").read_bytes())["z"]]
        for name in runs
    )
    assert found == pytest.approx(expected, rel=TOLERANCE)

    page = tmp_path / "comparison.html"
    assert main(["compare", *(str(tmp_path / name) for name in runs), "--out", str(page)]) == 0
    assert all(f"on-{name}" in page.read_text("utf-8") for name in runs)


def test_a_sweep_with_the_users_loss_is_shown_and_saved(gpu, tmp_path):
    def loss(outputs, y):
        return (outputs - y).square().sum(1)

    with plain_cpu():
        data = tinted(3)[0], torch.eye(3)
        (expected,) = quick(Colours(), data, loss=loss, sweep=[0.1])
    quick(Colours().to(gpu), data, loss=loss, sweep=[0.1]).save(tmp_path / "a.npz")
    (found,) = qn.load(tmp_path / "a.npz")
    assert_agree(found, expected)
    assert len(found.to_frame()) == 6


def test_a_users_network_trains_there(gpu, tmp_path, capsys):
    with plain_cpu():
        images = save_images(tmp_path / "images", [f"{n % 3}/{n}.png" for n in range(6)])
    flags = ["--epochs", "1", "--budget", "3", "--validation", "2", "--out", str(tmp_path / "run")]
    assert main(["train", f"{Colours.__module__}:Colours", str(images), *flags]) == 0
    assert "on 1 × cuda" in capsys.readouterr().out
    assert torch.load(tmp_path / "run/model.pth")["model"]["sharpness"] > 10
