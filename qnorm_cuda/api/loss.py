"""Z_q as a loss to train on."""

import contextlib
import inspect
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..messages import UsageError, brief, require_choice, require_count, warn
from ..methods.adaptive import Adaptive, require_tiltable
from ..methods.kept import KeptFit
from ..methods.method import Draws, TrainingMethod
from ..methods.monte_carlo import MonteCarlo
from ..model.model import Forward, Model, Traits
from ..model.outputs import OutputKind
from ..model.probe import FAULTS
from ..model.problem import Problem
from ..model.shortcuts import GraphChoice, Precision, check_shortcuts
from ..model.task import LossFunction
from ..model.training_pass import training_pass
from ..ops.backend import BackendChoice
from ..perturbations.inputs import Bounds, PerChannel
from ..perturbations.l2 import HIDDEN_COORDINATES, L2Ball
from ..perturbations.region import Perturbation
from ..perturbations.spatial import Spatial
from ..perturbations.transform import Transform
from ..questions.qnorm import QNorm, q_norm
from .arguments import (
    Options,
    read_eps,
    read_examples,
    read_graphs,
    read_index,
    read_noise,
    read_q,
    read_seed,
    require_suited,
)
from .driver import NO_GRADIENT_ADVICE
from .kept import STORED, Visit, read_source, require_even_ranks, table_for
from .session import Session

STATE_VERSION = 2  # 1 had no tilts
KEPT_BUDGET, FRESH_BUDGET = 3, 10  # a tilt that starts from nothing needs more passes
# Odd, and far apart in every bit, so that no two calls, ranks or nearby seeds share a key.
CALL_STRIDE, RANK_STRIDE = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03
MOST_TRAINING_PASSES = 10**7  # an example, in one call
NO_SAMPLING = (
    "MonteCarlo's only pass is the training forward, so compile= and precision= change nothing: "
    "compile the model itself, or use autocast."
)
ASSIGNABLE = ("eps", "perturbation", "bounds")  # and q
FIXED = {"method", "reduction", "loss", "outputs", "seed", "batch_size", "backend"}
FIXED |= {"graphs", "compile", "precision", "examples"}


