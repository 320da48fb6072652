"""A slow, plain search over every rival class that shares no code with the package.

It fits one tilt for each class, refits the two best on the loss, and importance-samples each. The
accuracy benchmark takes it as a second opinion on how high Z_q is.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus


def draw(a: Tensor) -> tuple[Tensor, Tensor]:
    """u in [-1, 1] with density proportional to exp(a u), and its log-density over the uniform."""
    rate = a.abs().clamp_min(1e-4)
    shrink = (-2 * rate).expm1()
    depth = (-(torch.rand_like(a) * shrink).log1p() / rate).clamp(0, 2)
    return torch.where(a < 0, depth - 1, 1 - depth), (
        (-2 * rate / shrink).log() - rate * depth
    ).sum(-1)


def search_all_classes(model: nn.Module, x: Tensor, y: Tensor, q: float, eps: float) -> Tensor:
    """log Z_q of each example, in about 620 passes for ten classes."""
    lower, upper = ((x + side).clamp(0, 1).flatten(1)[:, None] for side in (-eps, eps))
    classes = torch.arange(model(x[:1]).shape[1]).expand(len(x), -1)
    rivals = classes[classes != y[:, None]].view(len(x), -1)

    def log_loss(u: Tensor, aimed: bool) -> Tensor:
        images = torch.lerp(lower, upper, (u + 1) / 2).view(-1, *x.shape[1:])
        logits = model(images).view(*u.shape[:2], -1).double()
        margins = logits.take_along_dim(rivals[:, None], 2) - logits.take_along_dim(
            y[:, None, None], 2
        )
        return softplus(margins.diagonal(dim1=1, dim2=2) if aimed else margins.logsumexp(2)).log()

    def fit(a: Tensor, steps: range, aimed: bool) -> tuple[Tensor, Tensor]:
        scores = []
        for step in steps:
            u, log_density = draw(a)
            objective = log_loss(u.requires_grad_(), aimed)
            change = q * torch.autograd.grad(objective.sum(), u)[0] - a
            rms = [v.square().mean(-1, keepdim=True).sqrt() for v in (a, change)]
            a = a + ((1 + rms[0]) / rms[1]).clamp_max(0.5 / (1 + step / 6)) * change
            scores.append(objective.detach() - log_density / q)
        return a, torch.stack(scores[-10:]).mean(0)

    a, scores = fit(torch.zeros(*rivals.shape, lower.shape[-1]), range(40), aimed=True)
    leaders = scores.argsort(dim=1, descending=True)[:, :2, None]
    a, _ = fit(a.take_along_dim(leaders, 1), range(20, 70), aimed=False)
    with torch.no_grad():
        draws = (draw(a) for _ in range(160))
        log_weights = torch.stack([q * log_loss(u, False) - density for u, density in draws])
    return (log_weights.logsumexp(0).amax(1) - math.log(len(log_weights))).float() / q
