"""Robustness between the average and the worst case: Z_q = E[loss^q]^(1/q).

The names in `__all__` are the public interface. The subpackages are private.
"""

__version__ = "0.1.0"

from . import pickles
from .api import (
    Adaptive,
    Estimate,
    Gaussian,
    Graphs,
    L2Ball,
    LinfBall,
    MonteCarlo,
    Paper,
    QNormLoss,
    Spatial,
    Transform,
    affine_warp,
    attack,
    cvar,
    failure_probability,
    mc,
    pgd,
    ps_hmc,
    ps_mh,
)
from .messages import QNormWarning
from .workflows.evaluation.comparison import Comparison
from .workflows.evaluation.evaluate import evaluate
from .workflows.evaluation.evaluation import Evaluation
from .workflows.evaluation.loading import compare, load
from .workflows.evaluation.risks import Risk
from .workflows.evaluation.summary import Mean

__all__ = [
    "Adaptive",
    "Comparison",
    "Estimate",
    "Evaluation",
    "Gaussian",
    "L2Ball",
    "LinfBall",
    "MonteCarlo",
    "Paper",
    "QNormLoss",
    "QNormWarning",
    "Spatial",
    "Transform",
    "affine_warp",
    "attack",
    "compare",
    "cvar",
    "evaluate",
    "failure_probability",
    "load",
    "mc",
    "pgd",
    "ps_hmc",
    "ps_mh",
]

# `Graphs`, `Mean` and `Risk` are private, but are parts of public objects.
pickles.settle(
    *(
        Adaptive,
        Comparison,
        Estimate,
        Evaluation,
        Gaussian,
        Graphs,
        L2Ball,
        LinfBall,
        Mean,
        MonteCarlo,
        Paper,
        QNormLoss,
        Risk,
        Spatial,
        Transform,
    )
)
