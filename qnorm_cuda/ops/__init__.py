"""The operators in torch.ops.qnorm_cuda. Importing this package registers them all."""

from . import added, anneal, ball, box, cross_entropy, hmc, normal, qnorm, tilt, walk, warp, worst
from .operator import OPERATORS, Backend

__all__ = [
    "OPERATORS",
    "Backend",
    "added",
    "anneal",
    "ball",
    "box",
    "cross_entropy",
    "hmc",
    "normal",
    "qnorm",
    "tilt",
    "walk",
    "warp",
    "worst",
]