class QNormLoss(nn.Module):
    """A differentiable estimate of Z_q: `QNormLoss(q, eps=...)(model, x, y).backward()`.

    It samples in eval mode, then scores the samples by one ordinary forward in the model's own
    mode. The gradient reaches the weights with the samples held fixed.

    Args:
        q: A positive number, inf for adversarial training, or a function from the number of calls
            so far to one of those.
        eps: The ℓ∞ ball's radius; 0.03 unless there is a `perturbation`.
        perturbation: `Gaussian`, `L2Ball`, `LinfBall`, `Spatial` or `Transform`, in place of eps.
        method: `Adaptive(budget)`, `MonteCarlo(m)` or `Paper(m, L)`. The default is
            `Adaptive(budget=10)`, but `MonteCarlo(m=10)` for `Spatial` and for a `Transform` that
            does not say `differentiable=True`, and `Adaptive(budget=3)` with `examples`.
        examples: The size of the training set. With it, each example's tilt is kept from one
            epoch to the next, at two bytes a value, and every call needs `index`.
        reduction: "mean", "sum", or "none" for each example's value.
        batch_size: The most inputs in one model call. Past it, the training forward goes in
            chunks that are recomputed during the backward, each with its own batch statistics.
        seed: With None, it is drawn from torch's generator once, here.

    `q`, `eps`, `perturbation` and `bounds` may be assigned between calls. After one, `last_inputs`
    and `last_logits` hold what the training forward got and gave, as (B, draws, ...).

    `bounds`, `loss`, `outputs`, `backend`, `graphs`, `compile` and `precision` are as in `ps_hmc`.
    The last three apply to the sampling, and not to the training forward. Graphs are off unless
    asked for, since they keep memory that the training forward may need.
    """

    _checked: Mapping[Any, Traits] = {}  # by a weak reference to each model that has passed
    _examples: int | None = None
    _tilts: Tensor | None = None  # made by the first call, which tells their size
    last_inputs: Tensor | None = None
    last_logits: Tensor | None = None

    def __init__(
        self,
        q: float | Callable[[int], float],
        *,
        eps: PerChannel | None = None,
        perturbation: Perturbation | None = None,
        method: TrainingMethod | None = None,
        examples: int | None = None,
        reduction: Literal["mean", "sum", "none"] = "mean",
        bounds: Bounds = (0, 1),
        loss: LossFunction | None = None,
        outputs: OutputKind = "logits",
        seed: int | None = None,
        batch_size: int | None = None,
        backend: BackendChoice = "auto",
        graphs: GraphChoice = False,
        compile: bool = False,
        precision: Precision = "full",
    ) -> None:
        super().__init__()
        require_choice("reduction", reduction, ("mean", "sum", "none"))
        self.q, self._eps, self._perturbation = q, read_eps(eps, perturbation), perturbation
        noise = read_noise(eps, perturbation)
        if examples is not None:
            require_count("examples", examples, 1, 2**32)
            self._examples, method = int(examples), method or Adaptive(KEPT_BUDGET)
            require_keepable(method, noise)
        self._method = read_training_method(method, noise)
        self._reduction, self._bounds, self._loss, self._outputs = reduction, bounds, loss, outputs
        self._batch_size, self._backend, self._graphs = batch_size, backend, read_graphs(graphs)
        check_shortcuts(compile, precision)
        if not self._method.samples_with_model and (compile or precision != "full"):
            warn(NO_SAMPLING)
            compile, precision = False, "full"
        self._compile, self._precision = compile, precision
        self._seed, self._calls = read_seed(seed), 0
        require_suited(noise, self._current_q(), self._method, noise.has_gradient)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED:
            raise AttributeError(f"{name} cannot be changed: make a new QNormLoss")
        if name == "eps":
            read_noise(value, self._perturbation)
            value = read_eps(value, self._perturbation)
        elif name == "perturbation":
            read_noise(None, value)
            self._eps = read_eps(None, value)
        super().__setattr__(f"_{name}" if name in ASSIGNABLE else name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self, f"_{name}") if name in ASSIGNABLE else super().__getattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_checked": {}, "last_inputs": None, "last_logits": None}

    def forward(
        self,
        model: Forward,
        x: Tensor,
        y: Tensor,
        *,
        index: Sequence[int] | Tensor | None = None,
        source: Tensor | None = None,
        extra: Mapping[str, Tensor] | None = None,
        eps: PerChannel | None = None,
        perturbation: Perturbation | None = None,
        bounds: Bounds = None,
        advance: bool = True,
    ) -> Tensor:
        """The loss of one batch.

        Args:
            index: Each example's place in the training set. It finds the kept tilt, and keys the
                random numbers in place of the rank and row.
            source: Carries kept tilts through flips and crops. It has the shape of x, and gives
                each value's flat position in the example before those, or -1 for padding.
            extra: The model's side inputs, with a row for each example.
            eps, perturbation, bounds: Replace the loss's own for this batch, as a mask must.
            advance: With False, as for validation, the call does not count: the schedule of q and
                the random numbers of later calls are as if it had not been made. It fits fresh
                tilts, and leaves the kept ones alone.
        """
        if isinstance(model, Tensor):
            raise TypeError("QNormLoss takes (model, x, y), not outputs: it runs the model itself")
        # Compiled code is to call this, not trace it: the samplers run autograd and read values.
        estimate = self._estimate
        if torch.compiler.is_compiling():
            estimate = torch.compiler.disable(estimate)
        if perturbation is None:
            eps, perturbation = self._eps if eps is None else eps, self._perturbation
        space = read_noise(eps, perturbation), self._bounds if bounds is None else bounds
        values = estimate(model, x, y, *space, index, source, extra, advance)
        if self._reduction == "none":
            return values
        return values.mean() if self._reduction == "mean" and len(values) else values.sum()

    def _estimate(
        self,
        model: Forward,
        x: Tensor,
        y: Tensor,
        perturbation: Perturbation,
        bounds: Bounds,
        index: Sequence[int] | Tensor | None,
        source: Tensor | None,
        extra: Mapping[str, Tensor] | None,
        advance: bool,
    ) -> Tensor:
        given_x, given_y = x, y
        (x, y), question = read_examples(x, y), q_norm(self._current_q())
        require_suited(perturbation, question.temperature, self._method, perturbation.has_gradient)
        session = Session(
            model, x, y, perturbation, bounds, self._options(index) | {"extra": extra}
        )
        wrapped = session.model
        if not len(x):
            return torch.zeros(0, dtype=wrapped.dtype, device=wrapped.device, requires_grad=True)
        visit = self._visit(session, perturbation, index, source) if advance else None
        draws = self._sample(session, question, perturbation, visit)
        inputs = draws.inputs.unflatten(2, x.shape[1:])
        if getattr(given_x, "requires_grad", False) and torch.is_grad_enabled():
            inputs = attached(inputs, given_x, perturbation)
        if getattr(given_y, "requires_grad", False):
            session.task.attach(given_y)
        if visit and torch.is_grad_enabled():
            inputs = inputs.requires_grad_().view_as(inputs)  # its hook runs after the weights'
        log_loss, self.last_logits = training_pass(
            wrapped, session.task, inputs, session.extra, self._batch_size
        )
        log_loss, self.last_inputs = log_loss.to(inputs), inputs.detach()
        session.task.check_losses()
        if visit and log_loss.requires_grad:
            visit.store()  # a backward to the weights alone would not
            visit.watch(inputs, log_loss, model, learns=not wrapped.traits.passes_roundings)
        self._calls += bool(advance)
        return self._method.training_value(session.backend, question, log_loss, draws.log_density)

    def _visit(
        self,
        session: Session,
        noise: Perturbation,
        index: Sequence[int] | Tensor | None,
        source: Tensor | None,
    ) -> Visit | None:
        if self._examples is None:
            return None
        require_keepable(self._method, noise)
        require_even_ranks(session.model.as_given)
        if index is None:
            raise UsageError(
                "with examples=, each call needs index=, the examples' places in the training set. "
                "For validation, pass advance=False instead"
            )
        rows = read_index(index, len(session.x))
        if rows.max() >= self._examples:
            raise UsageError(
                f"index holds {int(rows.max())}, but examples={self._examples}: count from 0, and "
                "give the size of the whole training set"
            )
        size = session.x[0].numel() + HIDDEN_COORDINATES * isinstance(noise, L2Ball)
        with torch.inference_mode(False):
            self._tilts = table_for(self._tilts, (self._examples, size), session.model.device)
        return Visit(self._tilts, rows.to(self._tilts.device), read_source(source, session.x))

    def _sample(
        self, session: Session, question: QNorm, noise: Perturbation, visit: Visit | None
    ) -> Draws:
        model, blind = session.model, 0
        if traits := self._checked.get(reference_to(model.as_given)):
            model.traits, model.has_traits = traits, True
        if not self._method.samples_with_model:  # then only the training forward meets the model
            session.tolerated = FAULTS

        def sample(examples: slice) -> Draws:
            nonlocal blind
            problem = session.open(examples, noise.has_gradient, traits is None)
            with problem.searching():
                found = self._draws(problem, question, visit)
            blind += 0 if traits else int(problem.lacks_gradient().sum())
            return found

        with model.sampling():
            batches = model.batching.each(len(session.x), sample)
            draws = Draws(*map(torch.cat, zip(*batches, strict=True)))
        lack = f"QNormLoss: {blind} of {len(session.x)} examples {NO_GRADIENT_ADVICE}"
        # A restored run passed this on its first weights, and a hinge goes flat as it learns.
        is_restored = self._calls and not self._checked
        if 2 * blind > len(session.x) and not is_restored:
            raise UsageError(f"{lack}, or in training MonteCarlo")
        if blind:
            warn(f"{lack}.", kind="flags")
        if not model.is_rough:  # the probe may have ruled it out
            self._precision = "full"
        if traits is None:
            self._remember(model)
        return draws

    def _draws(self, problem: Problem, question: QNorm, visit: Visit | None) -> Draws:
        method = self._method
        if not (self._examples and isinstance(method, Adaptive)):
            return method.training_draws(problem, question)
        if visit is None:  # validation starts from nothing, which takes longer
            return Adaptive(max(method.budget, FRESH_BUDGET)).training_draws(problem, question)
        require_tiltable(question.temperature)
        fit = KeptFit(problem, question, visit.slopes[problem.examples], method.budget - 1)
        visit.fits.append(fit)
        return fit.draws

    def _remember(self, model: Model) -> None:
        # A tied model is harmless only while no call stacks its rows, and a schedule may begin to.
        # Only the check finds hidden modules.
        if not (model.is_tied or model.hidden) and (key := reference_to(model.as_given)):
            alive = {ref: traits for ref, traits in self._checked.items() if ref() is not None}
            self._checked = alive | {key: model.traits}

    def _options(self, index: Sequence[int] | Tensor | None) -> Options:
        by_rank = index is None and dist.is_available() and dist.is_initialized()
        rank = dist.get_rank() if by_rank else 0
        return {
            "loss": self._loss,
            "outputs": self._outputs,
            "seed": (self._seed + CALL_STRIDE * self._calls + RANK_STRIDE * rank) % 2**64,
            "index": index,
            "batch_size": self._batch_size,
            "backend": self._backend,
            "graphs": self._graphs or False,
            "compile": self._compile,
            "precision": self._precision,
        }

    def _current_q(self) -> float:
        q = read_q(self.q(self._calls) if callable(self.q) else self.q)
        if isinstance(q, tuple):
            raise ValueError(f"QNormLoss takes one q, got {q}: add up a loss for each")
        return q

    def get_extra_state(self) -> Tensor:
        return torch.tensor([STATE_VERSION, self._seed, self._calls], device="cpu")

    def set_extra_state(self, state: Any) -> None:
        version, *values = state.tolist()
        if version > STATE_VERSION:
            raise ValueError(f"this QNormLoss state has version {version}: upgrade qnorm_cuda")
        self._seed, self._calls = values

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        if self._tilts is not None:
            destination[f"{prefix}tilts"] = self._tilts

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Tilts are no buffer: they have no size before the first call, and no dtype but theirs."""
        tilts = state.get(f"{prefix}tilts")
        if tilts is not None and len(tilts) != self._examples:
            raise ValueError(
                f"this state has tilts for {len(tilts):,} examples: load it into a QNormLoss with "
                f"examples={len(tilts)}, or delete its 'tilts'"
            )
        others = {name: value for name, value in state.items() if name != f"{prefix}tilts"}
        super()._load_from_state_dict(others, prefix, *rest)
        self._tilts = None if tilts is None else tilts.to(STORED, copy=True)

    def extra_repr(self) -> str:
        space = f"eps={brief(self._eps)}" if self._eps is not None else repr(self._perturbation)
        kept = f", examples={self._examples}" if self._examples else ""
        return f"q={self.q!r}, {space}, method={self._method!r}{kept}"


def reference_to(model: Forward) -> weakref.ref | None:
    """A key that stands for the model without keeping it alive, if it can have one."""
    with contextlib.suppress(TypeError):
        hash(reference := (weakref.WeakMethod if inspect.ismethod(model) else weakref.ref)(model))
        return reference
    return None


def attached(inputs: Tensor, x: Tensor, perturbation: Perturbation) -> Tensor:
    """(B, K, ...) draws whose gradient reaches x, and so whatever made it, such as an embedding."""
    if not isinstance(perturbation, Spatial | Transform):
        return inputs + (x - x.detach()).to(inputs)[:, None]
    if not x.is_leaf:
        raise UsageError(
            "no gradient passes back through a transform to whatever made x: pass x.detach(), or "
            "move those layers into the model"
        )
    return inputs


def require_keepable(method: TrainingMethod, noise: Perturbation) -> None:
    if not isinstance(method, Adaptive) or isinstance(noise, Spatial | Transform):
        raise UsageError(
            "examples= keeps the tilts that Adaptive fits under LinfBall, L2Ball and Gaussian "
            f"noise: leave it out for {method!r} under {type(noise).__name__}"
        )


def read_training_method(method: TrainingMethod | None, noise: Perturbation) -> TrainingMethod:
    if method is None:
        return Adaptive(FRESH_BUDGET) if noise.has_gradient else MonteCarlo()
    if not isinstance(method, TrainingMethod):
        raise TypeError(
            f"method must be Adaptive(budget), MonteCarlo(m) or Paper(m, L), got {method!r}"
        )
    if isinstance(method, Adaptive):
        method.refuse_tolerance("A training step")
    cost = math.ceil(method.passes(1, uses_gradient=True))
    require_count(f"the cost of {method!r}", cost, 1, MOST_TRAINING_PASSES)
    method.check(uses_gradient=noise.has_gradient)
    return method
