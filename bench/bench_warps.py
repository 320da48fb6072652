"""The fused warps against torchvision's loop and against affine_grid with grid_sample."""

import pytest
import torch
from torch.nn.functional import affine_grid, grid_sample

import qnorm_cuda as qn
from qnorm_cuda.ops.warp import spatial_warp

from .torchvision_loop import one_by_one

SHAPES = [(128, 3, 32, 32), (8, 3, 224, 224)]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def assert_nearly_all_equal(first, second):
    assert ((first - second).abs() > 1e-4).float().mean() < 0.005


@every_shape
@pytest.mark.parametrize("contender", ["fused", "torchvision"])
def test_spatial_warp(measure, device, shape, contender):
    images = torch.rand(shape, device=device)
    cube = torch.rand(len(images), 1, 5, dtype=torch.float64, device=device)
    ranges, pad = cube.new_tensor(qn.Spatial().ranges), [side // 8 for side in shape[2:]]

    def fused():
        warped = torch.empty_like(images)[:, None]
        spatial_warp("native", warped, images, cube, ranges, *pad)
        return warped

    steps = {"fused": fused, "torchvision": lambda: one_by_one(images, cube, pad)}
    assert_nearly_all_equal(*(step() for step in steps.values()))
    measure(f"spatial_warp {'×'.join(map(str, shape))}", contender, steps[contender])


@every_shape
@pytest.mark.parametrize("contender", ["fused", "grid_sample"])
def test_affine_warp(measure, device, shape, contender):
    images = torch.rand(shape, device=device)
    theta = (torch.eye(2, 3) + 0.1 * torch.randn(len(images), 2, 3)).to(device)
    steps = {
        "fused": lambda: qn.affine_warp(images, theta),
        "grid_sample": lambda: grid_sample(
            images, affine_grid(theta, shape, False), align_corners=False
        ),
    }
    assert_nearly_all_equal(*(step() for step in steps.values()))
    measure(f"affine_warp {'×'.join(map(str, shape))}", contender, steps[contender])
