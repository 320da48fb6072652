"""Taking a job through its measurements in a folder: the forecast, the work, and the files."""

import itertools
import math
import platform
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ... import __version__
from ...api import NO_GRADIENT_ADVICE
from ...messages import UsageError, warn
from ...zoo.examples import printable
from ..feed import SAMPLE
from ..folders import require_same
from ..journal import Journal, Row
from ..ranks import Ranks
from ..sweep import sweep_indices
from ..wording import counted, duration
from .batch import Batch
from .evaluation import Evaluation
from .gallery import Gallery, SavedInputs
from .job import Job
from .measurement import Measurement
from .measurements import KINDS, may_become
from .results import write_examples, write_results
from .summary import WITHHELD, Mean, tabulate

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


class Run:
    """Every rank makes one, and calls `finish`."""

    def __init__(
        self, job: Job, asked: list[Measurement], folder: Path, ranks: Ranks, wishes: Wishes
    ) -> None:
        self.job, self.asked, self.ranks, self.wishes = job, asked, ranks, wishes
        self.folder, self.journal, self.gallery = folder, Journal(folder / "journal"), Gallery()
        self.settings, inputs = job.settings(), SavedInputs(folder)
        others = ranks.gather(self.settings)
        if differing := {k for other in others for k in other if other[k] != self.settings[k]}:
            raise UsageError(
                f"the ranks differ in their {' and '.join(sorted(differing))}: give each the same "
                "model and all the data, in the same order. They share it out themselves"
            )
        # Inputs that were saved before must keep up with a stronger attack.
        is_saving = wishes.save_inputs or inputs.folder.exists()
        self.inputs = inputs if is_saving and any(each.attacks for each in asked) else None
        self._warned, self._is_behaviour_saved = set(job.warnings), False

    def finish(self) -> Evaluation:
        job, ranks, indices = self.job, self.ranks, self.job.feed.indices
        with ranks.claim(self.folder, FORMAT, VERSION, self.settings):
            ranks.on_first(lambda: require_unmixed(self.folder, self.asked))
            ranks.on_first(lambda: job.require_same_behaviour(self.journal.rows()))
            ranks.warn(*job.warnings)
            # So that a long run with wrong labels can be stopped. A short one warns at its end.
            if indices is None or len(indices) > 2 * SAMPLE:
                ranks.warn(*(f"In a first sample: {doubt}" for doubt in job.first_doubts))
            batch_size = job.batch_size(ranks.size)
            if self.wishes.progress:
                print(self._forecast(batch_size), file=sys.stderr)
            sweep_indices(
                self.work,
                indices or itertools.count(),
                self.journal.folder,
                ranks,
                batch_size=batch_size,
                progress="evaluating" if self.wishes.progress else None,
                is_done=lambda row: not self._pending(row),
            )
            evaluation = self._conclude(finished := self._finished())
            if self.wishes.keep:
                ranks.on_first(lambda: self._write_files(evaluation, finished))
        ranks.warn(*(text for text in evaluation.warnings if text not in self._warned))
        return evaluation

    def work(self, rows: list[Row]) -> list[Row]:
        job, by_index = self.job, {row["index"]: row for row in rows}
        read = job.feed.read(by_index)
        if rows := [by_index[index] for index in read.indices]:
            with job.watching(read.indices) as warnings:
                self._measure(job.open(read, rows))
            for text in (text for text in warnings if text not in self._warned):
                self._warned.add(text)
                warn(text)
            # A batch's first row saves these, for whichever process concludes.
            if warnings:
                rows[0].setdefault("warnings", []).extend(warnings)
            if not self._is_behaviour_saved:
                rows[0].setdefault("behaviour", job.behaviour)
                self._is_behaviour_saved = True
        rows += ({"index": index, "skipped": cause} for index, cause in read.skipped.items())
        return [row | {"name": job.feed.examples.name(row["index"])} for row in rows]

    def _is_lost(self, row: Row) -> bool:
        """An input that was not saved must be found again."""
        return bool(self.inputs and not self.inputs.path(row).exists())

    def _pending(self, row: Row) -> set[str]:
        """The names of the measurements that an example still needs."""
        if "skipped" in row:
            return set()
        is_lost = self._is_lost(row)
        return {m.name for m in self.asked if (is_lost and m.attacks) or not m.is_done(row)}

    def _measure(self, batch: Batch) -> None:
        pending = list(map(self._pending, batch.rows))
        for row in filter(self._is_lost, batch.rows):
            row.pop("strongest", None)
        for each in self.asked:
            if part := batch.only(each.name in names for names in pending):
                each.measure(part)
                for row in part.rows:
                    row.setdefault("done", {})[each.name] = each.settings
            if self.wishes.keep and each.exhibit:
                self.gallery.illustrate(each.exhibit, batch)
        batch.reconcile()
        if self.inputs:
            self.inputs.keep(batch)

    def _forecast(self, batch_size: int) -> str:
        """For a stream, whose length is unknown, it is of a thousand examples."""
        begun, done, needed = 0, 0, set[str]()
        for row in self.journal.rows():
            needed.update(pending := self._pending(row))
            begun, done = begun + 1, done + (not pending)
        indices, size, device = self.job.feed.indices, self.ranks.size, self.job.device
        if not (left := 1000 if indices is None else len(indices) - done):
            return f"All {counted(done)} were measured before."
        has_new = indices is None or begun < len(indices)
        passes = math.ceil(sum(m.passes() for m in self.asked if has_new or m.name in needed))
        seconds = passes * self.job.seconds_a_pass(batch_size) * math.ceil(left / size)
        resumed = f"Resuming after {counted(done)}. " if done else ""
        examples = f"every {counted(left)}" if indices is None else counted(left)
        where = device if size == 1 else f"{size} {device.type} ranks"
        advice = " --limit and --measure make it shorter." if seconds > 600 else ""
        return (
            f"{resumed}Cost: {examples} × up to {passes:,} passes = {left * passes:,} passes, "
            f"which would take roughly {duration(seconds)} on {where}.{advice}"
        )

    def _finished(self) -> list[Measurement]:
        """This call's measurements, and those that others finished, at their largest budgets."""
        found = {}
        for name, settings in _begun_in(self.journal):
            each = KINDS[name](self.job.conditions, **settings)
            if all("skipped" in row or each.is_done(row) for row in self.journal.rows()):
                found[name] = each
        found |= {each.name: each for each in self.asked}
        return [found[name] for name in KINDS if name in found]

    def _conclude(self, finished: list[Measurement]) -> Evaluation:
        job, data, classes = self.job, self.job.feed.examples, self.job.targets.classes
        settings = self.settings | {k: v for each in finished for k, v in each.settings.items()}
        settings |= {} if job.loss_value is None else {"loss_value": job.loss_value}
        columns = {k: v for each in finished for k, v in each.columns.items()}
        found = tabulate(self.journal.rows(), columns, settings.get("q", ()))
        examples, count, skipped = found["examples"], found["count"], len(found["skipped"])
        for each in finished:
            for key, part in each.summarise(examples).items():
                found[key] = found.get(key, {}) | part if isinstance(part, dict) else part
        notes = [*job.notes, *(classes.notes if classes else ()), *data.notes]
        warnings = job.warnings + found.pop("warnings")
        if data.count is not None and count + skipped < data.count:
            notes.append(f"This is a random sample of the {counted(data.count)}.")
        if job.conditions.has_classes:
            warnings += job.targets.check(examples["label"], examples["predicted"])
        if not job.is_labelled:
            notes.insert(0, UNLABELLED)
            found["clean_accuracy"] = Mean(1.0, None, None)
        if skipped:
            warnings.append(f"{skipped:,} of {counted(count + skipped)} could not be read.")
        if blind := found["faults"].get("no_gradient"):
            warnings.append(f"{blind:,} of {counted(count)} {NO_GRADIENT_ADVICE}.")
            faults = (row.get("faults", ()) for row in self.journal.rows() if row.get("robust"))
            if "robust_accuracy" in found and any("no_gradient" in names for names in faults):
                found["robust_accuracy"] = WITHHELD
        versions = {"qnorm_cuda": __version__, "python": platform.python_version()}
        versions |= {n: str(sys.modules[n].__version__) for n in LIBRARIES if sys.modules.get(n)}
        return Evaluation(
            name=printable(self.wishes.name or job.feed.classifier.name),
            data=data.description,
            labels=data.label_source if job.is_labelled else None,
            notes=notes,
            warnings=list(dict.fromkeys(warnings)),
            settings=settings | {"device": job.device.type, "backend": job.backend},
            versions=versions,
            **found,
        )

    def _write_files(self, evaluation: Evaluation, finished: list[Measurement]) -> None:
        from .report import write_report

        class_name = classes.name if (classes := self.job.targets.classes) else str
        write_results(evaluation, self.folder)
        write_examples(evaluation, self.journal.rows(), class_name, self.folder)
        write_report(evaluation, finished, self.journal, class_name, self.folder)
        if self.inputs:
            self.inputs.join(evaluation.examples["index"].tolist())


def require_unmixed(folder: Path, asked: list[Measurement]) -> None:
    """Refuses settings under which a folder's measurement would be finished in another way."""
    given = {name: value for each in asked for name, value in each.settings.items()}
    for _, stored in _begun_in(Journal(folder / "journal")):
        fixed = [n for n in stored if n in given and not may_become(n, stored[n], given[n])]
        require_same(stored, {name: given[name] for name in fixed}, folder)


def _begun_in(journal: Journal) -> list[tuple[str, dict[str, Any]]]:
    """Each measurement that has saved work, by its name and its settings. Larger budgets last."""
    found: list[tuple[str, dict[str, Any]]] = []
    for row in journal.rows():
        found += [each for each in row.get("done", {}).items() if each not in found]
    return sorted(found, key=lambda each: sum(v for v in each[1].values() if isinstance(v, int)))
