"""Taking a job through its folder: the forecast, the sweep, and the files at the end."""

import itertools
import math
import platform
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ... import __version__
from ...api import NO_GRADIENT_ADVICE
from ...messages import UsageError
from ...zoo.examples import printable
from ..feed import SAMPLE
from ..folders import require_same
from ..journal import Journal
from ..ranks import Ranks
from ..sweep import sweep_indices
from ..wording import counted, duration
from . import measurements
from .evaluation import Evaluation
from .examples_csv import write_examples
from .gallery import Gallery, SavedInputs
from .job import Job
from .measurement import Measurement
from .results import write_results
from .summary import Mean, tabulate

FORMAT, VERSION = "qnorm-cuda evaluation", 3
LIBRARIES = ("torch", "numpy", "PIL", "torchvision", "timm", "transformers")
UNLABELLED = (
    "There are no labels, so the model's prediction on each clean input stands in for one. Clean "
    "accuracy is then 100% by definition, and the others say how often it keeps its answer."
)


class Wishes(NamedTuple):
    """With `keep` off, the folder is scratch and gets only the journal."""

    name: str | None
    keep: bool
    save_inputs: bool
    progress: bool


def shared_settings(job: Job, ranks: Ranks) -> dict[str, Any]:
    """The job's settings, if every rank has the same."""
    settings = job.settings()
    if differing := {
        k for other in ranks.gather(settings) for k in other if other[k] != settings[k]
    }:
        raise UsageError(
            f"the ranks differ in their {' and '.join(sorted(differing))}: give each the same "
            "model and all the data, in the same order. They share it out themselves"
        )
    return settings


def begun_in(journal: Journal) -> list[tuple[str, dict[str, Any]]]:
    """Each measurement that has saved work, by its name and its settings."""
    found: list[tuple[str, dict[str, Any]]] = []
    for row in journal.rows():
        found += [each for each in row.get("done", {}).items() if each not in found]
    return found


def require_unmixed(folder: Path, asked: list[Measurement]) -> None:
    """Refuses settings under which a folder's measurement would be finished in another way."""
    given = {name: value for each in asked for name, value in each.settings.items()}
    for _, stored in begun_in(Journal(folder / "journal")):
        fixed = [
            name
            for name in stored
            if name in given and not measurements.may_become(name, stored[name], given[name])
        ]
        require_same(stored, {name: given[name] for name in fixed}, folder)


def run_job(job: Job, folder: Path, ranks: Ranks, wishes: Wishes) -> Evaluation:
    settings, journal = shared_settings(job, ranks), Journal(folder / "journal")
    inputs = SavedInputs(folder)
    job.gallery = Gallery() if wishes.keep else None
    # Inputs that were saved before must keep up with a stronger attack.
    if (wishes.save_inputs or inputs.folder.exists()) and any(m.attacks for m in job.measurements):
        job.inputs = inputs
    with ranks.claim(folder, FORMAT, VERSION, settings):
        ranks.on_first(lambda: require_unmixed(folder, job.measurements))
        ranks.on_first(lambda: job.require_same_behaviour(journal.rows()))
        ranks.warn(*job.warnings)
        # So that a long run with wrong labels can be stopped. A short one warns at its end.
        if job.feed.indices is None or len(job.feed.indices) > 2 * SAMPLE:
            ranks.warn(*(f"In a first sample: {doubt}" for doubt in job.first_doubts))
        batch_size = job.batch_size(ranks.size)
        if wishes.progress and ranks.is_first:
            print(_forecast(job, journal, batch_size, ranks), file=sys.stderr)
        sweep_indices(
            job.work,
            job.feed.indices or itertools.count(),
            journal.folder,
            ranks,
            batch_size=batch_size,
            progress="evaluating" if wishes.progress else None,
            is_done=lambda row: not job.pending(row),
        )
        finished = _finished(job, journal)
        name = printable(wishes.name or job.feed.classifier.name)
        evaluation = _conclude(job, finished, journal, name, settings)
        if wishes.keep:
            ranks.on_first(lambda: _write_files(evaluation, job, finished, journal, folder))
    ranks.warn(*(text for text in evaluation.warnings if text not in job.given))
    return evaluation


