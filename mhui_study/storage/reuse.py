"""Find a finished job in an earlier run, and copy it into a new one."""

import shutil
from pathlib import Path
from typing import Any

from mhui_core.utils.files import write_atomically
from mhui_study.config.grid import Job
from mhui_study.storage.runs import (
    SCRATCH,
    Study,
    is_job_finished,
    list_finished_jobs,
    load_study,
    read_job_records,
)


def find_identical_job(study: Study, job: Job, key: str) -> Path | None:
    """Return the latest run directory, of any study, in which `job` finished with `key`."""
    run_directories = study.results_directory.glob("[!.]*/*/")
    for run_directory in sorted(run_directories, key=lambda path: path.name, reverse=True):
        notebook_paths = (
            run_directory / "notebooks" / str(job) / f"{name}.ipynb"
            for name in study.parameters.list_notebooks(job)
        )
        if (
            run_directory.name != SCRATCH
            and all(map(Path.exists, notebook_paths))
            and is_job_finished(run_directory, job, study.parameters, key)
        ):
            return run_directory
    return None


def compare_finished_jobs(
    study: Study, definitions: dict[str, Any], run_directory: Path
) -> dict[Job, list[str]]:
    """Return the scientific differences of each job of `study` that `run_directory` finished.

    They are names of parameters, data properties and entries of `definitions`, which describes
    the attack and scores of `study`. Code and execution settings are not compared. A job with no
    difference can be reused.
    """
    if run_directory.name == SCRATCH:
        raise ValueError(f"--reuse: {run_directory} may mix several runs; name a finished version")
    stored = load_study(run_directory, study.project_directory)
    if stored.parameters.kind != study.parameters.kind:
        raise ValueError(f"--reuse: {run_directory} has kind {stored.parameters.kind!r}")
    finished_jobs = set(list_finished_jobs(run_directory, stored.parameters))
    differences = {}
    for job in filter(finished_jobs.__contains__, study.parameters.jobs):
        record = {"attack": "fgsm"} | read_job_records(run_directory, job)[-1]
        expected = study.parameters.describe_job(job) | study.describe_data(job) | definitions
        actual = record | stored.parameters.describe_job(job) | stored.describe_data(job)
        differences[job] = _list_differences(expected, {key: actual.get(key) for key in expected})
    return differences


def copy_job(job: Job, source_directory: Path, target_directory: Path) -> None:
    """Copy the tables, records and executed notebooks of `job` between two run directories."""
    for name in ("cells", "notebooks"):
        for path in (source_directory / name / str(job)).glob("[!.]*.*"):
            with write_atomically(target_directory / path.relative_to(source_directory)) as copy:
                shutil.copyfile(path, copy)


def _list_differences(expected: Any, actual: Any, *path: str) -> list[str]:
    if not (isinstance(expected, dict) and isinstance(actual, dict)):
        return [] if expected == actual else [".".join(path)]
    return [
        difference
        for key in expected | actual
        for difference in _list_differences(expected.get(key), actual.get(key), *path, str(key))
    ]
