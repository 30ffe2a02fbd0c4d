"""Run one notebook with papermill."""

import logging
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

# Lazy, because every kernel imports this module, and these take over a second.
lazy import nbformat
lazy import papermill

from mhui_study.runner.kernel import KERNEL_TIMEOUT_SECONDS, Kernel
from mhui_study.storage.records import write_text


class NotebookError(Exception):
    """A notebook failed; the message names it and the error."""


def execute_notebook(
    notebook: Path, output: Path, inputs: Mapping[str, Any], kernel: Kernel
) -> None:
    """Run `notebook` in `kernel` with the parameters `inputs`, and write it to `output`.

    After an error in a cell, it is written with the suffix `.failed.ipynb`.
    """
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with TemporaryDirectory() as directory:
        temporary_path = Path(directory, notebook.name)
        try:
            kernel.reset_namespace()
            papermill.execute_notebook(
                nbformat.read(notebook, as_version=4),
                temporary_path,
                dict(inputs),
                kernel_name="python3",
                language="python",
                progress_bar=False,
                request_save_on_cell_execute=False,
                start_timeout=KERNEL_TIMEOUT_SECONDS,
                shutdown_kernel="immediate",
                km=kernel,
                resources={"metadata": {"path": str(kernel.cwd)}},
            )
        except papermill.PapermillExecutionError as error:
            if error.ename == "KeyboardInterrupt":
                raise KeyboardInterrupt from None
            _write_notebook(temporary_path, output.with_suffix(".failed.ipynb"))
            raise NotebookError(f"{notebook.name}: {error.ename}: {error.evalue}") from error
        except KeyboardInterrupt:
            # The task that awaits the cell is abandoned, and asyncio would log its exception.
            logging.getLogger("asyncio").setLevel(logging.CRITICAL)
            raise
        except (RuntimeError, OSError) as error:
            raise NotebookError(f"{notebook.name}: {type(error).__name__}: {error}") from error
        _write_notebook(temporary_path, output)


def _write_notebook(temporary_path: Path, output: Path) -> None:
    executed = nbformat.read(temporary_path, as_version=4)
    for key in ("input_path", "output_path"):
        executed.metadata.papermill.pop(key, None)
    write_text(output, nbformat.writes(executed))
