"""Robustness between the average and the worst case: Z_q = E[loss^q]^(1/q).

The names in `__all__` are the public interface. The subpackages are private.
"""

__version__ = "0.1.0"

import importlib
from typing import TYPE_CHECKING, Any

from . import pickles
from .api.estimate import Estimate
from .api.estimators import mc, pgd, ps_hmc, ps_mh
from .api.loss import QNormLoss
from .api.risks import attack, cvar, failure_probability, min_distance
from .messages import QNormWarning
from .methods.adaptive import Adaptive
from .methods.monte_carlo import MonteCarlo
from .methods.paper import Paper
from .model.shortcuts import Graphs
from .perturbations.affine import affine_warp
from .perturbations.gaussian import Gaussian
from .perturbations.l2 import L2Ball
from .perturbations.linf import LinfBall
from .perturbations.spatial import Spatial
from .perturbations.transform import Transform

if TYPE_CHECKING:
    from .workflows.evaluation.comparison import Comparison
    from .workflows.evaluation.evaluate import evaluate
    from .workflows.evaluation.evaluation import Evaluation
    from .workflows.evaluation.loading import compare, load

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
    "min_distance",
    "pgd",
    "ps_hmc",
    "ps_mh",
]

# Loaded on first use, so that the estimators need only `api/` and below. `Mean` and `Risk` are
# private, like `Graphs`, and are here because stored pickles name them.
_ON_USE = {
    "Comparison": "comparison",
    "Evaluation": "evaluation",
    "Mean": "evaluation",
    "Risk": "evaluation",
    "compare": "loading",
    "evaluate": "evaluate",
    "load": "loading",
}

pickles.settle(Adaptive, MonteCarlo, Paper, Estimate, Graphs, QNormLoss)
pickles.settle(Gaussian, L2Ball, LinfBall, Spatial, Transform)


def __getattr__(name: str) -> Any:
    if name not in _ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(
        importlib.import_module(f".workflows.evaluation.{_ON_USE[name]}", __name__), name
    )


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
