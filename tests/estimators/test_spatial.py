"""ps_mh and mc under Spatial and under users' own transforms."""

import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision.transforms import functional

import qnorm_cuda as qn
from bench.counting import PassCounter
from bench.enumeration import log_z, loss_table
from qnorm_cuda.methods.proposals import Patches

from ..models import small_cnn, small_problem
from .checks import assert_unbiased

pytestmark = pytest.mark.filterwarnings("ignore:ps_mh.*(rising|disagree)")

PEAKS = torch.tensor([[0.2, 0.8, 0.3], [0.9, 0.1, 0.97]], dtype=torch.float64)


def two_peaks(outputs, y):
    """A loss with a broad low peak and a narrow high one, in the first three outputs."""
    distances = (outputs[:, None, :3] - PEAKS.to(outputs)).square().sum(-1)
    return 0.05 + (-distances[:, 0] / 0.08).exp() + 2 * (-distances[:, 1] / 0.02).exp()


def exact_two_peaks(q):
    grid = torch.cartesian_prod(*[(torch.arange(150, dtype=torch.float64) + 0.5) / 150] * 3)
    return ((q * two_peaks(grid, None).log()).logsumexp(0) - math.log(len(grid))) / q


def on_two_peaks(estimator, q, copies, device="cpu", **options):
    x = torch.zeros(copies, 3, device=device)
    settings = {"perturbation": qn.Transform(lambda x, p: p, 3), "loss": two_peaks, "seed": 0}
    return estimator(lambda x: x, x, x[:, 0], q, batch_size=100 * copies, **settings, **options)


@pytest.mark.parametrize("q", [0.5, 1, 10, 100, 1000])
def test_the_default_finds_the_exact_value(device, q):
    found, exact = on_two_peaks(qn.ps_mh, q, 40, device), exact_two_peaks(q)
    error = (found.log_value - exact).abs().mean()
    assert error < 0.01
    assert error < (on_two_peaks(qn.mc, q, 40, device).log_value - exact).abs().mean()
    assert (found.lower_bound(0.95).log() > exact).float().mean() <= 0.05
    assert found.flagged.float().mean() < 0.1
    assert (found.worst_transform["parameters"].cpu() - PEAKS[1]).abs().mean() < 0.05


def weight_errors():
    found = on_two_peaks(qn.ps_mh, 6, 2000, method=qn.Adaptive(200))
    return (6 * (found.log_value - exact_two_peaks(6))).expm1()


def test_the_weights_are_unbiased():
    errors = weight_errors()
    assert_unbiased(errors)
    assert errors.std() / len(errors) ** 0.5 < 0.03, "the test must be able to see a bias"


def test_patches_that_overlook_the_cubes_faces_are_biased(monkeypatch):
    make = Patches.__init__

    def uncut(self, centres, half_widths, shares):
        make(self, centres, half_widths, shares)
        self.heights = shares / (2 * half_widths).expand_as(centres).prod(-1)

    monkeypatch.setattr(Patches, "__init__", uncut)
    with pytest.raises(AssertionError):
        assert_unbiased(weight_errors())


def test_the_published_schedule_converges_where_the_chain_mixes():
    found = on_two_peaks(qn.ps_mh, 1, 100, method=qn.Paper(m=200, L=20))
    assert_unbiased(found.log_value - exact_two_peaks(1), slack=0.003)  # its ends weigh too much
    assert found.passes == 1 + (1 + 199 * 20) / 2


def test_against_enumeration_on_a_small_network():
    model = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(64, 3)).requires_grad_(False)
    model[2].weight.mul_(12)
    x, y = (
        torch.rand(1, 1, 8, 8).repeat_interleave(4, 2).repeat_interleave(4, 3),
        torch.zeros(1).long(),
    )
    tables, powers = loss_table(model, x[0], y[0], angles=40)[None], [1, 10, 100, 1000]
    exact = torch.stack([log_z(tables, q) for q in powers])
    x, y = x.expand(12, -1, -1, -1), y.expand(12)
    assert (qn.ps_mh(model, x, y, powers).log_value - exact).abs().mean(1).max() < 0.05
    assert_unbiased(qn.mc(model, x, y, 1, perturbation=qn.Spatial()).log_value - exact[0], 1e-3)


@given(
    budget=st.integers(5, 1200), q=st.sampled_from([1, 4, 100, math.inf]), size=st.integers(1, 7)
)
def test_the_budget_is_never_exceeded(budget, q, size):
    counted, x = PassCounter(nn.Linear(size, 3)), torch.rand(2, size)
    perturbation = qn.Transform(lambda x, p: x * p, size)
    found = qn.ps_mh(
        counted, x, torch.zeros(2), q, perturbation=perturbation, method=qn.Adaptive(budget)
    )
    assert 0.75 * budget <= counted.passes / 2 == found.passes <= budget
    assert found.log_value.isfinite().all()


def test_a_sequence_of_q_shares_work():
    together = on_two_peaks(qn.ps_mh, [100, 1, 10], 8)
    assert together.passes < 2500
    exact = torch.stack([exact_two_peaks(q) for q in together.q])
    assert (together.log_value - exact[:, None]).abs().mean() < 0.01


def test_too_small_a_budget_is_flagged():
    with pytest.warns(qn.QNormWarning, match=r"Adaptive\(budget=200\)"):
        found = on_two_peaks(qn.ps_mh, 1000, 100, method=qn.Adaptive(40))
    assert found.flagged.any()


