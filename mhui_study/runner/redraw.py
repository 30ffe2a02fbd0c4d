"""Draw a stored run's tables, figures and report again, with no model, data or plugin."""

from pathlib import Path

from mhui_study.config.project import format_relative_path, get_notebook_path
from mhui_study.runner.execution import NotebookError, execute_notebook
from mhui_study.runner.kernel import BATCH_VARIABLE, open_kernel
from mhui_study.storage.runs import SCRATCH, load_study


def find_latest_runs(results_directory: Path) -> list[Path]:
    """Return each study's latest run directory in `results_directory` that has a report."""
    reports = sorted(results_directory.glob("[!.]*/*/report.html"))
    latest = {path.parents[1]: path.parent for path in reports if path.parent.name != SCRATCH}
    if not latest:
        raise FileNotFoundError(
            f"{results_directory} has no finished run; start one with `mhui run`"
        )
    return list(latest.values())


def redraw_run(run_directory: Path, project_directory: Path) -> Path:
    """Redraw `run_directory` into its study's scratch directory, and return the report's path."""
    name = load_study(run_directory, project_directory).parameters.report_notebook
    scratch_directory = run_directory.with_name(SCRATCH)
    try:
        # In batch mode, the notebook would write into `run_directory` itself.
        with open_kernel(project_directory, {BATCH_VARIABLE: ""}) as kernel:
            execute_notebook(
                get_notebook_path(project_directory, name),
                scratch_directory / "notebooks" / f"{name}.ipynb",
                {"version": format_relative_path(run_directory, project_directory)},
                kernel,
            )
    except NotebookError as error:
        raise ValueError(str(error)) from error
    return scratch_directory / "report.html"
