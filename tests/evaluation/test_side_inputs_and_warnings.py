"""What differs by example, what the reader is told, and what a used folder notices."""

import functools
import json

import pytest
import torch
from torch import nn

import qnorm_cuda as qn
from qnorm_cuda.messages import UsageError, warn

from .helpers import Colours, quick, tinted

X, Y = tinted(9)


class Weighted(Colours):
    def forward(self, images, weight):
        return super().forward(images) * weight


def test_side_inputs_follow_their_examples_through_a_sample_and_its_batches():
    weight = torch.linspace(0.2, 2, 9)[:, None]
    found = quick(Weighted(), (X, Y), extra={"weight": weight}, limit=7, batch_size=2).examples
    losses = nn.functional.cross_entropy(Weighted()(X, weight), Y, reduction="none")
    assert found["clean_loss"].tolist() == pytest.approx(losses[found["index"]].tolist(), rel=1e-4)


@pytest.mark.parametrize("by", ["eps", "bounds"])
def test_eps_and_bounds_may_differ_by_example(by, tmp_path):
    eps = torch.linspace(0.06, 0.1, 9).view(9, 1, 1, 1)
    sides = (X - eps).clamp_min(0), (X + eps).clamp_max(1)
    options = {"eps": eps} if by == "eps" else {"eps": 0.1, "bounds": sides}
    found = quick(Colours(), (X, Y), limit=7, batch_size=2, steps=20, out=tmp_path, **options)
    corner = torch.where(torch.eye(3, dtype=torch.bool)[Y, :, None, None], *sides)
    worst = nn.functional.cross_entropy(Colours()(corner), Y, reduction="none")
    expected = worst[found.examples["index"]].tolist()
    assert found.examples["worst_loss"].tolist() == pytest.approx(expected, rel=1e-4)
    assert len((tmp_path / "results.json").read_text()) < 5000


@pytest.mark.parametrize(
    "options", [{"extra": {"weight": torch.ones(8, 1)}}, {"eps": torch.zeros(10, 1, 1, 1)}]
)
def test_rows_that_do_not_match_the_data_are_refused(options):
    with pytest.raises(UsageError, match="one for each of the data's 9 examples"):
        quick(Weighted(), (X, Y), **{"extra": {"weight": torch.ones(9, 1)}} | options)


def test_figures_that_rest_on_no_gradient_are_marked(tmp_path):
    with pytest.warns(qn.QNormWarning, match="9 of 9 examples had an input gradient"):
        found = quick(lambda x: Colours()(x.detach() + 0 * x), (X, Y), eps=0.2, out=tmp_path)
    marked = [line.split("  ")[0] for line in str(found).splitlines() if "9 no_gradient" in line]
    assert marked == ["Z_1", "Z_100", "adversarial loss", "robust accuracy"]
    assert json.loads((tmp_path / "results.json").read_text())["warnings"] == found.warnings
    page = (tmp_path / "report.html").read_text()
    assert "straight-through estimator" in page
    assert page.count("9 no_gradient") == 4


def test_a_warning_from_a_late_batch_outlives_a_resume(tmp_path):
    def model(images):
        if (images == 1).any():  # only the last example comes near it
            warn("It is white.")
        return Colours()(images)

    x, y = tinted(18)
    x[17, y[17]] = 1
    for _ in range(2):
        with pytest.warns(qn.QNormWarning, match="It is white") as caught:
            found = quick(model, zip(x[:, None], y[:, None], strict=True), out=tmp_path)
        assert found.warnings == [str(warning.message) for warning in caught]
        assert "It is white" in (tmp_path / "report.html").read_text()


def brighter(strength):
    return qn.Transform(lambda x, p: x + strength * p[:, :, None, None], 3)


def tempered(temperature):
    model = Colours()
    model.register_forward_hook(lambda module, x, logits: logits / temperature)
    return model


def scaled(weight, images):
    return images.mean((2, 3)) @ weight


@pytest.mark.parametrize(
    "arguments",
    [
        lambda k: {"model": Colours(), "perturbation": brighter(0.1 * k)},
        lambda k: {"model": tempered(k)},
        lambda k: {"model": functools.partial(scaled, 10 * k * torch.eye(3))},
        lambda k: {"model": Weighted(), "extra": {"weight": torch.full((9, 1), k)}},
    ],
    ids=["transform", "attribute", "function", "extra"],
)
def test_a_used_folder_notices_a_change_of_two_percent(arguments, tmp_path):
    first = quick(data=(X, Y), out=tmp_path, **arguments(1.0))
    with pytest.raises(UsageError, match="another folder"):
        quick(data=(X, Y), out=tmp_path, **arguments(1.02))
    assert quick(data=(X, Y), out=tmp_path, batch_size=2, **arguments(1.0)).z == first.z


@pytest.mark.filterwarnings("ignore:ps_hmc")
@pytest.mark.parametrize("noise", [qn.Gaussian, qn.L2Ball])
def test_another_noises_size_may_differ_by_example(noise):
    perturbation = noise(torch.linspace(0, 0.3, 9).view(9, 1, 1, 1))
    found = quick(Colours(), (X, Y), perturbation=perturbation, limit=7, batch_size=4).examples
    norms = qn.ps_hmc(
        Colours(), X, Y, [1, 100], perturbation=perturbation, method=qn.Adaptive(5), seed=0
    )
    torch.testing.assert_close(found["log_value"].float(), norms.log_value[:, found["index"]])
