"""The paper's algorithms as one would first write them in torch, for a model in eval mode.

Each follows the paper's pseudocode: a chain evaluates the model wherever that needs a value.
"""

import math

import torch
from torch.nn.functional import cross_entropy

from ..torchvision_loop import one_by_one
from .eager_kernels import reflect

SIGMA = 0.1


def log_loss(model, x, y):
    return (cross_entropy(model(x), y, reduction="none") + 1e-10).log()


def gradient_of(model, x, y):
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        return torch.autograd.grad(log_loss(model, x, y).sum(), x)[0]


def corners(x, eps):
    return (x - eps).clamp(0, 1), (x + eps).clamp(0, 1)


def choose(accept, proposed, current):
    return proposed.where(accept.view(-1, *[1] * (proposed.dim() - 1)), current)


@torch.no_grad()
def mc(model, x, y, q, eps, m):
    lower, upper = corners(x, eps)
    found = [log_loss(model, lower.lerp(upper, torch.rand_like(x)), y) for _ in range(m)]
    return (((q * torch.stack(found)).logsumexp(0) - math.log(m)) / q).exp()


@torch.no_grad()
def pgd(model, x, y, eps, steps):
    lower, upper = corners(x, eps)
    point = lower.lerp(upper, torch.rand_like(x))
    for _ in range(steps):
        point = (point + 2.5 * eps / steps * gradient_of(model, point, y).sign()).clamp(
            lower, upper
        )
    return log_loss(model, point, y).exp()


@torch.no_grad()
def hmc_path(model, x, y, q, eps, m, steps, rho):
    """The chain's m recorded points and their log-losses."""
    lower, upper = corners(x, eps)
    point, step_size = lower.lerp(upper, torch.rand_like(x)), rho * SIGMA**2 / steps
    points, log_losses = [], []

    def energy(log_loss, momentum, temperature):
        return momentum.square().flatten(1).sum(1) / (2 * SIGMA**2) - temperature * log_loss

    for temperature in torch.linspace(0, q, m).tolist():
        points.append(point)
        log_losses.append(log_loss(model, point, y))
        if len(points) == m:
            break
        moved, momentum = point, SIGMA * torch.randn_like(x)
        before = energy(log_losses[-1], momentum, temperature)
        momentum = momentum + step_size * temperature / 2 * gradient_of(model, moved, y)
        for step in range(steps):
            moved = moved + step_size / SIGMA**2 * momentum
            moved, momentum = reflect(moved, momentum, lower, upper)
            impulse = step_size * temperature / (2 if step == steps - 1 else 1)
            momentum = momentum + impulse * gradient_of(model, moved, y)
        after = energy(log_loss(model, moved, y), momentum, temperature)
        point = choose(torch.rand_like(after).log() < before - after, moved, point)
    return torch.stack(points), torch.stack(log_losses)


def ps_hmc(model, x, y, q, eps, m, steps, rho):
    return hmc_path(model, x, y, q, eps, m, steps, rho)[1].mean(0).exp()


@torch.no_grad()
def ps_mh(model, x, y, q, m, steps):
    pad = [math.ceil(side / 8) for side in x.shape[2:]]

    def log_loss_at(cube):
        return log_loss(model, one_by_one(x, cube[:, None], pad)[:, 0], y)

    cube = x.new_empty(len(x), 5).uniform_()
    found = [current := log_loss_at(cube)]
    for temperature in torch.linspace(0, q, m)[:-1].tolist():
        for _ in range(steps):
            moved = cube + cube.new_tensor([10, 10, 0.25, 0.25, 0.25]) * torch.randn_like(cube)
            moved = (moved - 2 * (moved / 2).round()).abs().clamp_max(1 - 1e-6)
            proposed = log_loss_at(moved)
            accept = torch.rand_like(current).log() < temperature * (proposed - current)
            cube, current = choose(accept, moved, cube), choose(accept, proposed, current)
        found.append(current)
    return torch.stack(found).mean(0).exp()


def training_loss(model, x, y, q, eps, m, steps, rho):
    """Leaves the model in train mode."""
    points, _ = hmc_path(model.eval(), x, y, q, eps, m, steps, rho)
    log_losses = log_loss(model.train(), points.flatten(0, 1), y.repeat(m))
    return log_losses.view(m, -1).mean(0).exp()
