"""Run a study: every job that cannot be reused, then the report notebook."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from mhui_study.config.grid import Job
from mhui_study.config.project import format_relative_path, get_notebook_path
from mhui_study.experiments.context import JobContext
from mhui_study.experiments.definitions import Definitions
from mhui_study.runner.execution import NotebookError, execute_notebook
from mhui_study.runner.kernel import open_kernel
from mhui_study.storage.reuse import compare_finished_jobs, copy_job, find_identical_job
from mhui_study.storage.runs import (
    Study,
    create_run_directory,
    get_scratch_directory,
    is_job_finished,
    read_job_records,
    update_manifest,
    write_manifest,
)

KEY_MISMATCH_MESSAGE = (
    "a notebook saved no tables under the job's key; was the code edited during the run, "
    "or does a cell change a definition after its use or inside a function?"
)

type Outcome = dict[str, Any]
"""A job's entry in the manifest."""


@dataclass(frozen=True)
class Task:
    """The `notebooks` of `job`, or with no job the report. A Dask worker needs nothing else."""

    project_directory: Path
    run_directory: Path
    notebooks: Sequence[str]
    job: Job | None = None

    def run(self, environment: Mapping[str, str] | None = None) -> Outcome:
        """Run the notebooks in a new kernel with `environment`; return `seconds` and `error`."""
        seconds: dict[str, float] = {}
        inputs = {"version": format_relative_path(self.run_directory, self.project_directory)}
        inputs |= self.job._asdict() if self.job else {}
        output_directory = self.run_directory / "notebooks" / str(self.job or "")
        try:
            with open_kernel(self.project_directory, environment) as kernel:
                for name in self.notebooks:
                    start, path = perf_counter(), get_notebook_path(self.project_directory, name)
                    execute_notebook(path, output_directory / path.name, inputs, kernel)
                    seconds[name] = round(perf_counter() - start, 1)
        except (NotebookError, OSError, ValueError) as error:
            return {"seconds": seconds, "error": str(error)}
        return {"seconds": seconds}


type Executor = Callable[[Mapping[Job, Task]], Iterator[tuple[Job, Outcome]]]


@dataclass(frozen=True)
class JobPlan:
    """What a run does for one job: copy it from `source_directory`, or else compute it."""

    key: str
    source_directory: Path | None
    rejections: Sequence[str]
    """Why each `--reuse` version that finished the job does not supply it."""


def run_sequentially(tasks: Mapping[Job, Task]) -> Iterator[tuple[Job, Outcome]]:
    """Run `tasks` one at a time on this machine, and yield each job with its outcome."""
    for number, (job, task) in enumerate(tasks.items(), 1):
        print(f"[{number}/{len(tasks)}] {job}", flush=True)
        yield job, task.run()


def plan_jobs(study: Study, reuse_directories: Sequence[Path] = ()) -> dict[Job, JobPlan]:
    """Return a plan per job of `study`.

    A job comes from the first of `reuse_directories` that has it with the same scientific
    parameters, or else from a run that has it with the same key.
    """
    definitions = Definitions(study).describe()
    comparisons = {
        path: compare_finished_jobs(study, definitions, path) for path in reuse_directories
    }
    plans = {}
    for job in study.parameters.jobs:
        key = JobContext(study, job, get_scratch_directory(study)).compute_job_key()
        differences = {path: jobs[job] for path, jobs in comparisons.items() if job in jobs}
        source = next((path for path, names in differences.items() if not names), None)
        rejections = [
            f"not reused from {path.name}, which differs in {', '.join(names)}"
            for path, names in differences.items()
            if not source
        ]
        if not source and not study.fresh:
            source = find_identical_job(study, job, key)
        plans[job] = JobPlan(key, source, rejections)
    return plans


def run_jobs(
    study: Study,
    run_directory: Path,
    plans: Mapping[Job, JobPlan],
    executor: Executor = run_sequentially,
) -> dict[str, Outcome]:
    """Carry out `plans` in `run_directory`, and return the outcomes that its manifest records."""
    parameters, outcomes, tasks = study.parameters, dict[str, Outcome](), {}

    def record_outcome(job: Job, outcome: Outcome) -> None:
        if "error" not in outcome:
            record = read_job_records(run_directory, job)[-1]
            outcome |= {"git": record["git"], "hardware": record["hardware"]}
            if outcome["status"] == "computed":
                outcome["cached"] = record["cached"]
        outcomes[str(job)] = outcome
        update_manifest(run_directory, cells=outcomes)
        print(f"{job}: {_format_outcome(outcome)}", flush=True)

    for job, plan in plans.items():
        for rejection in plan.rejections:
            print(f"{job}: {rejection}", flush=True)
        if not study.fresh and is_job_finished(run_directory, job, parameters, plan.key):
            continue
        if plan.source_directory:
            copy_job(job, plan.source_directory, run_directory)
            source = format_relative_path(plan.source_directory, study.results_directory)
            record_outcome(job, {"status": "reused", "from": source})
        else:
            notebooks = parameters.list_notebooks(job)
            tasks[job] = Task(study.project_directory, run_directory, notebooks, job)
    for job, outcome in executor(tasks) if tasks else ():
        if not is_job_finished(run_directory, job, parameters, plans[job].key):
            outcome.setdefault("error", KEY_MISMATCH_MESSAGE)
        record_outcome(job, {"status": "failed" if "error" in outcome else "computed", **outcome})
    return outcomes


def run_study(
    study: Study, executor: Executor = run_sequentially, reuse_directories: Sequence[Path] = ()
) -> tuple[Path, list[str]]:
    """Run `study` into a new run directory; return that and a message per failed notebook."""
    start, plans = perf_counter(), plan_jobs(study, reuse_directories)
    run_directory = create_run_directory(study)
    write_manifest(run_directory, study, Definitions(study).describe())
    print(f"Writing {run_directory}", flush=True)
    try:
        outcomes = run_jobs(study, run_directory, plans, executor)
        if any("error" not in outcome for outcome in outcomes.values()):
            notebooks = [study.parameters.report_notebook]
            outcomes["report"] = Task(study.project_directory, run_directory, notebooks).run()
    except KeyboardInterrupt:
        update_manifest(run_directory, status="interrupted")
        raise
    seconds: Counter[str] = Counter()
    for outcome in outcomes.values():
        seconds.update(outcome.get("seconds", {}))
    totals = {**seconds, "total": perf_counter() - start}
    failures = [f"{name}: {item['error']}" for name, item in outcomes.items() if "error" in item]
    update_manifest(
        run_directory,
        status="failed" if failures else "finished",
        seconds={name: round(total, 1) for name, total in totals.items()},
    )
    return run_directory, failures


def _format_outcome(outcome: Outcome) -> str:
    if outcome["status"] == "reused":
        return f"reused from {outcome['from']}"
    if outcome["status"] == "failed":
        return f"FAILED: {outcome['error']}"
    cached = f", reusing the cached {', '.join(outcome['cached'])}" if outcome["cached"] else ""
    return f"computed in {sum(outcome['seconds'].values()):.0f} s{cached}"
