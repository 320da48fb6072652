"""The operators in torch.ops.qnorm_cuda. Importing this package registers them all."""

from . import box, cross_entropy, hmc, qnorm, worst
from .operator import OPERATORS, Backend

__all__ = ["OPERATORS", "Backend", "box", "cross_entropy", "hmc", "qnorm", "worst"]
