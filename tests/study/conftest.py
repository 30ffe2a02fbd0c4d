import ast
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch

from mhui_core.registry import ATTACKS, BACKBONES, METHODS, SCORES
from mhui_detector.registry import DETECTORS
from mhui_study.cli.main import main
from mhui_study.config import plugins
from mhui_study.reporting import plots
from mhui_study.runner.execution import NotebookError
from mhui_study.runner.kernel import BATCH_VARIABLE
from mhui_study.storage import keys

ROOT = Path(__file__).parents[2]

TINY_PARAMETERS = """
name: tiny
datasets: [colours.npz]
backbones: [resnet18]
methods: [mhui]
calibration_images: 30
ood_datasets: synthetic
width: 0.125
epochs: 4
batch_size: 30
learning_rate: 0.01
head_units: 8
head_epochs: 3
method_options: {dsui: {neck_units: 16}}
paper_epsilons: [0.1, 0.5]
threads: 1
"""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send the tests that need `finished` to one worker, so that its run happens once."""
    for item in items:
        if "finished" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("finished"))


def execute_cells(notebook, inputs):
    """Run `notebook`'s code cells in this process, as papermill does; return the variables."""
    namespace = {"__name__": "__main__"}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            for statement in ast.parse(cell.source).body:
                exec(compile(ast.Module([statement], []), "<cell>", "exec"), namespace)
        if "parameters" in cell.metadata.get("tags", []):
            namespace |= inputs
    return namespace


def execute_without_kernel(path, output, inputs, kernel):
    """Replace `execute_notebook`, whose kernel spends seconds on importing torch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(BATCH_VARIABLE, kernel.kernel_spec.env[BATCH_VARIABLE])
        try:
            execute_cells(nbformat.read(path, 4), inputs)
        except Exception as error:
            raise NotebookError(f"{path.name}: {type(error).__name__}: {error}") from error
    output.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, output)


class Project:
    """A user's project directory, with the study `tiny` on `arrays`."""

    def __init__(self, directory, arrays):
        self.directory = directory
        for name in ("notebooks", "params", "plugins"):
            shutil.copytree(
                ROOT / name, directory / name, ignore=shutil.ignore_patterns(".*", "_*")
            )
        np.savez(directory / "colours.npz", **arrays)
        (directory / "params" / "tiny.yaml").write_text(TINY_PARAMETERS)
        self.environment = os.environ | {
            "PYTHONPATH": str(ROOT),
            "MHUI_DATA": str(directory / "data"),
        }
        self.draws_figures = True

    @contextmanager
    def activate(self, cwd=None):
        """Act like a new process in the project: plugins and settings do not outlive the block."""
        registries = [ATTACKS, BACKBONES, METHODS, SCORES, DETECTORS]
        snapshots, thread_count = list(map(dict, registries)), torch.get_num_threads()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(cwd or self.directory)
            patch.setenv("MHUI_DATA", self.environment["MHUI_DATA"])
            patch.setattr(sys, "path", list(sys.path))
            patch.setattr(sys, "dont_write_bytecode", True)
            patch.setattr(keys, "_first_digests", {})
            patch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
            for module in ("run", "redraw"):
                patch.setattr(
                    f"mhui_study.runner.{module}.execute_notebook", execute_without_kernel
                )
            for name in () if self.draws_figures else plots.__all__:
                patch.setattr(plots, name, lambda *arguments, **options: None)
            try:
                yield
            finally:
                torch.set_num_threads(thread_count)
                plugins._import_plugin.cache_clear()
                plugins.find_module_files.cache_clear()
                for registry, snapshot in zip(registries, snapshots, strict=True):
                    registry.clear()
                    registry.update(snapshot)
                for name, module in list(sys.modules.items()):
                    if str(getattr(module, "__dict__", {}).get("__file__")).startswith(
                        str(self.directory)
                    ):
                        del sys.modules[name]

    def command(self, *arguments, status=0, cwd=None):
        """Run `mhui` in this process, check its exit status, and return its output."""
        with self.activate(cwd), redirect_stdout(output := StringIO()), redirect_stderr(output):
            actual_status = main(list(map(str, arguments)))
        assert actual_status == status, output.getvalue()
        return output.getvalue()

    def run(self, *arguments, status=0, cwd=None, **overrides):
        """Run the tiny study; return the new run directory and the output."""
        options = [word for pair in overrides.items() for word in ("-p", *pair)]
        output = self.command("run", "tiny", *arguments, *options, status=status, cwd=cwd)
        return self.list_run_directories()[-1], output

    def run_interactively(self, notebook, **inputs):
        """Run all cells of `notebook`, a name or an unsaved notebook; return the variables."""
        notebook = self.read_notebook(notebook) if isinstance(notebook, str) else notebook
        with self.activate(self.directory / "notebooks"):
            return execute_cells(notebook, {"params": "tiny"} | inputs)

    def start(self, *arguments, module="mhui_study", cwd=None, **options):
        """Start `module` in a subprocess, whose notebooks run in real kernels."""
        return subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=cwd or self.directory,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            **options,
        )

    def list_run_directories(self):
        return sorted(self.directory.glob("results/tiny/2*"))

    def read_notebook(self, name, **definitions):
        """Return the notebook `name`, with code inserted after each name in `definitions`.

        A value is that code, such as a new definition of the name.
        """
        notebook = nbformat.read(self.directory / "notebooks" / f"{name}.ipynb", 4)
        for cell in notebook.cells if definitions else ():
            if cell.cell_type == "code" and "parameters" not in cell.metadata.get("tags", []):
                sources = []
                for statement in ast.parse(cell.source).body:
                    target = getattr(statement, "targets", [statement])[0]
                    variable = getattr(target, "id", getattr(target, "name", None))
                    sources += [ast.unparse(statement), definitions.pop(variable, "")]
                cell.source = "\n".join(sources)
        assert not definitions
        return notebook

    def edit_notebook(self, name, **definitions):
        """Save the result of `read_notebook`."""
        notebook = self.read_notebook(name, **definitions)
        nbformat.write(notebook, self.directory / "notebooks" / f"{name}.ipynb")

    def skip_figures(self):
        """Skip the report and the plots, which take most of a tiny run."""
        nbformat.write(nbformat.v4.new_notebook(), self.directory / "notebooks" / "4_figures.ipynb")
        self.draws_figures = False

    @staticmethod
    def wait_until(condition):
        for _ in range(3000):
            if condition():
                return
            time.sleep(0.1)
        pytest.fail("timeout")

    @staticmethod
    def read_manifest(run_directory):
        return json.loads((run_directory / "manifest.json").read_bytes())

    @staticmethod
    def read_tables(run_directory, job="*"):
        paths = run_directory.glob(f"cells/{job}/*.csv")
        tables = {path.relative_to(run_directory): path.read_bytes() for path in paths}
        assert tables
        return tables


@pytest.fixture
def project(tmp_path, make_arrays):
    return Project(tmp_path / "my project é", make_arrays())


@pytest.fixture(scope="session")
def finished(tmp_path_factory, make_arrays):
    """A read-only project whose run `version` has every method."""
    project = Project(tmp_path_factory.mktemp("finished") / "project", make_arrays())
    project.version, project.output = project.run(methods="mhui, mc_dropout, dpn, rkl, dsui")
    return project


@pytest.fixture
def rerun(project, finished):
    """A writable project that starts with the results of `finished`, and draws no figures."""
    shutil.copytree(finished.directory / "results", project.directory / "results")
    project.skip_figures()
    return project
