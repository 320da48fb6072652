"""The public functions, and the few other names of the core that the layers above may use."""

import importlib
from typing import TYPE_CHECKING, Any

from ..methods.adaptive import LEAST_BUDGET, Adaptive
from ..methods.attack import LEAST_BUDGET as LEAST_ATTACK_BUDGET
from ..methods.monte_carlo import MonteCarlo
from ..methods.paper import Paper
from ..methods.pgd import Pgd
from ..methods.tails import LEAST_BUDGET as LEAST_TAIL_BUDGET
from ..model.backward import NoGradient
from ..model.batching import is_out_of_memory, usual_rows
from ..model.model import Forward, InOwnMode, owner_of, without_collectives
from ..model.outputs import OutputKind, logits_of
from ..model.probe import rounds_coarsely
from ..model.shortcuts import GraphChoice, Precision, check_shortcuts
from ..model.task import LossFunction
from ..model.trees import map_tensors
from ..ops.backend import BackendChoice
from ..perturbations.gaussian import Gaussian
from ..perturbations.inputs import Bounds, PerChannel
from ..perturbations.l2 import L2Ball
from ..perturbations.linf import DEFAULT_EPS, LinfBall
from ..perturbations.region import Perturbation
from ..perturbations.spatial import Spatial
from ..perturbations.transform import Transform
from .arguments import Options, Powers, read_extra, read_graphs, read_q
from .binomial import anytime_bounds
from .driver import NO_GRADIENT_ADVICE
from .estimate import Estimate
from .estimators import HMC_METHOD, MH_METHOD, mc, pgd, ps_hmc, ps_mh
from .loss import FRESH_BUDGET, QNormLoss
from .progress import progress_bar
from .risks import ATTACK_BUDGET, TAIL_METHOD, attack, cvar, failure_probability, min_distance
from .session import perturb, predict, with_logits

if TYPE_CHECKING:
    from .archive import describe, read_archive, write_archive
    from .plots import Curve, new_axes, plot_against_q, plot_curves, plot_distances
    from .tables import IN_DOUBT, Table, latex_text, long_frame, shown
else:

    def __getattr__(name: str) -> Any:
        """Those names load on use, since no estimator needs them."""
        for module in ("archive", "tables", "plots"):
            if name in (names := vars(importlib.import_module(f".{module}", __name__))):
                return names[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
