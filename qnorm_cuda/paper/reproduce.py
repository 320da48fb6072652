"""From an experiment to its files: plan the jobs, say their cost, do them, and report."""

from pathlib import Path

from tqdm.auto import tqdm

from ..api import GraphChoice
from ..messages import UsageError, require_extra
from ..workflows.folders import PROTOCOL, protocol_of, settings_of_work
from ..workflows.ranks import Ranks
from ..workflows.training.data import load_shared
from ..workflows.wording import counted, duration
from .authors import find_checkpoints, run_name
from .cells import RUN, cell_path
from .experiments import Experiment
from .jobs import RowJob, seconds_per_pass
from .merging import merge
from .outputs import write_outputs
from .results import gather
from .scale import Scale


def plan(
    experiment: Experiment,
    rows: list[str],
    scale: Scale,
    run: Path,
    checkpoints: Path | None,
    ranks: Ranks,
) -> list[RowJob]:
    """A job for each row and seed."""
    jobs, small = [], scale.shrink(experiment)
    for row in rows:
        recipe = experiment.rows[row]
        sources: list[Path | None] = [None] * small.seeds
        if checkpoints is not None:
            settings = scale.settings(recipe, 0)
            if not (sources := [*find_checkpoints(checkpoints, settings)[: small.seeds]]):
                ranks.say(f"Not found: {row}, a {settings.dataset} run named {run_name(settings)}")
        jobs += [
            RowJob(run, recipe, scale.settings(recipe, seed), source, small.measures)
            for seed, source in enumerate(sources)
        ]
    if rows and not jobs:
        raise UsageError(
            f"{checkpoints} has none of these rows. Each is looked for at any depth, as "
            "<run>/checkpoints/checkpoint_<epoch>.pth"
        )
    return jobs


def protocol_to_report(
    experiment: Experiment, scale: Scale, jobs: list[RowJob], folders: list[Path]
) -> int:
    """Today's, unless an earlier release left nothing to compute. Its table then stands."""
    stored = filter(None, (settings_of_work(folder, *RUN) for folder in folders))
    protocol = max(map(protocol_of, stored), default=PROTOCOL)
    measures = scale.shrink(experiment.as_stored_by(protocol)).measures
    is_finished = all(cell_path(job.folder, m).exists() for job in jobs for m in measures)
    return min(protocol, PROTOCOL) if is_finished else PROTOCOL


def reproduce(
    experiment: Experiment,
    rows: list[str],
    scale: Scale,
    run: Path,
    ranks: Ranks,
    *,
    data: Path | None = None,
    checkpoints: Path | None = None,
    others: list[Path] | None = None,
    dry_run: bool = False,
    graphs: GraphChoice = "auto",
) -> None:
    """Merges the cells of `others`, computes what `rows` lack, and reports every row found."""
    if experiment.kind == "figure":
        require_extra("train", "matplotlib")
    jobs = plan(experiment, rows, scale, run, checkpoints, ranks)
    protocol = protocol_to_report(experiment, scale, jobs, [run, *(others or ())])
    if protocol < PROTOCOL:
        for job in jobs:
            job.require_same_model()
        experiment, jobs = experiment.as_stored_by(protocol), []
        ranks.say(
            "An earlier release measured this, by its own default methods. To measure the same "
            "models by today's, --merge it into a new folder and name the --rows."
        )

    def report() -> None:
        results = gather(experiment, scale, run)
        files = ", ".join(map(str, write_outputs(results, run)))
        ranks.say(f"\n{(run / f'{results.stem}.md').read_text('utf-8')}\nWritten: {files}")

    def merge_others() -> None:
        for other in others or ():
            ranks.say(f"Merged {merge(other, run)} cells from {other}")

    for job in () if others else jobs:  # before an earlier release's tables are set aside
        job.check()
    if dry_run:
        work(jobs, data, ranks, dry_run=True)
        return
    with ranks.claim(run, *RUN, {"protocol": protocol}):
        ranks.on_first(merge_others)
        work(jobs, data, ranks, graphs=graphs)
        ranks.on_first(report)


def work(
    jobs: list[RowJob],
    data: Path | None,
    ranks: Ranks,
    dry_run: bool = False,
    graphs: GraphChoice = "auto",
) -> None:
    for job in jobs:
        job.check()
    if not (jobs := [job for job in jobs if job.missing]):
        ranks.say("Nothing is left to compute.")
        return
    settings, trains = jobs[0].settings, jobs[0].checkpoint is None
    test_set = load_shared(settings.dataset, data, False, ranks)
    for job in jobs:
        job.check(test_set)
    training_set = load_shared(settings.dataset, data, True, ranks) if trains else None
    passes = sum(job.passes(training_set, test_set) for job in jobs)
    seconds = passes * seconds_per_pass(jobs[0], ranks.device) / ranks.size
    measures = sum(len(job.missing) for job in jobs)
    ranks.say(
        f"To do: {counted(measures, 'measure')} of {counted(len(jobs), 'model')}, "
        f"{tqdm.format_sizeof(passes)} passes: roughly {duration(seconds)} on {ranks.size} × "
        f"{ranks.device.type}. The same command resumes; --quick, --rows and --limit do less."
    )
    for number, job in enumerate(() if dry_run else jobs, start=1):
        ranks.say(f"\n{job.folder.name} ({number} of {len(jobs)})")
        job.do(training_set, test_set, ranks, graphs)
