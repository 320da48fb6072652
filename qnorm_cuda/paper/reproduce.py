"""From an experiment to its files: plan the jobs, say their cost, do them, and report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm.auto import tqdm

from ..api import GraphChoice
from ..files import write_atomically
from ..messages import UsageError, require_extra
from ..workflows.folders import PROTOCOL, protocol_of, settings_of_work
from ..workflows.ranks import Ranks
from ..workflows.training.data import load_shared, split
from ..workflows.training.run import train
from ..workflows.wording import counted, duration
from .authors import find_checkpoints, run_name
from .cells import RUN, merge
from .experiments import Experiment
from .jobs import Job
from .measures import Measure
from .outputs import render
from .results import gather
from .scale import Scale


@dataclass(frozen=True)
class Reproduction:
    """The fields after `ranks` are the command's flags."""

    full: Experiment
    scale: Scale
    ranks: Ranks
    out: Path
    data: Path | None
    checkpoints: Path | None
    graphs: GraphChoice

    def run(self, rows: list[str], others: Sequence[Path], dry_run: bool) -> None:
        """Merges the cells of `others`, computes what `rows` lack, and reports every row found."""
        if self.full.is_figure:
            require_extra("train", "matplotlib")
        if not (jobs := [job for row in rows for job in self._jobs(row)]) and rows:
            raise UsageError(
                f"{self.checkpoints} has none of these rows. Each is looked for at any depth, as "
                "<run>/checkpoints/checkpoint_<epoch>.pth"
            )
        protocol = self._protocol(jobs, [self.out, *others])
        full = self.full.as_stored_by(protocol)
        small = self.scale.shrink(full)
        for job in () if others else jobs:  # before an earlier release's tables are set aside
            job.check(small.measures)
        if dry_run:
            return self._work(jobs, small.measures, dry_run=True)
        with self.ranks.claim(self.out, *RUN, {"protocol": protocol}):
            self.ranks.on_first(lambda: self._merge(others))
            self._work(jobs, small.measures, dry_run=False)
            return self.ranks.on_first(lambda: self._report(full, small))

    def _jobs(self, row: str) -> list[Job]:
        """One for each seed."""
        recipe, seeds = self.full.rows[row], self.scale.seeds or self.full.seeds
        files: Sequence[Path | None] = [None] * seeds
        if self.checkpoints is not None:
            settings = self.scale.settings(recipe, 0)
            if not (files := find_checkpoints(self.checkpoints, settings)[:seeds]):
                name = run_name(settings)
                self.ranks.say(f"Not found: {row}, a {settings.dataset} run named {name}")
        return [
            Job(self.out, recipe, self.scale.settings(recipe, seed), file)
            for seed, file in enumerate(files)
        ]

    def _protocol(self, jobs: list[Job], folders: list[Path]) -> int:
        """Today's, unless an earlier release left nothing to compute. Its table then stands."""
        stored = filter(None, (settings_of_work(folder, *RUN) for folder in folders))
        protocol = max(map(protocol_of, stored), default=PROTOCOL)
        measures = self.scale.shrink(self.full.as_stored_by(protocol)).measures
        if protocol >= PROTOCOL or any(job.missing(measures) for job in jobs):
            return PROTOCOL
        self.ranks.say(
            "An earlier release measured this, by its own default methods. To measure the same "
            "models by today's, --merge it into a new folder and name the --rows."
        )
        return protocol

    def _merge(self, others: Sequence[Path]) -> None:
        for other in others:
            self.ranks.say(f"Merged {merge(other, self.out)} cells from {other}")

    def _work(self, jobs: list[Job], measures: list[Measure], dry_run: bool) -> None:
        ranks = self.ranks
        for job in jobs:
            job.check(measures)
        if not (jobs := [job for job in jobs if job.missing(measures)]):
            ranks.say("Nothing is left to compute.")
            return
        dataset = jobs[0].settings.dataset
        test_set = load_shared(dataset, self.data, False, ranks)
        for job in jobs:
            job.check(measures, test_images=test_set.fingerprint())
        training_set = None if self.checkpoints else load_shared(dataset, self.data, True, ranks)
        splits = {job: training_set and split(job.settings, training_set, test_set) for job in jobs}
        passes = sum(job.passes(measures, splits[job], test_set) for job in jobs)
        seconds = passes * jobs[0].seconds_per_pass(ranks.device) / ranks.size
        cells = sum(len(job.missing(measures)) for job in jobs)
        ranks.say(
            f"To do: {counted(cells, 'measure')} of {counted(len(jobs), 'model')}, "
            f"{tqdm.format_sizeof(passes)} passes: roughly {duration(seconds)} on {ranks.size} × "
            f"{ranks.device.type}. The same command resumes; --quick, --rows and --limit do less."
        )
        for number, job in enumerate(() if dry_run else jobs, start=1):
            ranks.say(f"\n{job.folder.name} ({number} of {len(jobs)})")
            file = job.checkpoint
            if images := splits[job]:
                file = train(
                    job.settings,
                    images,
                    job.training_folder,
                    ranks,
                    graphs=self.graphs,
                    may_collapse=True,
                )
            assert file is not None
            job.measure(measures, file, test_set, ranks, self.graphs)

    def _report(self, full: Experiment, small: Experiment) -> None:
        contents = render(small, *gather(full, small, self.out))
        paths = [self.out / f"{full.name.replace(' ', '')}.{suffix}" for suffix in contents]
        for path, content in zip(paths, contents.values(), strict=True):
            write_atomically(path, content)
        self.ranks.say(f"\n{contents['md'].decode()}\nWritten: {', '.join(map(str, paths))}")
