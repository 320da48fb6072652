"""Several sizes of noise in one run. Each is an ordinary evaluation, in a subfolder."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

from ...api import Perturbation, describe
from ...messages import UsageError
from ...zoo.examples import checksum
from ..ranks import Ranks
from .comparison import Comparison
from .evaluation import Evaluation
from .job import Job
from .protocol import Protocol, size_argument
from .results import SWEEP_FORMAT, SWEEP_VERSION, write_sweep
from .run import run_job, shared_settings
from .table import perturbation_of

Noise = float | Perturbation

MOST_MEMBERS = 1000
# The other settings are shared.
OF_ONE_MEMBER = ("eps", "perturbation", "size", "budget", "steps", "attack_budget")


def read_sweep_values(sweep: Any) -> dict[str, Noise]:
    """Each radius or perturbation, by the name of its subfolder."""
    if isinstance(sweep, str) or not isinstance(sweep, Iterable):
        raise UsageError(f"sweep must be a list, as [0.1, 0.2] is, got {sweep!r}")
    values = list(itertools.islice(sweep, MOST_MEMBERS + 1))
    if not 0 < len(values) <= MOST_MEMBERS:
        raise UsageError(f"a sweep must have from 1 to {MOST_MEMBERS:,} values")
    members: dict[str, Noise] = {}
    for value in values:
        value = value.tolist() if isinstance(value, Tensor) else value
        if isinstance(value, Perturbation):
            size = f"-{argument[1]:g}" if (argument := size_argument(value)) else ""
            name = f"{type(value).__name__.lower()}{size}-{checksum([describe(value)])}"
        elif isinstance(value, Real) and 0 <= float(value) < math.inf:
            value = float(value)
            name = f"eps-{value:g}"
        else:
            raise UsageError(
                f"a sweep holds radii of at least 0, or perturbations, but one is {value!r}"
            )
        if name in members:
            raise UsageError(
                f"the sweep has {describe(value)} twice: leave one out, or give their functions "
                "different names"
            )
        members[name] = value
    return members


def run_sweep(
    protocols: dict[str, Protocol],
    make_job: Callable[[Protocol], Job],
    folder: Path,
    ranks: Ranks,
    *,
    name: str | None,
    keep: bool,
    progress: bool,
) -> Comparison:
    jobs, runs = map(make_job, protocols.values()), list[Evaluation]()
    first = next(jobs)
    shared = {k: v for k, v in shared_settings(first, ranks).items() if k not in OF_ONE_MEMBER}
    with ranks.claim(folder, SWEEP_FORMAT, SWEEP_VERSION, shared):
        for member, job in zip(protocols, itertools.chain([first], jobs), strict=True):
            if progress and ranks.is_first:
                noise = perturbation_of(job.protocol.settings(job.dimensions))
                print(f"{len(runs) + 1} of {len(protocols)}: {noise}", file=sys.stderr)
            runs.append(
                run_job(job, folder / member, ranks, name=name, keep=keep, progress=progress)
            )
        comparison = Comparison(runs)
        if keep:
            ranks.on_first(lambda: _write_files(comparison, list(protocols), folder))
    return comparison


def _write_files(comparison: Comparison, members: list[str], folder: Path) -> None:
    write_sweep(members, folder)
    comparison.save(folder / "table.csv")
    comparison.save(folder / "report.html")
