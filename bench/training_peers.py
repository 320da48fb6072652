"""Other people's cheap adversarial training, in plain torch, as objectives for our `Trainer`."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

INSIDE = 1e-6  # of the pixel range, since a network's own clamp has no gradient at its limits


def ascended(
    model: nn.Module, x: Tensor, y: Tensor, noise: Tensor, eps: float, *steps: float
) -> Tensor:
    """Signed steps of these shares of eps, from x + eps · noise, in eval mode."""
    lower, upper = ((x + side).clamp(INSIDE, 1 - INSIDE) for side in (-eps, eps))
    point = (x + eps * noise).clamp(lower, upper)
    model.eval()
    for step in steps:
        loss = cross_entropy(model(point.requires_grad_()), y, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, point)
        point = (point.detach() + step * eps * gradient.sign()).clamp(lower, upper)
    model.train()
    return point


class FromRandomStart(nn.Module):
    """PGD (Madry et al., 2018), or with one step of 1.25, FGSM as in Wong et al. (2020)."""

    def __init__(self, *steps: float) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, model: nn.Module, x: Tensor, y: Tensor, *, eps: float, **_: Tensor) -> Tensor:
        point = ascended(model, x, y, 2 * torch.rand_like(x) - 1, eps, *self.steps)
        return cross_entropy(model(point), y, reduction="none")


class Atta(nn.Module):
    """One step of eps / 2 from the last epoch's perturbation (Zheng et al., 2020).

    The perturbation follows its image through flips and crops, and grows with a rising eps.
    """

    def __init__(self, examples: int, size: int) -> None:
        super().__init__()
        self.kept = torch.empty(examples, size).uniform_(-1, 1)

    def forward(
        self,
        model: nn.Module,
        x: Tensor,
        y: Tensor,
        *,
        index: Tensor,
        eps: float,
        source: Tensor | None = None,
    ) -> Tensor:
        self.kept = self.kept.to(x)
        unmoved = torch.arange(x[0].numel(), device=x.device).expand(len(x), -1)
        places = index[:, None], unmoved if source is None else source.flatten(1)
        point = ascended(model, x, y, self.kept[places].view_as(x), eps, 0.5)
        self.kept[places] = (point - x).flatten(1) / eps
        return cross_entropy(model(point), y, reduction="none")
