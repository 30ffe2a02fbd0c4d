import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import nbformat
import pandas as pd

ROOT = Path(__file__).parents[2]
# No bytecode, so that any new file in the installed package is one that the code wrote.
ENVIRONMENT = os.environ | {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUTF8": "1"}


def run_command(*command, cwd):
    process = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT, capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def list_files(directory, pattern="**/*.*"):
    paths = [path.relative_to(directory) for path in directory.glob(pattern) if path.is_file()]
    return {path for path in paths if not any(p.startswith((".", "__pyc")) for p in path.parts)}


def test_the_wheel_works_outside_the_checkout_with_a_plugin_on_dask(tmp_path, project):
    home, work = tmp_path / "new environment", tmp_path / "my work é"
    venv.create(home, symlinks=os.name == "posix")
    paths = sysconfig.get_paths("venv", vars={"base": home, "platbase": home})
    site, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    # This adds the dependencies, but not the .pth files among them, such as an editable mhui's.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run_command(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    install = ["install", "--no-index", "--no-deps", "--ignore-installed", "--no-compile"]
    run_command(scripts / "python", "-m", "pip", *install, *tmp_path.glob("*.whl"), cwd=tmp_path)

    installed = set(site.rglob("*"))
    assert list_files(ROOT, "mhui_*/**/*.*") <= list_files(site)
    assert {Path("mhui_core/py.typed"), Path("mhui_study/py.typed")} <= list_files(site)
    run_command(scripts / "mhui", "init", work, cwd=tmp_path)
    patterns = ("notebooks/**/*.*", "params/*", "plugins/*")
    assert list_files(work) == {path for glob in patterns for path in list_files(ROOT, glob)}

    # Outside a project, the run takes its parameter file and notebooks from the package.
    overrides = {
        "datasets": project.directory / "colours.npz",
        "plugins": work / "plugins" / "my_extensions.py",
        "methods": "mhui",
        "controls": "half_fgsm",
        "calibration_images": "30",
        "test_images": "all",
        "paper_epsilons": "0.5",
        "threads": "1",
    }
    options = [word for pair in overrides.items() for word in ("-p", *pair)]
    output = run_command(scripts / "mhui", "run", "plugins", *options, "--workers=1", cwd=tmp_path)
    assert str(site) in output
    (run_directory,) = tmp_path.glob("results/plugins/*")
    table = pd.read_csv(run_directory / "tables" / "auroc.csv")
    assert (
        len(table.query("backbone == 'plainnet' & attack == 'half_fgsm' & score == 'margin'")) == 1
    )
    notebooks = [nbformat.read(path, 4) for path in run_directory.rglob("*.ipynb")]
    cells = [cell for notebook in notebooks for cell in notebook.cells if cell.cell_type == "code"]
    assert len(notebooks) == 4
    assert all(cell.execution_count for cell in cells)
    stored_files = run_directory.rglob("*.*")
    assert [path for path in stored_files if str(tmp_path).encode() in path.read_bytes()] == []
    assert set(site.rglob("*")) == installed
