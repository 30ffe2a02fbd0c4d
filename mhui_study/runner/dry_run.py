"""List what a run would do, without computing, downloading or writing anything."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from mhui_core.data.downloads import get_data_directory
from mhui_core.registry import METHODS, OFFICIAL_FILENAMES
from mhui_study.config.display_names import format_count
from mhui_study.config.grid import Exclusion, Job
from mhui_study.config.parameters import Parameters
from mhui_study.config.project import format_relative_path
from mhui_study.experiments.context import JobContext
from mhui_study.experiments.study import prepare_study
from mhui_study.experiments.sweep import compute_stage_keys
from mhui_study.runner.run import plan_jobs
from mhui_study.storage.runs import Study, get_scratch_directory


def describe_planned_work(
    parameters: Parameters,
    project_directory: Path,
    results_directory: Path,
    *,
    fresh: bool,
    reuse_directories: Sequence[Path],
) -> Iterator[str]:
    """Yield a line per job of `parameters`, and a total; the arguments are those of a run."""
    downloads = {
        job: names for job in parameters.jobs if (names := _list_downloads(parameters, job))
    }
    exclusions = parameters.exclude + tuple(Exclusion(**job._asdict()) for job in downloads)
    available = parameters.model_copy(update={"exclude": exclusions})
    study = prepare_study(available, project_directory, results_directory, fresh=fresh)
    plans = plan_jobs(study, reuse_directories)
    for job in parameters.jobs:
        work = f"run {', '.join(parameters.list_notebooks(job))}"
        if job in downloads:
            yield f"{job}: download {' and '.join(downloads[job])}, then {work}"
        elif source := plans[job].source_directory:
            yield f"{job}: reuse from {format_relative_path(source, results_directory)}"
        else:
            if stages := _list_cached_stages(study, job):
                work += f", reusing the cached {', '.join(stages)}"
            yield "; ".join([f"{job}: {work}", *plans[job].rejections])
    yield f"{format_count(len(parameters.jobs), 'job')}, then {parameters.report_notebook}"


def _list_downloads(parameters: Parameters, job: Job) -> list[str]:
    sources = [parameters.get_dataset_source(job.dataset)]
    if METHODS[job.method].uses_ood:
        sources.append(parameters.ood_datasets[job.dataset])
    return [
        source
        for source in sources
        if source in OFFICIAL_FILENAMES and not (get_data_directory() / f"{source}.npz").exists()
    ]


def _list_cached_stages(study: Study, job: Job) -> list[str]:
    """Only the sweep's stage keys are known before its notebooks run."""
    if study.fresh or study.parameters.kind != "sweep":
        return []
    keys = compute_stage_keys(JobContext(study, job, get_scratch_directory(study)))
    return [
        stage if study.cache.read_record(key) else f"{stage} checkpoint"
        for stage, key in keys.items()
        if study.cache.read_record(key) or study.cache.has_checkpoint(key)
    ]
