"""The operators in torch.ops.qnorm_cuda. Importing this package registers them all."""

from . import (
    added,
    anneal,
    attack,
    ball,
    box,
    cross_entropy,
    hmc,
    margin,
    normal,
    qnorm,
    tilt,
    walk,
    warp,
    worst,
)
from .operator import OPERATORS, Backend

__all__ = [
    "OPERATORS",
    "Backend",
    "added",
    "anneal",
    "attack",
    "ball",
    "box",
    "cross_entropy",
    "hmc",
    "margin",
    "normal",
    "qnorm",
    "tilt",
    "walk",
    "warp",
    "worst",
]
