import json
import shutil
from pathlib import Path

import numpy as np
import pytest

STORED_RUN = Path(__file__).parents[2] / "stored" / "format-1"
JOB = "colours_resnet18_mhui_seed0"


def list_statuses(project, run_directory):
    return [outcome["status"] for outcome in project.read_manifest(run_directory)["cells"].values()]


def is_reused(project, *arguments):
    return f"{JOB}: reuse from" in project.command("run", "tiny", "--dry-run", *arguments)


def test_an_identical_job_is_copied_even_without_the_cache(rerun):
    shutil.rmtree(rerun.directory / "results" / ".cache")
    (old,) = rerun.list_run_directories()
    before = {path: path.read_bytes() for path in old.rglob("*.*")}
    new, _ = rerun.run()
    assert rerun.read_manifest(new)["cells"][JOB]["from"] == f"tiny/{old.name}"
    assert rerun.read_tables(new) == rerun.read_tables(old, JOB)
    assert {path: path.read_bytes() for path in old.rglob("*.*")} == before


def test_a_corrupt_table_is_not_reused(rerun):
    (old,) = rerun.list_run_directories()
    path = old / "cells" / JOB / "auroc.csv"
    path.write_bytes(path.read_bytes()[:200])
    assert not is_reused(rerun)
    assert not is_reused(rerun, "--reuse", old)


def test_reuse_takes_jobs_of_other_code_and_hardware_but_only_on_request(rerun):
    (old,) = rerun.list_run_directories()
    rerun.edit_notebook("1_training", train_heads="def train_heads(*arguments): raise SystemExit")
    execution = {"threads": 2, "compile": True, "cuda_graph": True, "device": "cpu"}
    new, _ = rerun.run("--reuse", f"tiny/{old.name}", **execution)
    outcome = rerun.read_manifest(new)["cells"][JOB]
    record = json.loads((old / "cells" / JOB / "3_ablation.json").read_bytes())
    assert outcome["status"] == "reused"
    assert (outcome["git"], outcome["hardware"]) == (record["git"], record["hardware"])
    assert rerun.read_tables(new) == rerun.read_tables(old, JOB)
    assert not is_reused(rerun)
    assert is_reused(rerun, "--reuse", new)


def test_reuse_can_be_repeated_and_computes_the_remaining_jobs(rerun):
    (first,) = rerun.list_run_directories()
    second, _ = rerun.run(methods="dpn", seeds=1)
    options = ("--reuse", first, "--reuse", second)
    new, _ = rerun.run(*options, methods="dpn", seeds="0, 1, 2", device="cpu")
    assert list_statuses(rerun, new) == ["reused", "reused", "computed"]


@pytest.mark.parametrize(
    "override", ["epochs 5", "head_units 9", "test_images 12", "evaluation_split calibration"]
)
def test_reuse_skips_a_job_with_other_scientific_parameters(rerun, override):
    assert not is_reused(rerun, "--reuse", *rerun.list_run_directories(), "-p", *override.split())


def test_reuse_skips_a_job_with_other_data(rerun, make_arrays):
    np.savez(rerun.directory / "colours.npz", **make_arrays(seed=1))
    assert not is_reused(rerun, "--reuse", *rerun.list_run_directories())


@pytest.mark.parametrize(
    ("name", "source", "difference"),
    [
        ("scores", "scores['entropy'] = lambda p: p.var(1).sum(1)", "score_definitions.entropy"),
        ("attack", "attack = mh.attacks.pgd", "attack"),
    ],
)
def test_reuse_never_mixes_scores_or_attacks(rerun, name, source, difference):
    rerun.edit_notebook("2_sweep", **{name: source})
    output = rerun.command("run", "tiny", "--dry-run", "--reuse", *rerun.list_run_directories())
    assert "reuse from" not in output
    assert difference in output


def test_reuse_skips_records_without_score_definitions(rerun):
    (old,) = rerun.list_run_directories()
    for path in old.glob("cells/*/*.json"):
        record = json.loads(path.read_bytes())
        del record["score_definitions"]
        path.write_text(json.dumps(record))
    assert not is_reused(rerun, "--reuse", old, "-p", "threads", 2)


def test_reuse_refuses_a_missing_or_scratch_version_before_writing(rerun):
    (old,) = rerun.list_run_directories()
    for version in ("tiny/absent", shutil.copytree(old, old.with_name("scratch"))):
        rerun.command("run", "tiny", "--reuse", version, status=2)
    assert rerun.list_run_directories() == [old]


def test_compare_names_the_scores_that_two_versions_define_differently(finished):
    output = finished.command("compare", STORED_RUN, finished.version)
    assert "score_definitions.max_probability" in output
    assert "score_definitions.entropy" not in output
    assert "score_definitions" not in finished.command("compare", *[finished.version] * 2)
