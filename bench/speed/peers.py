"""The best outside code for a kernel's work.

Each takes the kernel's arguments by name, and returns the work to time. That returns its results
as the kernel would name them.
"""

from importlib.util import find_spec

import torch
from torch.nn.functional import affine_grid, cross_entropy, grid_sample

from ..torchvision_loop import one_by_one

EPS = 0.3
# Those of the `bench` extra. The closing table names any that it had to leave out.
MISSING = [name for name in ("Foolbox", "kornia") if not find_spec(name.lower())]


def installed(peers: dict) -> dict:
    return {name: peer for name, peer in peers.items() if name not in MISSING}


def foolbox_step(position, gradient, lower, upper, stride, **_):
    """The lines that LinfPGD runs between two gradients."""
    import eagerpy
    import foolbox

    attack = foolbox.attacks.LinfPGD()
    clean = torch.where(lower > 0, lower + EPS, upper - EPS)[:, None]
    x, x0, gradients = eagerpy.astensors(position, clean, gradient)
    stepsize = float(stride[0, 0])

    def work():
        moved = x + stepsize * attack.normalize(gradients, x=x, bounds=(0, 1))
        return {"position": attack.project(moved, x0, EPS).clip(0, 1).raw}

    return work


def logsumexp(log_loss, q, **_):
    q = q.float()
    return lambda: {"log_value": (q[:, None] * log_loss[:, None]).logsumexp(-1) / q}


def autograd_cross_entropy(logits, labels, **_):
    leaf = logits.detach().requires_grad_()

    def work():
        log_loss = cross_entropy(leaf, labels, reduction="none").log()
        return {"log_loss": log_loss, "gradient": torch.autograd.grad(log_loss.sum(), leaf)[0]}

    return work


def grid_sample_alone(images, theta, **_):
    """With its grid made beforehand."""
    grid = affine_grid(theta[:, 0], images.shape, align_corners=False)
    return lambda: {"warped": grid_sample(images, grid, align_corners=False)}


def kornia_warp(images, theta, **_):
    """It takes matrices from source pixels to the result's, which are made beforehand."""
    from kornia.geometry.transform import warp_affine

    side = images.shape[-1]
    to_unit = theta.new_tensor([[2, 0, 1 - side], [0, 2, 1 - side], [0, 0, side]]).double() / side
    square = torch.cat([theta[:, 0], to_unit[2:].expand(len(theta), 1, 3)], dim=1)
    matrix = (to_unit.inverse() @ square.inverse() @ to_unit)[:, :2].float()
    return lambda: {"warped": warp_affine(images, matrix, (side, side))}


def torchvision_loop(images, cube, pad_height, pad_width, **_):
    return lambda: {"warped": one_by_one(images, cube, [pad_height, pad_width])}


PEERS = {
    "pgd_step": installed({"Foolbox": foolbox_step}),
    "qnorm_accumulate": {"logsumexp": logsumexp},
    "log_cross_entropy": {"cross_entropy": autograd_cross_entropy},
    "affine_warp": installed({"grid_sample": grid_sample_alone, "kornia": kornia_warp}),
    "spatial_warp": {"torchvision": torchvision_loop},
}