def _forecast(job: Job, journal: Journal, batch_size: int, ranks: Ranks) -> str:
    begun, done, needed = 0, 0, dict[str, Measurement]()
    for row in journal.rows():
        needed |= (pending := {each.name: each for each in job.pending(row)})
        begun, done = begun + 1, done + (not pending)
    count = math.inf if job.feed.indices is None else len(job.feed.indices)
    if not (left := count - done):
        return f"All {counted(done)} were measured before."
    passes = math.ceil(
        sum(m.passes() for m in job.measurements if begun < count or m.name in needed)
    )
    resumed = f"Resuming after {counted(done)}. " if done else ""
    where = job.device if ranks.size == 1 else f"{ranks.size} {job.device.type} ranks"
    each = passes * job.seconds_a_pass(batch_size)
    if not isinstance(left, int):
        time = duration(1000 * each / ranks.size)
        return (
            f"{resumed}Cost: up to {passes:,} passes an example, or {time} a thousand on {where}."
        )
    seconds = each * math.ceil(left / ranks.size)
    advice = " --limit and --measure make it shorter." if seconds > 600 else ""
    return (
        f"{resumed}Cost: {counted(left)} × up to {passes:,} passes = {left * passes:,} passes, "
        f"which would take roughly {duration(seconds)} on {where}.{advice}"
    )


def _finished(job: Job, journal: Journal) -> list[Measurement]:
    """This call's measurements, and those that earlier calls finished, at their largest budgets."""
    found, kinds = {}, {kind.__name__.lower(): kind for kind in measurements.KINDS}
    for name, settings in sorted(begun_in(journal), key=lambda each: _counts(each[1])):
        each = kinds[name](job.conditions, **settings)
        if all("skipped" in row or each.is_done(row) for row in journal.rows()):
            found[name] = each
    found |= {each.name: each for each in job.measurements}
    return sorted(found.values(), key=lambda each: each.order)


def _counts(settings: dict[str, Any]) -> int:
    return sum(value for value in settings.values() if isinstance(value, int))


def _conclude(
    job: Job, finished: list[Measurement], journal: Journal, name: str, settings: dict[str, Any]
) -> Evaluation:
    found = tabulate(journal.rows(), {k: v for each in finished for k, v in each.columns.items()})
    columns, count, skipped = found["examples"], found["count"], len(found["skipped"])
    for each in finished:
        settings = settings | each.settings
        for key, part in each.summarise(columns, journal).items():
            found[key] = found.get(key, {}) | part if isinstance(part, dict) else part
    examples, warnings = job.feed.examples, job.warnings + found.pop("warnings")
    notes = [*([] if job.is_labelled else [UNLABELLED]), *job.notes]
    notes += [*(job.classes.notes if job.classes else ()), *examples.notes]
    if examples.count is not None and count + skipped < examples.count:
        notes.append(f"This is a random sample of the {counted(examples.count)}.")
    if job.conditions.has_classes:
        warnings += job.targets.check(columns["label"], columns["predicted"])
    if not job.is_labelled:
        found["clean_accuracy"] = Mean(1.0, None, None)
    if skipped:
        warnings.append(f"{skipped:,} of {counted(count + skipped)} could not be read.")
    if blind := found["faults"].get("no_gradient"):
        warnings.append(f"{blind:,} of {counted(count)} {NO_GRADIENT_ADVICE}.")
    versions = {"qnorm_cuda": __version__, "python": platform.python_version()}
    versions |= {n: str(sys.modules[n].__version__) for n in LIBRARIES if sys.modules.get(n)}
    own_loss = {} if job.loss_value is None else {"loss_value": job.loss_value}
    return Evaluation(
        name=name,
        data=examples.description,
        labels=examples.label_source if job.is_labelled else None,
        notes=notes,
        warnings=list(dict.fromkeys(warnings)),
        settings=settings | own_loss | {"device": job.device.type, "backend": job.backend},
        versions=versions,
        **found,
    )


def _write_files(
    evaluation: Evaluation, job: Job, finished: list[Measurement], journal: Journal, folder: Path
) -> None:
    from .report import write_report

    class_name = job.classes.name if job.classes else str
    write_results(evaluation, folder)
    write_examples(evaluation, journal.rows(), class_name, folder)
    write_report(evaluation, finished, journal, class_name, folder)
    if job.inputs:
        job.inputs.join(evaluation.examples["index"].tolist())
