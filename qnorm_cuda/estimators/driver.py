"""What every estimator does around its own algorithm: check, batch, run, gather and warn."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ..messages import warn
from ..ops.backend import choose_backend
from ..ops.random import Streams
from ..perturbations.region import Region
from ..target.batching import Batching
from ..target.caller import check_shortcuts, prepared_caller
from ..target.layout import channels_last_for
from ..target.losses import LogLoss
from ..target.model import Model, ModelView
from ..target.target import Boundary, Target
from .arguments import Options, as_tuple, read_graphs, read_index, read_options, read_seed
from .estimate import Estimate
from .outcome import Batch, Named, Outcome, concatenate, empty_batch, finish, stack

FLAG_WARNING = r"\w+: \d+ of \d+ examples "  # for callers that count the flags themselves
NAN_ADVICE = "had a NaN loss somewhere; such inputs were given no weight"
NO_SEARCH = "This method scores every pass, so precision= changes nothing: leave it out."

R = TypeVar("R", bound=Region)


@dataclass(frozen=True)
class Algorithm(Generic[R]):
    name: str
    q: float | tuple[float, ...]
    around: Callable[[Target], R]
    run: Callable[[Target, R, Streams], list[Outcome]]  # an outcome for each q
    passes: float  # at most, for an example; it sizes the progress bar
    settings: dict[str, Any]
    has_stderr: bool = False
    searches: bool = True  # whether some passes only guide the rest
    advice: dict[str, str] = field(default_factory=dict)  # for the flags that are worth a warning


def estimate(
    algorithm: Algorithm[R], model: Model, x: Tensor, y: Tensor, given: Options
) -> Estimate:
    options, view = read_options(algorithm.name, given), ModelView(model, x)
    batching = Batching(options["batch_size"], math.prod(x.shape[1:]), view.device)
    seed = read_seed(options["seed"])
    shared = {name: value for name, value in options.items() if name not in ("index", "progress")}
    shared["graphs"] = bool(options["graphs"])
    check_shortcuts(options["compile"], options["precision"])
    precision = options["precision"] if algorithm.searches else "full"
    if precision != options["precision"]:
        warn(NO_SEARCH)
    layout = channels_last_for(view.module, x[: batching.rows].numel())
    bar = _progress(algorithm.name, algorithm.passes * len(x), options["progress"])
    with (
        view.sampling(),
        bar as count_passes,
        prepared_caller(view, options["compile"], precision, layout) as caller,
    ):
        backend = choose_backend(options["backend"], view.device)
        index = read_index(options["index"], len(x)).to(view.device)
        loss = LogLoss(options["loss"], y.to(view.device), options["outputs"], backend)
        boundary = Boundary(caller, loss, batching, read_graphs(options["graphs"]), count_passes)

        def run_batch(examples: slice) -> Batch:
            target = Target(boundary, x, examples)
            target.probe()
            region = algorithm.around(target)
            outcomes = algorithm.run(target, region, Streams(seed, index[examples]))
            loss.require_non_negative()
            return finish(target, outcomes, region.worst_transform())

        if not (batches := batching.map(run_batch, len(x))):
            none, powers = x.to(view.device, view.dtype), len(as_tuple(algorithm.q))
            batches = [empty_batch(none, powers, algorithm.has_stderr)]
        result = _gather(algorithm, batches, backend, algorithm.settings | shared | {"seed": seed})
    _warn_of_flags(result, {"nan": NAN_ADVICE} | algorithm.advice)
    return result


def _gather(
    algorithm: Algorithm[R], batches: list[Batch], backend: str, settings: dict[str, Any]
) -> Estimate:
    by_q = list(zip(*(batch.outcomes for batch in batches), strict=True))

    def join(pick: Callable[[Outcome], Named]) -> Named:
        joined = [concatenate([pick(outcome) for outcome in outcomes]) for outcomes in by_q]
        return stack(joined) if isinstance(algorithm.q, tuple) else joined[0]

    return Estimate(
        estimator=algorithm.name,
        q=algorithm.q,
        **join(lambda outcome: {k: v for k, v in vars(outcome).items() if isinstance(v, Tensor)}),
        flags=join(lambda outcome: outcome.flags),
        diagnostics=join(lambda outcome: outcome.diagnostics),
        **concatenate([batch.losses for batch in batches]),
        worst_transform=concatenate([batch.worst_transform for batch in batches]),
        passes=max(batch.passes for batch in batches),
        backend=backend,
        settings=settings,
    )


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
