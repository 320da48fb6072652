"""The public functions, and the few other names of the core that the layers above may use."""

from ..methods.adaptive import LEAST_BUDGET, Adaptive
from ..methods.attack import LEAST_BUDGET as LEAST_ATTACK_BUDGET
from ..methods.monte_carlo import MonteCarlo
from ..methods.paper import Paper
from ..methods.pgd import Pgd
from ..methods.tails import LEAST_BUDGET as LEAST_TAIL_BUDGET
from ..model.backward import NoGradient
from ..model.batching import is_out_of_memory, usual_rows
from ..model.graphs import GraphChoice, Graphs
from ..model.model import (
    Forward,
    InOwnMode,
    Precision,
    check_shortcuts,
    owner_of,
    without_collectives,
)
from ..model.outputs import OutputKind, logits_of
from ..model.probe import rounds_coarsely
from ..model.task import LossFunction
from ..model.trees import map_tensors
from ..ops.backend import BackendChoice
from ..perturbations.affine import affine_warp
from ..perturbations.gaussian import Gaussian
from ..perturbations.inputs import Bounds, PerChannel
from ..perturbations.l2 import L2Ball
from ..perturbations.linf import DEFAULT_EPS, LinfBall
from ..perturbations.region import Perturbation
from ..perturbations.spatial import Spatial
from ..perturbations.transform import Transform
from .archive import describe, read_archive, write_archive
from .arguments import Options, Powers, read_extra, read_graphs, read_q
from .binomial import anytime_bounds
from .driver import NO_GRADIENT_ADVICE
from .estimate import Estimate
from .estimators import HMC_METHOD, MH_METHOD, mc, pgd, ps_hmc, ps_mh
from .loss import QNormLoss
from .plots import Curve, new_axes, plot_against_q, plot_curves, plot_distances
from .progress import progress_bar
from .risks import ATTACK_BUDGET, TAIL_METHOD, attack, cvar, failure_probability, min_distance
from .session import perturb, predict, with_logits
from .tables import IN_DOUBT, Table, latex_text, long_frame, shown