@pytest.mark.parametrize("estimator", [qn.ps_mh, qn.mc])
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 24, 56)])
def test_the_worst_transform_remakes_the_worst_input(estimator, shape):
    x = torch.rand(3, *shape, dtype=torch.float64)
    model = small_cnn(shape[0]).double().eval()
    found = estimator(model, x, torch.zeros(3), 100, perturbation=qn.Spatial(rotation=(5, 30)))
    for image, worst, *values in zip(
        x, found.worst_input, *found.worst_transform.values(), strict=True
    ):
        flip, scale, degrees, right, down = (value.item() for value in values)
        assert 5 <= degrees <= 30
        moved = functional.pad(image, [shape[2] // 8, shape[1] // 8], padding_mode="reflect")
        moved = functional.hflip(moved) if flip else moved
        size = [int(scale * side) for side in moved.shape[1:]]
        moved = functional.rotate(functional.resize(moved, size, antialias=False), degrees)
        top, left = (size[0] - shape[1]) / 2 - down, (size[1] - shape[2]) / 2 - right
        remade = functional.crop(moved, int(top), int(left), *shape[1:])
        assert ((remade - worst).abs() > 1e-9).float().mean() < 0.005
    assert "degrees" in str(found)


@pytest.mark.parametrize("size", [(32, 32), (224, 224), (48, 160)])
def test_a_shift_is_the_same_share_of_any_image(size):
    x = torch.zeros(1, 1, *size)
    x[..., size[0] // 2, size[1] // 2] = 1

    def corner(images):
        return images.flatten(1).argmax(1).float()[:, None]

    only_shifts = qn.Spatial(flip=0, rotation=0, scale=0, shift=1 / 16)
    found = qn.ps_mh(
        corner, x, torch.zeros(1), math.inf, perturbation=only_shifts, loss=lambda o, y: o
    )
    assert found.worst_transform["pixels_down"].item() == size[0] / 16
    assert found.worst_transform["pixels_right"].item() == size[1] / 16
    assert found.worst_input[0, 0, size[0] * 9 // 16, size[1] * 9 // 16] == 1


def test_with_no_ranges_the_loss_is_the_clean_one():
    still = qn.Spatial(flip=0, rotation=0, scale=0, shift=0)
    found = qn.ps_mh(*small_problem(), [1, 100], perturbation=still, method=qn.Adaptive(100))
    torch.testing.assert_close(found.value, found.clean_loss.expand(2, -1))
    assert not found.flagged.any()


@pytest.mark.parametrize("estimator", [qn.ps_mh, qn.mc])
def test_jpeg_quality_through_a_model_in_numpy(estimator):
    def jpeg(images, parameters):
        decoded = []
        for image, (quality,) in zip(images, parameters.tolist(), strict=True):
            functional.to_pil_image(image).save(
                file := io.BytesIO(), "JPEG", quality=5 + int(90 * quality)
            )
            decoded.append(functional.to_tensor(Image.open(file)))
        return torch.stack(decoded)

    x = torch.rand(1, 1, 16, 16)

    def damage(images):
        return torch.tensor(np.abs(images.numpy() - x.numpy()).mean((1, 2, 3)) * 10)

    found = estimator(damage, x, torch.zeros(1), 10, perturbation=qn.Transform(jpeg, 1))
    every = damage(jpeg(x.expand(90, -1, -1, -1), (torch.arange(90)[:, None] + 0.5) / 90))
    exact = nn.functional.softplus(every).pow(10).mean().log() / 10
    assert abs(found.log_value - exact) < 4 * found.stderr + 1e-3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: qn.ps_hmc(*p, 1, perturbation=qn.Spatial()), "use ps_mh"),
        (lambda p: qn.pgd(*p, perturbation=qn.Spatial()), "use ps_mh"),
        (lambda p: qn.ps_mh(*p, 1, eps=0.1), "use ps_hmc"),
        (lambda p: qn.ps_mh(*p, 1, perturbation=0.1), "eps= to ps_hmc"),
        (lambda p: qn.ps_mh(*p, 1, perturbation=torch.add), r"Transform\(function, dimensions\)"),
        (lambda p: qn.ps_mh(*p, 1, method=qn.Paper(rho=0.1)), "rho and sigma belong to ps_hmc"),
        (lambda p: qn.mc(*p, 1, eps=0.1, perturbation=qn.Spatial()), "not both"),
        (lambda p: qn.ps_mh(p[0], p[1][:, 0], p[2], 1), r"\(B, C, H, W\), got \(4, 8, 8\)"),
        (lambda p: qn.ps_mh(*p, 1, perturbation=qn.Transform(lambda x, p: x[0], 1)), "shaped like"),
        (lambda p: qn.ps_mh(*p, 1, perturbation=qn.Transform(lambda x, p: x.byte(), 1)), "uint8"),
        (lambda p: qn.Transform(torch.add, 0), "dimensions must"),
        (lambda p: qn.Spatial(scale=(0.7, 1)), r"less than a whole crop.*0\.8 or more"),
        (lambda p: qn.Spatial(shift=4), "shift must be a share"),
        (lambda p: qn.Spatial(flip=True), "use 0.5"),
        (lambda p: qn.Spatial(rotation=(10, -10)), "rotation must be"),
        (lambda p: qn.Spatial(scale="big"), "scale must be"),
    ],
)
def test_a_wrong_call_names_the_right_one(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(small_problem())
