"""Z_q as a loss to train on."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..messages import require_choice, warn
from ..ops.backend import BackendChoice, choose_backend
from ..ops.qnorm import log_qnorm
from ..ops.random import Streams
from ..perturbations.bounds import Bounds, PerChannel
from ..perturbations.box import Ball
from ..perturbations.cube import CubePerturbation
from ..target.batching import Batching
from ..target.caller import Caller, Precision, check_shortcuts, prepared_caller
from ..target.layout import Verdicts, channels_last_for
from ..target.losses import LogLoss, LossFunction
from ..target.model import Model, ModelView
from ..target.outputs import OutputKind
from ..target.target import Boundary, Target
from ..target.training_pass import training_pass
from .adaptive import Adaptive
from .arguments import (
    read_eps,
    read_examples,
    read_graphs,
    read_index,
    read_perturbation,
    read_q,
    read_seed,
)
from .draws import Draws, Method, draw_in_box, draw_in_cube
from .monte_carlo import MonteCarlo
from .published import Paper

STATE_VERSION = 1
# Odd, and far apart in every bit, so that no two calls, ranks or nearby seeds share a key.
CALL_STRIDE, RANK_STRIDE = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03
NO_SAMPLING = (
    "MonteCarlo's only pass is the training forward, so compile= and precision= change nothing: "
    "compile the model itself, or use autocast."
)


class QNormLoss(nn.Module):
    """A differentiable estimate of Z_q: `QNormLoss(q, eps=...)(model, x, y).backward()`.

    It samples in eval mode, then scores the samples by one ordinary forward in the model's own
    mode. The gradient reaches the weights with the samples held fixed.

    Args:
        q: A positive number, inf for adversarial training, or a function from the number of calls
            so far to one of those. It may also be assigned between calls.
        eps: The ℓ∞ ball's radius; 0.03 unless there is a `perturbation`.
        perturbation: `Spatial(...)` or a `Transform`, in place of the ball.
        method: `Adaptive(budget)`, `MonteCarlo(m)` or `Paper(m, L)`. The default is
            `Adaptive(budget=10)` in the ball, and `MonteCarlo(m=10)` for a `perturbation`.
        reduction: "mean", "sum", or "none" for each example's value.
        batch_size: The most inputs in one model call. Past it, the training forward goes in
            chunks that are recomputed during the backward, each with its own batch statistics.
        seed: With None, it is drawn from torch's generator once, here.

    `bounds`, `loss`, `outputs`, `backend`, `graphs`, `compile` and `precision` are as in `ps_hmc`.
    The last three apply to the sampling, and not to the training forward.
    """

    def __init__(
        self,
        q: float | Callable[[int], float],
        *,
        eps: PerChannel | None = None,
        perturbation: CubePerturbation | None = None,
        method: Method | None = None,
        reduction: Literal["mean", "sum", "none"] = "mean",
        bounds: Bounds = (0, 1),
        loss: LossFunction | None = None,
        outputs: OutputKind = "logits",
        seed: int | None = None,
        batch_size: int | None = None,
        backend: BackendChoice = "auto",
        graphs: bool = False,
        compile: bool = False,
        precision: Precision = "full",
    ) -> None:
        super().__init__()
        require_choice("reduction", reduction, ("mean", "sum", "none"))
        self.q, self._eps, self._perturbation = q, read_eps(eps, perturbation), perturbation
        self._method = read_training_method(method, perturbation)
        self._reduction, self._bounds, self._loss, self._outputs = reduction, bounds, loss, outputs
        self._batch_size, self._backend, self._graphs = batch_size, backend, read_graphs(graphs)
        check_shortcuts(compile, precision)
        if isinstance(self._method, MonteCarlo) and (compile or precision != "full"):
            warn(NO_SAMPLING)
            compile, precision = False, "full"
        self._compile, self._precision = compile, precision
        self._takes_layout = Verdicts()
        self._seed, self._calls, self._probed = read_seed(seed), 0, False
        self._current_q()

    def forward(
        self, model: Model, x: Tensor, y: Tensor, *, index: Sequence[int] | Tensor | None = None
    ) -> Tensor:
        """`index` keys each example's random numbers, in place of its rank and row."""
        if isinstance(model, Tensor):
            raise TypeError("QNormLoss takes (model, x, y), not outputs: it runs the model itself")
        # Compiled code is to call this, not trace it: the samplers run autograd and read values.
        estimate = self._estimate
        if torch.compiler.is_compiling():
            estimate = torch.compiler.disable(estimate)
        values = estimate(model, x, y, index)
        if self._reduction == "none":
            return values
        return values.mean() if self._reduction == "mean" and len(values) else values.sum()

    def _estimate(
        self, model: Model, x: Tensor, y: Tensor, index: Sequence[int] | Tensor | None
    ) -> Tensor:
        (x, y), q = read_examples(x, y), self._current_q()
        view = ModelView(model, x)
        if not len(x):
            return torch.zeros(0, dtype=view.dtype, device=view.device, requires_grad=True)
        with view.sampling():
            backend = choose_backend(self._backend, view.device)
            loss = LogLoss(self._loss, y.to(view.device), self._outputs, backend)
            batching = Batching(self._batch_size, math.prod(x.shape[1:]), view.device)
            with self._caller(view, x[: batching.rows].numel()) as caller:
                draws = self._sample(Boundary(caller, loss, batching, self._graphs), x, q, index)
        inputs = draws.inputs.unflatten(2, x.shape[1:])
        log_loss = training_pass(model, view, loss, inputs, self._batch_size).to(inputs)
        loss.require_non_negative()
        self._calls += 1
        if isinstance(self._method, Paper):
            return log_loss.mean(1).exp()
        log_value = log_qnorm(backend, log_loss - draws.log_density / q, [q])[:, 0]
        # A NaN has already reached the weights' gradient, so it must not be hidden.
        return log_value.exp().masked_fill(log_loss.isnan().any(1), math.nan)

    @contextlib.contextmanager
    def _caller(self, view: ModelView, elements: int) -> Iterator[Caller]:
        """The faster layout is probed when it is first used, and if refused is not tried again."""
        verdict = self._takes_layout.get(view.module)
        layout = None if verdict is False else channels_last_for(view.module, elements)
        if layout and verdict is None and not self._compile:
            self._probed = False
        with prepared_caller(view, self._compile, self._precision, layout) as caller:
            yield caller
        if layout:
            self._takes_layout[view.module] = caller.layout is not None
        if not caller.is_rough:  # the probe may have ruled it out
            self._precision = "full"

    def _sample(
        self, boundary: Boundary, x: Tensor, q: float, index: Sequence[int] | Tensor | None
    ) -> Draws:
        by_rank = index is None and dist.is_available() and dist.is_initialized()
        rank = dist.get_rank() if by_rank else 0
        key = read_seed((self._seed + CALL_STRIDE * self._calls + RANK_STRIDE * rank) % 2**64)
        positions = read_index(index, len(x)).to(boundary.model.device)
        if self._eps is None:
            space: Ball | CubePerturbation = read_perturbation(self._perturbation, self._bounds, x)
        else:
            space = Ball(self._eps, self._bounds, x)

        def draw(examples: slice) -> Draws:
            target, streams = Target(boundary, x, examples), Streams(key, positions[examples])
            if not self._probed:
                target.probe()
            with target.searching():
                if isinstance(space, Ball):
                    return draw_in_box(target, space.around(target), streams, q, self._method)
                return draw_in_cube(space.around(target), streams, q, self._method)

        batches = boundary.batching.map(draw, len(x))
        self._probed = True
        return Draws(*map(torch.cat, zip(*batches, strict=True)))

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

    def extra_repr(self) -> str:
        space = f"eps={self._eps!r}" if self._eps is not None else repr(self._perturbation)
        return f"q={self.q!r}, {space}, method={self._method!r}"


def read_training_method(method: Method | None, perturbation: object) -> Method:
    if method is None:
        return Adaptive(budget=10) if perturbation is None else MonteCarlo()
    if not isinstance(method, Method):
        raise TypeError(
            f"method must be Adaptive(budget), MonteCarlo(m) or Paper(m, L), got {method!r}"
        )
    if isinstance(method, Paper) and perturbation is not None:
        method.require_no_momentum()
    return method
