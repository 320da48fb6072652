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
from ...files import write_json
from ...messages import UsageError
from ...zoo.examples import checksum
from ..folders import check_folder, subfolders_of_work
from ..journal import Journal
from ..ranks import Ranks
from .comparison import Comparison
from .conditions import size_argument
from .evaluation import Evaluation
from .loading import SWEEP, SWEEP_FORMAT, SWEEP_VERSION
from .measurement import Measurement
from .results import RESULTS, read_results
from .run import FORMAT, VERSION, Run, require_unmixed
from .table import perturbation_of, size_of

Noise = float | Perturbation

MOST_MEMBERS = 1000
# The other settings are shared.
OF_ONE_MEMBER = ("eps", "perturbation", "gradient", "size")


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
    members: dict[str, list[Measurement]],
    begin: Callable[[list[Measurement], Path], Run],
    folder: Path,
    ranks: Ranks,
) -> Comparison:
    # Those that have begun go first, so that a refusal comes before any new one is written.
    order = ranks.gather(sorted(members, key=lambda member: not (folder / member).exists()))[0]
    runs, done = (begin(members[name], folder / name) for name in order), dict[str, Evaluation]()
    first = next(runs)
    shared = {name: value for name, value in first.settings.items() if name not in OF_ONE_MEMBER}

    def check_members() -> None:
        for path in subfolders_of_work(folder):
            first.job.require_same_behaviour(Journal(path / "journal").rows(), of_model_alone=True)
            if asked := members.get(path.name):
                own = asked[0].conditions.settings(first.job.dimensions)
                check_folder(path, FORMAT, VERSION, own)
                require_unmixed(path, asked)

    with ranks.claim(folder, SWEEP_FORMAT, SWEEP_VERSION, shared):
        ranks.on_first(check_members)
        for number, run in enumerate(itertools.chain([first], runs), 1):
            if run.wishes.progress:
                print(f"{number} of {len(order)}: {perturbation_of(run.settings)}", file=sys.stderr)
            for each in run.asked:
                others = (Journal(path / "journal") for path in subfolders_of_work(folder))
                each.borrow(row for journal in others for row in journal.rows())
            done[run.folder.name] = run.finish()
        done = {member: done[member] for member in members}
        if first.wishes.keep:
            ranks.on_first(lambda: _write_files(done, folder))
    return Comparison(list(done.values()))


def _write_files(runs: dict[str, Evaluation], folder: Path) -> None:
    """They also hold the values that earlier calls measured, and are then in order of size."""
    finished = (path for path in subfolders_of_work(folder) if (path / RESULTS).exists())
    if earlier := {path.name: read_results(path) for path in finished if path.name not in runs}:
        both = (earlier | runs).items()
        runs = dict(sorted(both, key=lambda member: size_of(member[1].settings) or ()))
    write_json(folder / SWEEP, {"format": SWEEP_FORMAT, "version": SWEEP_VERSION, "runs": [*runs]})
    for file in ("table.csv", "report.html"):
        Comparison(list(runs.values())).save(folder / file)
