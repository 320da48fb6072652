"""What is measured, and how it is summed up."""

import math

import pytest
import torch
from torch import nn

import qnorm_cuda as qn
from qnorm_cuda.messages import UsageError, warn
from qnorm_cuda.workflows.evaluation.summary import mean_of, share_of

from .helpers import COLOURS, Colours, quick, save_images, tinted

X, Y = tinted(9)


@pytest.mark.filterwarnings("ignore:ps_hmc")
def test_the_figures_are_the_estimators_own(device):
    model, options = Colours().to(device), {"eps": 0.18, "seed": 3}
    found = quick(model, (X, Y), q=[100, 1, math.inf], budget=20, steps=10, **options)
    norms = qn.ps_hmc(model, X, Y, [1, 100], method=qn.Adaptive(20), **options)
    assert torch.allclose(found.examples["log_value"].float(), norms.log_value.cpu())
    assert [float(mean) for mean in found.z.values()] == pytest.approx(norms.value.mean(1).tolist())
    assert found.flagged == norms.flagged.any(0).sum()

    # The worst input lowers the true channel and raises the others, as far as the bounds allow.
    corner = (X + 0.18 * (1 - 2 * torch.eye(3)[Y, :, None, None])).clamp(0, 1)
    clean, worst = (nn.functional.cross_entropy(Colours()(x), Y).item() for x in (X, corner))
    robust = (Colours()(corner).argmax(1) == Y).double().mean().item()
    assert 0 < robust < 1
    assert found.robust_accuracy.value == robust
    assert found.clean_loss.value == pytest.approx(clean, rel=1e-4)
    assert found.adversarial_loss.value == pytest.approx(worst, rel=1e-4)


def test_accuracy_under_noise_has_its_exact_value():
    """The first score wins when uniform noise on [0.3, 0.7] exceeds 0.4."""
    x, y = torch.full((10, 1), 0.5), torch.ones(10)
    found = quick(lambda x: 5 * (x - 0.4), (x, y), eps=0.2, draws=400).random_accuracy
    assert found.sampling_error == pytest.approx(math.sqrt(0.75 * 0.25 / 4000), rel=0.1)
    assert found.value == pytest.approx(0.75, abs=3 * found.sampling_error)


def test_spatial_finds_a_transform_that_changes_the_answer():
    def left_or_right(images):
        return 9 * torch.stack([half.mean((1, 2, 3)) for half in images.chunk(2, dim=3)], dim=1)

    x = torch.zeros(2, 1, 8, 8)
    x[..., :4] = 1
    flips, stays = (
        quick(left_or_right, x, perturbation=qn.Spatial(flip=flip), budget=20) for flip in (0.5, 0)
    )
    assert (flips.robust_accuracy.value, stays.robust_accuracy.value) == (0, 1)
    assert flips.z[1].value < flips.z[100].value <= flips.adversarial_loss.value


def test_the_two_errors_are_kept_apart():
    count = 20_000
    errors = torch.full((count,), 2.0)
    found = mean_of(3 * torch.randn(count) + errors * torch.randn(count), errors)
    assert found.sampling_error * math.sqrt(count) == pytest.approx(2)
    assert found.dataset_error * math.sqrt(count) == pytest.approx(3, rel=0.03)
    assert mean_of(torch.ones(1)).dataset_error is None


@pytest.mark.parametrize("right", [40, 30])
def test_an_accuracys_error_is_wilsons(right):
    """His interval holds each p that is within its own standard error of the share seen."""
    p = torch.linspace(0, 1, 100_001)
    inside = p[(p - right / 40).square() <= p * (1 - p) / 40]
    error = share_of(torch.arange(40) < right).dataset_error
    assert error == pytest.approx(float(inside[-1] - inside[0]) / 2, abs=1e-4)


def test_accuracy_near_chance_names_the_likely_causes():
    with pytest.warns(qn.QNormWarning, match="0 of 9, near chance.*another order.*normalise"):
        found = quick(Colours(), (X, (Y + 1) % 3))
    assert "near chance" in found.warnings[0]


def test_sorted_order_is_refused_if_the_predictions_fit_another(tmp_path):
    save_images(tmp_path, [f"{COLOURS[n % 3]}/{n}.png" for n in range(12)])
    with pytest.raises(UsageError, match=r"sorted order.*4 of 12 are right.*--classes"):
        quick(Colours(), tmp_path, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert quick(Colours(), tmp_path, classes=COLOURS).clean_accuracy.value == 1


def test_a_long_run_warns_of_chance_before_it_starts():
    model, (x, y) = Colours(), tinted(300)
    with pytest.raises(qn.QNormWarning, match=r"In a first sample: .* near chance"):
        quick(model, (x, (y + 1) % 3))
    assert model.calls < 10


def test_a_warning_about_the_model_comes_once_and_is_kept():
    model = Colours()
    model.register_forward_pre_hook(lambda _, x: warn("It is odd.") if x[0].requires_grad else None)
    with pytest.warns(qn.QNormWarning, match="It is odd") as caught:
        found = quick(model, (X, Y), batch_size=3)
    assert found.warnings == [str(warning.message) for warning in caught]
    assert len(caught) == 1


def test_the_model_and_the_global_generator_are_left_alone():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), Colours())
    state = torch.get_rng_state()
    quick(model, (X, Y))
    assert model.training
    assert model[0].num_batches_tracked == 0
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("at_once", [True, False])
def test_an_error_keeps_its_notes(at_once):
    def model(x):
        if x.requires_grad or at_once:
            error = ValueError("no good")
            error.add_note("Try this.")
            raise error
        return Colours()(x)

    with pytest.raises(UsageError, match=r"no good.*\nTry this\."):
        quick(model, (X, Y))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"eps": 0.1, "perturbation": qn.Spatial()}, "not both"),
        ({"eps": -1}, "eps must be"),
        ({"q": [0]}, "q must be a positive number"),
        ({"budget": 2}, "budget must be"),
        ({"attack_budget": 2}, "^attack_budget must be"),
        ({"batch_size": 0}, "^batch_size must be"),
        ({"limit": 0}, "limit must be"),
        ({"classes": ["a", "b"]}, "3 classes, but there are 2 class names"),
        ({"labels": "labels.csv"}, "needs a folder of images"),
        ({"data": "no/such/folder"}, "there is no no/such/folder"),
        ({"data": (4 * X - 2, Y)}, "outside bounds"),
        ({"model": nn.Linear(5, 3)}, r"failed on inputs of shape \(9, 3, 4, 4\)"),
        ({"model": lambda x: Colours()(x).detach()}, "nor does --spatial"),
    ],
)
def test_a_bad_argument_is_refused_before_the_folder_is_made(tmp_path, change, cause):
    with pytest.raises(UsageError, match=cause):
        quick(**{"model": Colours(), "data": (X, Y), "out": tmp_path / "run"} | change)
    assert not (tmp_path / "run").exists()
