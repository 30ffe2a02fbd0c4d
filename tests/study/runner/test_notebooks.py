import json
import shutil
import sys
from pathlib import Path

import nbformat
import pandas as pd
import papermill
import pytest

from mhui_study.config.loading import PARAMETER_TYPES
from mhui_study.results import Results
from mhui_study.runner.execution import NotebookError, execute_notebook
from mhui_study.runner.kernel import open_kernel

ROOT = Path(__file__).parents[3]
JOB = "colours_resnet18_mhui_seed0"
VARIANCE_SCORE = "scores['entropy'] = lambda probs: -probs.var(1).sum(1)"


def read_table(run_directory, name):
    return pd.read_csv(run_directory / "cells" / JOB / f"{name}.csv")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/[1-9]_*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_declares_and_forwards_every_parameter(path):
    cells = nbformat.read(path, 4).cells
    assert not any(cell.get("outputs") for cell in cells)
    (index,) = [n for n, cell in enumerate(cells) if "parameters" in cell.metadata.get("tags", [])]
    declared, arguments = set(papermill.inspect_notebook(path)), {}

    def record_arguments(**values):
        arguments.update(values)
        raise StopIteration

    functions = dict.fromkeys(["open_job", "open_run_directories"], record_arguments)
    with pytest.raises(StopIteration):
        exec(cells[index + 1].source, {name: name for name in declared} | functions)
    schema = PARAMETER_TYPES[arguments.pop("kind", "sweep")]
    assert arguments == {name: name for name in declared}
    assert set(schema.model_fields) - declared == {"kind"}


def test_swapping_the_attack_changes_the_results_and_retrains_nothing(project, finished):
    shutil.copytree(finished.directory / "results", project.directory / "results")
    project.edit_notebook("2_sweep", attack="attack = mh.attacks.pgd")
    run_directory, _ = project.run()
    manifest = project.read_manifest(run_directory)
    assert manifest["cells"][JOB]["cached"] == ["backbone", "heads"]
    assert manifest["attack"] == "pgd"
    before, after = (read_table(path, "sample") for path in (finished.version, run_directory))
    assert ((before["entropy"] == after["entropy"]).groupby(before["epsilon"]).all()).tolist() == [
        True,
        False,
        False,
    ]
    assert set(Results(run_directory).sweep["attack"]) == {"pgd"}
    assert set(read_table(run_directory, "combinations")["attack"]) == {"pgd"}


def test_swapping_the_score_changes_only_its_rows_and_recomputes_no_stage(rerun, finished):
    rerun.edit_notebook("2_sweep", scores=VARIANCE_SCORE)
    run_directory, _ = rerun.run()
    outcome = rerun.read_manifest(run_directory)["cells"][JOB]
    assert outcome["cached"] == ["backbone", "heads", "sweep"]
    for name in ("auroc", "combinations"):
        before, after = (read_table(path, name) for path in (finished.version, run_directory))
        changed = before[before["auroc"] != after["auroc"]]
        assert set(zip(changed["method"], changed["score"], strict=True)) == {("mhui", "entropy")}
    subsets = read_table(run_directory, "subsets").set_index(["heads", "score"])
    for row in after.itertuples():
        actual = subsets.loc[(row.heads, row.score), str(row.paper_epsilon)]
        assert actual == pytest.approx(row.auroc, abs=0.01)


def test_an_unsaved_edit_changes_the_results_and_never_replaces_the_saved_ones(rerun, finished):
    edited = rerun.read_notebook("2_sweep", attack="attack = mh.attacks.noise")
    expected = read_table(finished.version, "auroc")
    actual = rerun.run_interactively(edited)["aurocs"]
    assert actual["attack"].iloc[0] == "noise"
    assert actual["auroc"][:8].tolist() != expected["auroc"][:8].tolist()
    actual = rerun.run_interactively("2_sweep")["aurocs"]
    assert actual["auroc"].tolist() == pytest.approx(expected["auroc"].tolist())


def test_later_notebooks_use_the_saved_training_cell(rerun, finished):
    source = """
class PenalizedLoss(mh.Method):
    def loss(self, batch):
        return super().loss(batch) + self(batch.images).square().mean()

def build_model(context):
    return PenalizedLoss(mh.build_backbone("resnet18", 3, width=0.125))
"""
    rerun.edit_notebook("1_training", build_model=source)
    run_directory, _ = rerun.run()
    assert rerun.read_manifest(run_directory)["cells"][JOB]["cached"] == []
    assert not read_table(run_directory, "history").equals(read_table(finished.version, "history"))
    assert len(list(rerun.directory.glob("results/.cache/heads-*/"))) == 2


def test_a_late_notebook_computes_what_it_lacks_under_plain_papermill(project):
    (directory := project.directory / "jupyter" / "kernels" / "python3").mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    specification = {"argv": command, "display_name": "Python", "language": "python"}
    (directory / "kernel.json").write_text(json.dumps(specification))
    project.environment["JUPYTER_PATH"] = str(project.directory / "jupyter")
    options = ["-p", "params", "tiny", "-p", "pixel_epsilons", "8/255", "-p", "flip", "false"]
    cwd = project.directory / "notebooks"  # JupyterLab starts its kernels there.
    process = project.start(
        "3_ablation.ipynb", "../out.ipynb", *options, module="papermill", cwd=cwd
    )
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "unknown parameter" not in output
    table = read_table(project.directory / "results/tiny/scratch", "combinations")
    assert table["epsilon"].tolist() == pytest.approx([8 / 255] * 10)


def test_a_misspelt_parameter_under_plain_papermill_is_an_error(project):
    inputs = {"params": "tiny", "head_epoch": 1}
    with open_kernel(project.directory, project.environment) as kernel:
        for name in ("2_sweep", "4_figures"):
            path = project.directory / "notebooks" / f"{name}.ipynb"
            with pytest.raises(NotebookError, match=r"head_epoch: .*head_epochs"):
                execute_notebook(path, project.directory / "out.ipynb", inputs, kernel)
    assert not (project.directory / "results").exists()


def test_the_report_notebook_runs_the_jobs_that_it_lacks(project, finished):
    shutil.copytree(finished.directory / "results", project.directory / "results")
    project.run_interactively("4_figures", methods="[dpn, rkl_adversarial]")
    scratch = project.directory / "results/tiny/scratch"
    assert set(pd.read_csv(scratch / "tables/auroc.csv")["method"]) == {"dpn", "rkl_adversarial"}
    outcomes = project.read_manifest(scratch)["cells"].values()
    assert [outcome["status"] for outcome in outcomes] == ["reused", "computed"]


def test_a_run_ignores_values_typed_into_a_parameters_cell(rerun, finished):
    notebook = rerun.read_notebook("1_training")
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    cell.source += "\nepochs = 1"
    nbformat.write(notebook, rerun.directory / "notebooks/1_training.ipynb")
    run_directory, _ = rerun.run("--fresh", methods="dpn")
    assert rerun.read_tables(run_directory) == rerun.read_tables(finished.version, "*dpn*")


def test_format_1_is_redrawn_without_data_and_left_unchanged(project):
    stored = shutil.copytree(ROOT / "tests/stored/format-1", project.directory / "results/old/v1")
    before = {path: path.read_bytes() for path in stored.rglob("*.*")}
    (project.directory / "colours.npz").unlink()
    project.command("redraw", "old/v1")
    tables = [
        pd.read_csv(path / "tables/auroc.csv") for path in (stored.with_name("scratch"), stored)
    ]
    pd.testing.assert_frame_equal(*tables)
    assert {path: path.read_bytes() for path in stored.rglob("*.*")} == before
