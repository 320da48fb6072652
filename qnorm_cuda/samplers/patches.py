"""A frozen mixture of uniform patches of the unit cube: the proposal for the scored draws."""

import torch
from torch import Tensor


class Patches:
    """Boxes around (B, M, P) centres, cut to the cube, with (B, M) shares that sum to 1."""

    def __init__(self, centres: Tensor, half_widths: Tensor, shares: Tensor) -> None:
        self.lower = (centres - half_widths).clamp_min(0)
        self.upper = (centres + half_widths).clamp_max(1)
        self.log_heights = shares.log() - (self.upper - self.lower).log().sum(-1)
        self.edges = shares.cumsum(1)[:, :-1].contiguous()

    def draw(self, uniform: Tensor) -> Tensor:
        """From (B, K, 1 + P) uniforms, of which the first picks the patch."""
        patch = torch.searchsorted(self.edges, uniform[..., 0].contiguous())[..., None]
        fractions = uniform[..., 1:]
        lower, upper = (
            side.gather(1, patch.expand_as(fractions)) for side in (self.lower, self.upper)
        )
        return torch.lerp(lower, upper, fractions)

    def log_density(self, cube: Tensor) -> Tensor:
        points = cube[:, :, None]
        inside = ((points >= self.lower[:, None]) & (points <= self.upper[:, None])).all(-1)
        return self.log_heights[:, None].where(inside, -torch.inf).logsumexp(-1)
