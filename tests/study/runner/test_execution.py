import nbformat
import psutil
import pytest

from mhui_study.runner.execution import NotebookError, execute_notebook
from mhui_study.runner.kernel import open_kernel


def run_cell(kernel, source):
    """Return the output and execution count of a cell with `source`."""
    path, output = kernel.cwd / "in.ipynb", kernel.cwd / "out.ipynb"
    metadata = {"kernelspec": {"name": "absent", "display_name": "A kernel that is ignored"}}
    cells = [nbformat.v4.new_code_cell(source)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)
    execute_notebook(path, output, {}, kernel)
    cell = nbformat.read(output, as_version=4).cells[-1]
    return "".join(part.text for part in cell.outputs), cell.execution_count


def test_notebooks_share_a_process_but_no_variables(tmp_path):
    with open_kernel(tmp_path) as kernel:
        first, _ = run_cell(kernel, "import os; left = 1; print(os.getpid())")
        second = run_cell(kernel, "import os; print(os.getpid(), 'left' in dir(), len(In))")
    assert second == (f"{int(first)} False 2\n", 1)
    assert not psutil.pid_exists(int(first))


@pytest.mark.parametrize(("setting", "expected"), [(None, "PASSIVE"), ("ACTIVE", "ACTIVE")])
def test_openmp_threads_do_not_spin_by_default(tmp_path, monkeypatch, setting, expected):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if setting:
        monkeypatch.setenv("OMP_WAIT_POLICY", setting)
    with open_kernel(tmp_path) as kernel:
        output, _ = run_cell(kernel, "import os; print(os.environ['OMP_WAIT_POLICY'])")
    assert output.strip() == expected


def test_a_failed_notebook_is_kept_with_its_error(tmp_path):
    with pytest.raises(NotebookError, match="ZeroDivisionError"), open_kernel(tmp_path) as kernel:
        run_cell(kernel, "1 / 0")
    assert {path.name for path in tmp_path.iterdir()} == {"in.ipynb", "out.failed.ipynb"}


def test_a_kernel_that_dies_is_an_error_that_names_the_notebook(tmp_path):
    with pytest.raises(NotebookError, match=r"in\.ipynb.*died"), open_kernel(tmp_path) as kernel:
        run_cell(kernel, "import os; os._exit(1)")


def test_a_kernel_that_died_between_notebooks_is_named_as_the_cause(tmp_path):
    with open_kernel(tmp_path) as kernel:
        process = psutil.Process(int(run_cell(kernel, "import os; print(os.getpid())")[0]))
        process.kill()
        process.wait()
        with pytest.raises(NotebookError, match="died after its last notebook"):
            run_cell(kernel, "pass")


def test_a_kernel_that_hangs_between_notebooks_times_out(tmp_path, monkeypatch):
    with open_kernel(tmp_path) as kernel:
        process = psutil.Process(int(run_cell(kernel, "import os; print(os.getpid())")[0]))
        process.suspend()
        monkeypatch.setattr("mhui_study.runner.kernel.KERNEL_TIMEOUT_SECONDS", 1)
        with pytest.raises(NotebookError, match=r"in\.ipynb: TimeoutError"):
            run_cell(kernel, "pass")
    assert not process.is_running()
