"""The warps against torchvision and torch."""

import itertools
import math

import pytest
import torch

import qnorm_cuda as qn
from bench.torchvision_loop import one_by_one
from qnorm_cuda.ops.selfcheck import compare_with_twin, example_arguments
from qnorm_cuda.ops.warp import affine_warp, spatial_warp

RANGES = (0.5, 0.9, 1.1, -10, 10)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 32, 32), torch.float32),
        ((1, 24, 56), torch.float32),
        ((5, 9, 7), torch.float32),
        ((1, 224, 224), torch.float32),
        ((2, 40, 24), torch.float64),
    ],
)
def test_the_fused_transform_equals_torchvisions_steps(runner, shape, dtype):
    images, cube = torch.rand(2, *shape, dtype=dtype), torch.rand(2, 4, 5, dtype=torch.float64)
    cube[:, :, 0] = torch.tensor([0.1, 0.9, 0.1, 0.9])
    pad = [math.ceil(side / 8) for side in shape[1:]]
    arguments = [t.to(runner.device) for t in (images, cube, cube.new_tensor(RANGES))]
    warped = arguments[0].new_empty(2, 4, *shape)
    spatial_warp(runner.backend, warped, *arguments, *pad)
    differs = (warped.cpu() - one_by_one(images, cube, pad)).abs() > 1e-5
    assert differs.float().mean() < 0.005


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize(
    ("nearest", "padding", "aligned"), list(itertools.product((0, 1), (0, 1, 2), (0, 1)))
)
@pytest.mark.parametrize("sizes", [{}, {"H": 1, "W": 3, "Y": 5, "X": 1}])
def test_the_affine_warp_equals_grid_sample(kernels, nearest, padding, aligned, sizes):
    options = {"nearest": nearest, "padding": padding, "align_corners": aligned} | sizes
    for dtype in (torch.float32, torch.float64):
        warped, images, theta, *rest = example_arguments(affine_warp, dtype, **options)
        compare_with_twin(affine_warp, [warped, images, 2.5 * theta, *rest], kernels.device)


@pytest.mark.parametrize("operator", [affine_warp, spatial_warp], ids=["affine", "spatial"])
@pytest.mark.parametrize("wild", [math.nan, math.inf, -1e30])
def test_wild_parameters_read_nothing_outside_the_image(kernels, operator, wild):
    for padding in range(3):
        warped, images, parameters, *rest = (
            a.to(kernels.device) if isinstance(a, torch.Tensor) else a
            for a in example_arguments(operator, torch.float32, padding=padding)
        )
        parameters.flatten()[::4] = wild
        operator("native", warped, images, parameters, *rest)
        assert (warped.nan_to_num(0).abs() <= 1.0001).all()


def test_the_public_affine_warp(device):
    images, theta = torch.rand(4, 3, 10, 12, device=device), torch.randn(4, 2, 3)
    grid = torch.nn.functional.affine_grid(theta.to(device), [4, 3, 6, 7], align_corners=False)
    expected = torch.nn.functional.grid_sample(
        images, grid, padding_mode="border", align_corners=False
    )
    strided = images.to(memory_format=torch.channels_last)
    found = qn.affine_warp(strided, theta, size=(6, 7), padding_mode="border")
    torch.testing.assert_close(found, expected)
    assert qn.affine_warp(images.half(), theta).dtype == torch.float16
    with pytest.raises(ValueError, match=r"theta must have shape \(4, 2, 3\)"):
        qn.affine_warp(images, theta[:2])
    with pytest.raises(ValueError, match="padding_mode must be one of"):
        qn.affine_warp(images, theta, padding_mode="reflect")
    with pytest.raises(ValueError, match="no gradient"):
        qn.affine_warp(images.requires_grad_(), theta)
