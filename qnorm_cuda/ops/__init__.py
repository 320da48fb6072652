"""The operators in torch.ops.qnorm_cuda. Importing this package registers them all."""

from . import anneal, box, cross_entropy, hmc, qnorm, tilt, walk, warp, worst
from .operator import OPERATORS, Backend

__all__ = [
    "OPERATORS",
    "Backend",
    "anneal",
    "box",
    "cross_entropy",
    "hmc",
    "qnorm",
    "tilt",
    "walk",
    "warp",
    "worst",
]
