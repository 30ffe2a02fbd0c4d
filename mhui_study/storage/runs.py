"""A run directory, `results/<study>/<version>/`: its manifest and its jobs' records."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

from mhui_core.registry import METHODS
from mhui_study.config.grid import Job
from mhui_study.config.loading import parse_stored_parameters
from mhui_study.config.parameters import Parameters
from mhui_study.config.plugins import import_plugins
from mhui_study.storage.cache import Cache
from mhui_study.storage.records import read_record, verify_checksums, write_record
lazy from mhui_study.storage.provenance import collect_provenance  # It imports torch.

# The run directory of interactive notebooks, which is overwritten freely and never reused.
SCRATCH = "scratch"
# Starts the entry of `score_definitions` for a score from a plugin or an edited cell.
CUSTOM_SCORE_PREFIX = "custom code"


@dataclass(frozen=True)
class Study:
    """Validated parameters with their data: everything that a job needs from its run."""

    parameters: Parameters
    project_directory: Path
    results_directory: Path
    data: dict[str, dict[str, Any]]
    """Each data set's checksum and image counts, by label."""
    thread_count: int
    fresh: bool = False
    """Whether to ignore everything that other runs computed."""
    run_id: str = field(default_factory=lambda: uuid4().hex)

    @property
    def cache(self) -> Cache:
        """The cache of `results_directory`."""
        return Cache(self.results_directory, self.run_id, fresh=self.fresh)

    @property
    def plugin_files(self) -> dict[str, Path]:
        """The source file of each plugin module. The first access imports the plugins."""
        return import_plugins(self.parameters.plugins, self.project_directory)

    def describe_data(self, job: Job) -> dict[str, Any]:
        """Return the checksums and image counts of the data that `job` reads."""
        keys = ["checksum", "train_images", "calibration_images", "test_images"]
        keys += ["ood_checksum"] * METHODS[job.method].uses_ood
        return {key: self.data[job.dataset].get(key) for key in keys}


def create_run_directory(study: Study) -> Path:
    """Create a directory for `study`, named by the time in UTC and unique among concurrent runs."""
    parent = study.results_directory / study.parameters.name
    parent.mkdir(parents=True, exist_ok=True)
    timestamp = datetime.now(UTC).strftime("%Y-%m-%d-%H%M%S")
    for attempt in count(1):
        run_directory = parent / (timestamp if attempt == 1 else f"{timestamp}-{attempt}")
        with suppress(FileExistsError):
            run_directory.mkdir()
            break
    return run_directory


def get_scratch_directory(study: Study) -> Path:
    """Return the run directory that `study`'s notebooks write to when run interactively."""
    return study.results_directory / study.parameters.name / SCRATCH


def write_manifest(run_directory: Path, study: Study, definitions: dict[str, Any]) -> None:
    """Write the initial manifest of `study`; `definitions` describes its attack and scores."""
    parameters = study.parameters
    options = {method: parameters.get_method_options(method) for method in parameters.methods}
    manifest = {
        "study": parameters.name,
        "version": run_directory.name,
        "status": SCRATCH if run_directory.name == SCRATCH else "running",
        "run_id": study.run_id,
        "fresh": study.fresh,
        **collect_provenance(parameters.device, study.thread_count),
        **definitions,
        "seeds": parameters.seeds,
        "parameters": parameters.model_dump() | {"method_options": options},
        "display_names": parameters.get_display_names(),
        "data": study.data,
        "cells": {},
        "seconds": {},
    }
    write_record(run_directory / "manifest.json", manifest)


def read_manifest(run_directory: Path) -> dict[str, Any]:
    """Return the manifest of `run_directory`."""
    if not (run_directory / "manifest.json").is_file():
        raise FileNotFoundError(f"{run_directory} is not a run directory: it has no manifest.json")
    return read_record(run_directory / "manifest.json")


def update_manifest(run_directory: Path, **fields: Any) -> None:
    """Replace the top-level `fields` in the manifest of `run_directory`."""
    write_record(run_directory / "manifest.json", read_manifest(run_directory) | fields)


def load_study(run_directory: Path, project_directory: Path) -> Study:
    """Return the study stored in `run_directory`, without importing its plugins."""
    manifest = read_manifest(run_directory)
    return Study(
        parse_stored_parameters(manifest["parameters"]),
        project_directory,
        run_directory.parents[1],
        manifest["data"],
        manifest["threads"],
        fresh=manifest.get("fresh", False),
        run_id=manifest.get("run_id", ""),
    )


def get_job_directory(run_directory: Path, job: Job) -> Path:
    """Return the directory with the tables and records of `job`."""
    return run_directory / "cells" / str(job)


def read_job_records(run_directory: Path, job: Job) -> list[dict[str, Any]]:
    """Return the record of each notebook that saved tables for `job`, in notebook order."""
    paths = sorted(get_job_directory(run_directory, job).glob("[!.]*.json"))
    return [read_record(path) for path in paths]


def is_job_finished(
    run_directory: Path, job: Job, parameters: Parameters, key: str | None = None
) -> bool:
    """Return whether all notebooks of `job` saved intact tables under one key, `key` if given."""
    directory = get_job_directory(run_directory, job)
    notebooks = parameters.list_notebooks(job)
    try:
        # The stored list is complete even if the job's method is from a plugin that is absent.
        notebooks = read_record(directory / f"{notebooks[0]}.json").get("notebooks", notebooks)
        records = [read_record(directory / f"{name}.json") for name in notebooks]
    except OSError, ValueError:
        return False
    return all(
        record["key"] == (key or records[0]["key"])
        and verify_checksums(directory, record["tables"])
        for record in records
    )


def list_finished_jobs(run_directory: Path, parameters: Parameters) -> list[Job]:
    """Return the jobs of `parameters` that finished without an error in `run_directory`."""
    outcomes = read_manifest(run_directory)["cells"]
    return [
        job
        for job in parameters.jobs
        if "error" not in outcomes.get(str(job), {})
        and is_job_finished(run_directory, job, parameters)
    ]
