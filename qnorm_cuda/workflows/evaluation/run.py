"""Taking a job through its folder: the forecast, the sweep, and the files at the end."""

import functools
import itertools
import platform
import sys
from pathlib import Path
from typing import Any

from ... import __version__
from ...api import NO_GRADIENT_ADVICE
from ...messages import UsageError
from ...zoo.examples import printable
from ..feed import SAMPLE
from ..journal import Journal
from ..ranks import Ranks
from ..sweep import sweep_indices
from ..wording import counted, duration
from .evaluation import Evaluation
from .examples_csv import write_examples
from .gallery import most_fragile
from .job import Job
from .results import write_results
from .risks import risks_of
from .summary import Mean, near_chance, summarise

FORMAT, VERSION = "qnorm-cuda evaluation", 3
LIBRARIES = ("torch", "numpy", "PIL", "torchvision", "timm", "transformers")
UNLABELLED = (
    "There are no labels, so the model's prediction on each clean input stands in for one. Clean "
    "accuracy is then 100% by definition, and the others say how often it keeps its answer."
)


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


def run_job(
    job: Job, folder: Path, ranks: Ranks, *, name: str | None, keep: bool, progress: bool
) -> Evaluation:
    """With `keep` off, the folder is scratch and gets only the journal."""
    settings, journal = shared_settings(job, ranks), Journal(folder / "journal")
    with ranks.claim(folder, FORMAT, VERSION, settings):
        ranks.on_first(lambda: job.require_same_behaviour(journal.rows()))
        ranks.warn(*job.warnings, *_early_warnings(job))
        batch_size = job.batch_size(ranks.size)
        if progress and ranks.is_first:
            print(_forecast(job, journal, batch_size, ranks), file=sys.stderr)
        journal = sweep_indices(
            functools.partial(job.work, with_pictures=keep),
            job.feed.indices or itertools.count(),
            journal.folder,
            ranks,
            batch_size=batch_size,
            progress="evaluating" if progress else None,
        )
        evaluation = _conclude(job, journal, printable(name or job.feed.classifier.name), settings)
        if keep:
            ranks.on_first(lambda: _write_files(evaluation, job, journal, folder))
    ranks.warn(*(text for text in evaluation.warnings if text not in job.given))
    return evaluation


def _early_warnings(job: Job) -> list[str]:
    """So that a long run with wrong labels can be stopped. A short one warns at its end."""
    indices = job.feed.indices
    if indices is not None and len(indices) <= 2 * SAMPLE:
        return []
    found = []
    if job.classes and job.sample_offsets is not None:
        found = near_chance(job.sample_offsets, job.classes.count)
    found += [f"an example {NO_GRADIENT_ADVICE}."] * job.lacks_gradient
    return [f"In a first sample: {message}" for message in found]


def _forecast(job: Job, journal: Journal, batch_size: int, ranks: Ranks) -> str:
    done, passes = sum(1 for _ in journal.rows()), job.protocol.passes
    resumed = f"Resuming after {counted(done)}. " if done else ""
    about = "roughly" if job.protocol.tolerance is None else "at worst"
    where = job.device if ranks.size == 1 else f"{ranks.size} {job.device.type} ranks"
    if job.feed.indices is None:
        each = duration(1000 * job.seconds_an_example(batch_size) / ranks.size)
        cost = f"up to {passes:,} passes an example"
        return f"{resumed}Cost: {cost}, {about} {each} a thousand on {where}."
    if not (left := len(job.feed.indices) - done):
        return f"All {counted(done)} were measured before."
    seconds = job.seconds_an_example(batch_size) * -(-left // ranks.size)
    advice = " --limit and --budget make it shorter." if seconds > 600 else ""
    return (
        f"{resumed}Cost: {counted(left)} × up to {passes:,} passes = {left * passes:,} passes, "
        f"{about} {duration(seconds)} on {where}.{advice}"
    )


def _conclude(job: Job, journal: Journal, name: str, settings: dict[str, object]) -> Evaluation:
    found = summarise(journal.rows(), job.protocol.q, job.protocol.draws)
    examples, count, skipped = job.feed.examples, found["count"], len(found["skipped"])
    notes = [*([] if job.is_labelled else [UNLABELLED]), *job.notes]
    notes += [*(job.classes.notes if job.classes else ()), *examples.notes]
    if examples.count is not None and count + skipped < examples.count:
        notes.append(f"This is a random sample of the {counted(examples.count)}.")
    late = []
    if job.classes and "predicted" in (columns := found["examples"]):
        job.targets.require_aligned(columns["label"], columns["predicted"])
        late = near_chance(columns["label"] - columns["predicted"], job.classes.count)
    if not job.protocol.has_worst_case:
        del found["adversarial_loss"]
    if not job.is_labelled:
        found["clean_accuracy"] = Mean(1.0, None, None)
    if skipped:
        late.append(f"{skipped:,} of {counted(count + skipped)} could not be read.")
    if blind := found["flags"][job.protocol.q[0]].get("no_gradient"):
        late.append(f"{blind:,} of {counted(count)} {NO_GRADIENT_ADVICE}.")
    warnings = list(dict.fromkeys(job.warnings + found.pop("warnings") + late))
    versions = {"qnorm_cuda": __version__, "python": platform.python_version()}
    versions |= {n: str(sys.modules[n].__version__) for n in LIBRARIES if sys.modules.get(n)}
    own_loss = {} if job.loss_value is None else {"loss_value": job.loss_value}
    return Evaluation(
        name=name,
        data=examples.description,
        labels=examples.label_source if job.is_labelled else None,
        risks=risks_of(found["examples"], job.protocol.rho, job.protocol.alpha) or None,
        notes=notes,
        warnings=warnings,
        settings=settings | own_loss | {"device": job.device.type, "backend": job.backend},
        versions=versions,
        **found,
    )


def _write_files(evaluation: Evaluation, job: Job, journal: Journal, folder: Path) -> None:
    from .report import write_report

    write_results(evaluation, folder)
    write_examples(journal.rows(), job.protocol.q, job.classes, folder)
    write_report(evaluation, most_fragile(journal.rows()), job.classes, folder)
