"""Robustness between the average and the worst case: Z_q = E[loss^q]^(1/q).

The names below are the public interface. The subpackages are private.
"""

__version__ = "0.1.0"

from .estimators.adaptive import Adaptive
from .estimators.attack import pgd
from .estimators.estimate import Estimate
from .estimators.loss import QNormLoss
from .estimators.monte_carlo import MonteCarlo, mc
from .estimators.path_sampling import ps_hmc, ps_mh
from .estimators.published import Paper
from .messages import QNormWarning
from .perturbations.affine import affine_warp
from .perturbations.spatial import Spatial
from .perturbations.transform import Transform
from .workflows.evaluation.evaluate import evaluate
from .workflows.evaluation.results import Evaluation

__all__ = [
    "Adaptive",
    "Estimate",
    "Evaluation",
    "MonteCarlo",
    "Paper",
    "QNormLoss",
    "QNormWarning",
    "Spatial",
    "Transform",
    "affine_warp",
    "evaluate",
    "mc",
    "pgd",
    "ps_hmc",
    "ps_mh",
]
