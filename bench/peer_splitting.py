"""Adaptive multilevel splitting in an ℓ∞ ball, after Webb et al. (ICLR 2019), in plain torch."""

import math

import torch
from torch import Tensor, nn

KEPT = 0.1  # the share of the particles that passes each level, as in the paper
TARGET_ACCEPTANCE = 0.234


@torch.no_grad()
def splitting(
    model: nn.Module, x: Tensor, y: int, eps: float, particles: int, moves: int, most_calls: float
) -> tuple[float, int]:
    """One example's chance of a wrong class, and the model calls. It gives 0 if those run out."""
    lower, upper = (x - eps).clamp(0, 1), (x + eps).clamp(0, 1)

    def lead(inputs: Tensor) -> Tensor:
        logits = model(inputs)
        return logits.index_fill(1, torch.tensor([y]), -math.inf).amax(1) - logits[:, y]

    crowd = torch.lerp(lower, upper, torch.rand(particles, *x.shape))
    score, chance, calls, width = lead(crowd), 1.0, particles, 0.5
    while (level := float(score.quantile(1 - KEPT))) < 0:
        passed = (score >= level).nonzero()[:, 0]
        chance, calls = chance * len(passed) / particles, calls + particles * moves
        if calls > most_calls:
            return 0.0, calls - particles * moves
        copied = passed[torch.randint(len(passed), (particles,))]
        crowd, score = crowd[copied], score[copied]
        for _ in range(moves):
            # Reflected at the walls: in many dimensions nearly every plain step would leave them.
            tried = crowd + width * (upper - lower) * (2 * torch.rand_like(crowd) - 1)
            tried = torch.minimum(tried, 2 * upper - tried).maximum(2 * lower - tried)
            stays = (found := lead(tried)) >= level
            crowd[stays], score[stays] = tried[stays], found[stays]
            width = min(1, width * math.exp(float(stays.float().mean()) - TARGET_ACCEPTANCE))
    return chance * float((score > 0).float().mean()), calls
