"""What a study notebook calls to turn its parameters cell into a job or a run."""

import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from textwrap import dedent
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import Markdown

from mhui_study.config.grid import Exclusion, Job
from mhui_study.config.loading import parse_parameters, read_values
from mhui_study.config.project import find_parameter_file, find_project_directory
from mhui_study.config.values import get_dataset_label, suggest_choice
from mhui_study.experiments.context import JobContext
from mhui_study.experiments.definitions import Definitions
from mhui_study.experiments.study import prepare_study
from mhui_study.runner.kernel import BATCH_VARIABLE
from mhui_study.runner.run import plan_jobs, run_jobs
from mhui_study.storage.provenance import configure_torch
from mhui_study.storage.runs import (
    SCRATCH,
    Study,
    get_scratch_directory,
    load_study,
    write_manifest,
)

# The names that papermill assigned since the last call of `_select_overrides`.
_injected_names: list[str] = []


def open_job(
    *, params: str, results: str, version: str | None, kind: str = "sweep", **values: Any
) -> JobContext:
    """Return the job that a notebook of the experiment `kind` works on.

    The study is the stored run `version`, or else the parameter file `params` with the results
    directory `results`. Among `values`, `dataset`, `backbone`, `method` and `seed` select the first
    matching job, `fresh` ignores the cache, and the others override parameters; None is skipped.
    Under `mhui run` there are no overrides. Otherwise the job saves to the scratch directory.
    """
    values = _select_overrides(values)
    selection = {field: values.pop(field) for field in Job._fields if field in values}
    if version and os.environ.get(BATCH_VARIABLE):
        run_directory = _resolve_path(version)
        study = load_study(run_directory, find_project_directory())
    else:
        study = _start_scratch_run(params, results, version, kind, values, selection)
        run_directory = get_scratch_directory(study)
    _ = study.plugin_files  # Imports the plugins.
    context = JobContext(
        study, next(filter(Exclusion(**selection).matches, study.parameters.jobs)), run_directory
    )
    configure_torch(study.thread_count)
    # This reads the source files, so that any later edit of the imported code is detected.
    context.compute_job_key()
    return context


def open_run_directories(
    *, params: str, results: str, version: str | None, kind: str = "sweep", **values: Any
) -> tuple[Path, Path]:
    """Return the run directory that a report notebook reads, and the one that it writes.

    The arguments are those of `open_job`. Unless `version` is given without overrides, the
    missing jobs run first.
    """
    values = _select_overrides(values)
    if version and os.environ.get(BATCH_VARIABLE):
        return _resolve_path(version), _resolve_path(version)
    if version and not values:
        return _resolve_path(version), _resolve_path(version).with_name(SCRATCH)
    study = _start_scratch_run(params, results, version, kind, values, {})
    run_directory = get_scratch_directory(study)
    run_jobs(study, run_directory, plan_jobs(study))
    return run_directory, run_directory


def format_source(*functions: Callable[..., Any]) -> Markdown:
    """Return the source code of `functions`, for display in a notebook."""
    sources = []
    for function in functions:
        try:
            sources.append(dedent(inspect.getsource(function)))
        except OSError, TypeError:  # A partial or a callable object has no source.
            sources.append(f"# {type(function).__name__} object\n")
    return Markdown(f"```python\n{'\n\n'.join(sources)}```")


def _select_overrides(values: dict[str, Any]) -> dict[str, Any]:
    """Return the `values` that are not None; `ValueError` if papermill set an undeclared name."""
    declared_names = ["params", "results", "version", "kind", *values]
    unknown_names = [name for name in _injected_names if name not in declared_names]
    _injected_names.clear()
    for name in unknown_names:
        raise ValueError(f"{name}: unknown parameter; {suggest_choice(name, declared_names)}")
    return {key: value for key, value in values.items() if value is not None}


def _record_injected_names(cell: Any) -> None:
    """Papermill only warns about an undeclared name, and injects it in a cell with this heading."""
    if cell.raw_cell.startswith("# Parameters\n"):
        _injected_names[:] = re.findall(r"^([^\s#=]+) = ", cell.raw_cell, re.MULTILINE)


def _start_scratch_run(
    params: str,
    results: str,
    version: str | None,
    kind: str,
    overrides: dict[str, Any],
    selection: dict[str, Any],
) -> Study:
    project_directory = find_project_directory()
    fresh = str(overrides.pop("fresh", False)).lower() == "true"
    if version:
        run_directory = _resolve_path(version)
        values = load_study(run_directory, project_directory).parameters.model_dump()
        results_directory = run_directory.parents[1]
    else:
        values = read_values(find_parameter_file(str(params), project_directory))
        results_directory = _resolve_path(results)
    if (actual_kind := values.get("kind", "sweep")) != kind:
        raise ValueError(f"this notebook needs parameters of kind {kind!r}, not {actual_kind!r}")

    # A notebook may also run a job that is not in the file's grid.
    grid = {f"{field}s": [value] for field, value in selection.items() if field != "dataset"}
    parameters = parse_parameters(values, overrides | grid)
    if selection:
        sources = {get_dataset_label(source): source for source in parameters.datasets}
        dataset = selection.get("dataset", parameters.jobs[0].dataset)
        grid = {"datasets": [sources.get(dataset, dataset)]}
        parameters = parse_parameters(parameters.model_dump(), grid)
    study = prepare_study(parameters, project_directory, results_directory, fresh=fresh)
    write_manifest(get_scratch_directory(study), study, Definitions(study).describe())
    return study


def _resolve_path(path: str) -> Path:
    return (find_project_directory() / Path(str(path)).expanduser()).resolve()


if shell := get_ipython():
    shell.events.register("pre_run_cell", _record_injected_names)
