"""Store notebooks with fresh outputs: `python -m scripts.refresh_notebooks NOTEBOOK...`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat

from mhui_study.lab.interactive import HIDE_STALE_CONTROLS
from mhui_study.runner.execution import execute_notebook
from mhui_study.runner.kernel import open_kernel
from mhui_study.storage.records import write_text

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
# Marks a cell whose output is specific to the project directory.
NO_OUTPUT_TAG = "remove-output"


def refresh_outputs(path: Path) -> None:
    """Execute the notebook at `path`, and store its outputs except for the widgets."""
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as directory, open_kernel(path.resolve().parent) as kernel:
        execute_notebook(path, executed_path := Path(directory, path.name), {}, kernel)
        executed_cells = nbformat.read(executed_path, as_version=4).cells
    for cell, executed in zip(notebook.cells, executed_cells, strict=True):
        if cell.cell_type == "code" and NO_OUTPUT_TAG not in cell.metadata.get("tags", []):
            cell.execution_count = executed.execution_count
            cell.outputs = [output for output in executed.outputs if not _needs_kernel(output)]
    write_text(path, nbformat.writes(notebook) + "\n")


def _needs_kernel(output: nbformat.NotebookNode) -> bool:
    bundle = output.get("data", {})
    return WIDGET_MIME_TYPE in bundle or bundle.get("text/html") == HIDE_STALE_CONTROLS


if __name__ == "__main__":
    for name in sys.argv[1:]:
        refresh_outputs(Path(name))
