"""What every estimator does around its own algorithm: check, batch, run, gather and warn."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..messages import warn
from ..ops.backend import BackendChoice, choose_backend
from ..ops.random import Streams
from ..target.batching import Batching
from ..target.losses import LogLoss, LossFunction
from ..target.model import Model, ModelView
from ..target.outputs import OutputKind
from ..target.target import Boundary, Target
from .arguments import as_tuple, read_index, read_seed
from .estimate import Estimate

NAN_ADVICE = "had a NaN loss somewhere; such inputs were given no weight"


class Options(TypedDict, total=False):
    """The keyword arguments that every estimator takes. docs/reference.md describes them."""

    loss: LossFunction | None
    outputs: OutputKind
    seed: int | None
    index: Sequence[int] | Tensor | None
    batch_size: int | None
    progress: bool
    backend: BackendChoice


DEFAULTS: Options = {
    "loss": None,
    "outputs": "logits",
    "seed": None,
    "index": None,
    "batch_size": None,
    "progress": False,
    "backend": "auto",
}


@dataclass
class Outcome:
    """One q's result on one batch. Every tensor has the examples along its first dimension."""

    log_value: Tensor
    stderr: Tensor | None = None
    flags: dict[str, Tensor] = field(default_factory=dict)
    diagnostics: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Algorithm:
    name: str
    q: float | tuple[float, ...]
    run: Callable[[Target, Streams], list[Outcome]]  # an outcome for each q
    passes: float  # at most, for an example; it sizes the progress bar
    settings: dict[str, Any]
    has_stderr: bool = False
    advice: dict[str, str] = field(default_factory=dict)  # for the flags that are worth a warning


def estimate(algorithm: Algorithm, model: Model, x: Tensor, y: Tensor, given: Options) -> Estimate:
    if unknown := sorted(given.keys() - DEFAULTS.keys()):
        raise TypeError(
            f"{algorithm.name}() has no argument {unknown[0]!r}; beside its own it takes "
            f"{', '.join(DEFAULTS)}"
        )
    options = DEFAULTS | given
    view = ModelView(model, x)
    batching = Batching(options["batch_size"], math.prod(x.shape[1:]), view.device)
    seed = read_seed(options["seed"])
    bar = _progress(algorithm.name, algorithm.passes * len(x), options["progress"])
    with view.sampling(), bar as count_passes:
        backend = choose_backend(options["backend"], view.device)
        index = read_index(options["index"], len(x)).to(view.device)
        loss = LogLoss(options["loss"], y.to(view.device), options["outputs"], backend)
        boundary = Boundary(view, loss, batching, count_passes)

        def run_batch(examples: slice) -> Batch:
            inputs = x[examples].to(view.device, view.dtype, copy=True).contiguous()
            target = Target(boundary, inputs, examples)
            outcomes = algorithm.run(target, Streams(seed, index[examples]))
            loss.require_non_negative()
            return _finish(target, outcomes)

        batches = batching.map(run_batch, len(x)) or [
            _empty(algorithm, x.to(view.device, view.dtype))
        ]
        shared = {
            name: value for name, value in options.items() if name not in ("index", "progress")
        }
        result = _gather(algorithm, batches, backend, algorithm.settings | shared | {"seed": seed})
    _warn_of_flags(result, {"nan": NAN_ADVICE} | algorithm.advice)
    return result


@dataclass
class Batch:
    outcomes: list[Outcome]
    clean_loss: Tensor
    worst_loss: Tensor
    worst_input: Tensor
    worst_transform: dict[str, Tensor]
    passes: float


def _finish(target: Target, outcomes: list[Outcome]) -> Batch:
    worst = target.worst_log_loss
    for outcome in outcomes:
        # An infinite loss anywhere makes every norm infinite, whichever draw met it.
        outcome.log_value = outcome.log_value.to(worst).masked_fill(worst == math.inf, math.inf)
        outcome.stderr = None if outcome.stderr is None else outcome.stderr.to(worst)
        outcome.flags["nan"] = target.saw_nan
    worst_input = target.worst_input.view(-1, *target.input_shape)
    return Batch(
        outcomes,
        target.clean.log_loss[:, 0].exp(),
        worst.exp(),
        worst_input,
        target.worst_transform(),
        target.passes,
    )


def _empty(algorithm: Algorithm, x: Tensor) -> Batch:
    none = x.new_empty(0)
    outcome = Outcome(none, none if algorithm.has_stderr else None, {"nan": none.bool()})
    return Batch([outcome] * len(as_tuple(algorithm.q)), none, none, x, {}, passes=0)


def _gather(
    algorithm: Algorithm, batches: list[Batch], backend: str, settings: dict[str, Any]
) -> Estimate:
    def join(pick: Callable[[Outcome], Any]) -> Tensor:
        stacked = torch.cat([torch.stack([pick(o) for o in b.outcomes]) for b in batches], dim=1)
        return stacked if isinstance(algorithm.q, tuple) else stacked[0]

    def join_named(pick: Callable[[Outcome], dict[str, Tensor]]) -> dict[str, Tensor]:
        """A name that some q lacks is False or NaN there."""
        named = {k: v for outcome in batches[0].outcomes for k, v in pick(outcome).items()}
        return {name: join(_picker(pick, name, like)) for name, like in named.items()}

    return Estimate(
        estimator=algorithm.name,
        q=algorithm.q,
        log_value=join(lambda outcome: outcome.log_value),
        stderr=join(lambda outcome: outcome.stderr) if algorithm.has_stderr else None,
        flags=join_named(lambda outcome: outcome.flags),
        diagnostics=join_named(lambda outcome: outcome.diagnostics),
        clean_loss=torch.cat([batch.clean_loss for batch in batches]),
        worst_loss=torch.cat([batch.worst_loss for batch in batches]),
        worst_input=torch.cat([batch.worst_input for batch in batches]),
        worst_transform={
            name: torch.cat([batch.worst_transform[name] for batch in batches])
            for name in batches[0].worst_transform
        },
        passes=max(batch.passes for batch in batches),
        backend=backend,
        settings=settings,
    )


def _picker(
    pick: Callable[[Outcome], dict[str, Tensor]], name: str, like: Tensor
) -> Callable[[Outcome], Tensor]:
    fill = math.nan if like.is_floating_point() else 0
    return lambda o: pick(o).get(name, like.new_full(o.log_value.shape, fill))


def _warn_of_flags(result: Estimate, advice: dict[str, str]) -> None:
    sentences = []
    for name, flag in result.flags.items():
        if name in advice and (count := int(torch.atleast_2d(flag).any(0).sum())):
            total = flag.shape[-1]
            sentences.append(f"{count} of {total} examples {advice[name]} (flags[{name!r}]).")
    if sentences:
        warn(f"{result.estimator}: {' '.join(sentences)}")


@contextlib.contextmanager
def _progress(name: str, total: float, shown: bool) -> Iterator[Callable[[float], object]]:
    if not shown:
        yield lambda passes: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=name, total=total, unit=" passes", unit_scale=True) as bar:
        yield bar.update
        bar.total = bar.n  # a budget is a limit, and may not all be spent
