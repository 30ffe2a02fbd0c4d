import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import mhui_core as mh
from mhui_study.results import Results

FAILING_PLUGIN = """
import mhui_core as mh

@mh.register_method("failing")
class Failing(mh.Method):
    def loss(self, batch):
        return 1 / 0
"""
COLUMNS = [
    "dataset",
    "backbone",
    "method",
    "seed",
    "attack",
    "epsilon",
    "paper_epsilon",
    "heads",
    "score",
    "auroc",
]


def test_the_auroc_table_has_every_measurement_once(finished):
    table = pd.read_csv(finished.version / "tables" / "auroc.csv")
    assert list(table.columns[:10]) == COLUMNS
    assert not table.duplicated(COLUMNS[:-1]).any()
    assert table["auroc"].between(0, 100).all()
    assert (table["paper_epsilon"] == 2 * table["epsilon"]).all()
    main = table.query("main and attack == 'fgsm'")
    methods = ["mhui", "softmax", "mc_dropout", "dpn", "rkl", "dsui"]
    assert main["method"].value_counts().to_dict() == dict.fromkeys(methods, 4)
    assert set(table.query("method == 'mhui'")["heads"]) == {"1-2,8", "6-8", "3-8", "1-5,8", "1-8"}
    assert set(table.query("method == 'dsui'")["heads"]) == {"1", "2"}
    assert set(table.query("attack == 'fgsm_heads'")["method"]) == {"mhui", "softmax"}


def test_all_subsets_agree_with_the_head_combinations(finished):
    job = finished.version / "cells" / "colours_resnet18_mhui_seed0"
    subsets = pd.read_csv(job / "subsets.csv").set_index(["heads", "score"])
    assert len(subsets) == 2 * (2**8 - 8 - 1)
    for row in pd.read_csv(job / "combinations.csv").itertuples():
        actual = subsets.loc[(row.heads, row.score), str(row.paper_epsilon)]
        assert actual == pytest.approx(row.auroc, abs=0.01)


def test_a_version_holds_its_tables_figures_and_executed_notebooks(finished):
    files = [f"tables/table{n}.{kind}" for n in (1, 2, 3) for kind in ("csv", "tex")]
    files += ["figures/figure3_resnet18.png", "figures/figure3_resnet18.pdf"]
    assert all((finished.version / name).stat().st_size for name in files)
    assert len(list(finished.version.rglob("*.ipynb"))) == 5 * 2 + 1 + 1


def test_the_manifest_says_how_the_version_was_made(finished):
    manifest = finished.read_manifest(finished.version)
    assert (manifest["format_version"], manifest["status"]) == (1, "finished")
    assert (manifest["seeds"], manifest["threads"]) == ([0], 1)
    assert manifest["parameters"]["method_options"]["rkl"]["ood_weight"] == 10
    assert len(manifest["data"]["colours"]["checksum"]) == 64
    assert set(manifest["seconds"]) == {"1_training", "2_sweep", "3_ablation", "4_figures", "total"}
    assert {"git", "packages", "hardware"} < set(manifest)


def test_the_report_is_self_contained_and_printed_last(finished):
    page = (finished.version / "report.html").read_text(encoding="utf-8")
    assert {source[:10] for source in re.findall(r'(?:src|href)="([^"#][^"]*)', page)} == {
        "data:image"
    }
    assert finished.output.strip().endswith(str(finished.version / "report.html"))


def test_other_epsilons_retrain_nothing_and_compare_shows_the_change(project, finished):
    shutil.copytree(finished.directory / "results", project.directory / "results")
    overrides = ("-p", "methods", "dpn", "-p", "pixel_epsilons", "[8/255, 0.25]")
    assert "cached backbone\n" in project.command("run", "tiny", "--dry-run", *overrides)
    new, _ = project.run(*overrides)
    (outcome,) = project.read_manifest(new)["cells"].values()
    assert outcome["cached"] == ["backbone"]
    differences = project.command("compare", finished.version, f"tiny/{new.name}")
    assert "paper_epsilons: [0.1, 0.5] -> []" in differences
    assert re.search(r"auroc\.csv: 0 of 4\b", differences)


def test_fresh_recomputes_the_same_tables(rerun, finished):
    new, _ = rerun.run("--fresh", methods="dsui")
    (outcome,) = rerun.read_manifest(new)["cells"].values()
    assert (outcome["status"], outcome["cached"]) == ("computed", [])
    assert rerun.read_tables(new) == rerun.read_tables(finished.version, "*dsui*")


def test_corrupt_weights_and_logits_are_computed_again(rerun, finished):
    shutil.rmtree(*rerun.list_run_directories())
    for path in rerun.directory.glob("results/.cache/*/*"):
        if path.name in ("weights.safetensors", "logits.npy"):
            data = path.read_bytes()
            path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    new, _ = rerun.run()
    assert rerun.read_tables(new) == rerun.read_tables(finished.version, "*mhui*")


def test_evaluation_on_calibration_images_is_independent_of_the_test_images(rerun, make_arrays):
    overrides = {"evaluation_split": "calibration", "test_images": 21}
    first, _ = rerun.run(**overrides)
    arrays = make_arrays()
    np.savez(rerun.directory / "colours.npz", **arrays | {"x_test": 255 - arrays["x_test"]})
    second, _ = rerun.run(**overrides)
    assert rerun.read_tables(first) == rerun.read_tables(second)
    assert rerun.read_manifest(first)["data"]["colours"]["test_images"] == 21
    assert set(Results(first).auroc["images"]) == {21}


def test_pretrained_mhui_keeps_the_bundled_backbone_and_other_methods_fine_tune_it(project):
    project.skip_figures()
    overrides = {"params": "quick", "train_images": 20, "calibration_images": 10, "test_images": 10}
    overrides |= {"epochs": 1, "head_epochs": 1}
    bundled = mh.load_pretrained("googlenet").backbone
    for method, is_unchanged in {"mhui": True, "rkl": False}.items():
        model = project.run_interactively("1_training", method=method, **overrides)["model"]
        assert torch.equal(model.backbone.fc.weight, bundled.fc.weight) == is_unchanged


def test_the_number_of_classes_follows_the_data(project, make_arrays):
    project.skip_figures()
    np.savez(project.directory / "colours.npz", **make_arrays(classes=13, test=39))
    outputs = project.run_interactively("2_sweep", backbone="googlenet", epochs=1)["outputs"]
    assert outputs.clean.shape == (39, 10, 13)


def test_a_failing_job_is_named_and_the_others_are_reported(project, finished):
    shutil.copytree(finished.directory / "results", project.directory / "results")
    (project.directory / "failing.py").write_text(FAILING_PLUGIN)
    run_directory, output = project.run(plugins="failing.py", methods="failing, rkl", status=1)
    assert "colours_resnet18_failing_seed0: 1_training.ipynb: ZeroDivisionError" in output
    assert project.read_manifest(run_directory)["status"] == "failed"
    assert set(pd.read_csv(run_directory / "tables" / "auroc.csv")["method"]) == {"rkl"}


def test_a_directory_of_mixed_images_is_studied_from_a_subdirectory(project, make_arrays):
    names, arrays = ["=1+1", "<b>$x_$", "été"], make_arrays()
    for index, (pixels, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        (directory := project.directory / "@my photos" / names[label]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels).resize((8 + index, 9)).save(directory / f"{index}.JPG")
    overrides = {"datasets": "@my photos", "image_size": "6x10", "calibration_images": "auto"}
    run_directory, _ = project.run(cwd=directory, seeds="0, 1", **overrides)
    table = pd.read_csv(run_directory / "tables" / "table2.csv").set_index("head")
    accuracies = pd.read_csv(run_directory / "tables" / "accuracy.csv").groupby("head")["accuracy"]
    assert table["mean"].tolist() == pytest.approx(accuracies.mean().tolist(), abs=1e-3)
    assert table["std"].tolist() == pytest.approx(accuracies.std().tolist(), abs=1e-3)
    data = project.read_manifest(run_directory)["data"]["my-photos"]
    assert [data[f"{part}_images"] for part in ("train", "calibration", "test")] == [77, 19, 24]
    assert "<b>$" not in (run_directory / "report.html").read_text(encoding="utf-8")
    for path in run_directory.rglob("*.csv"):
        assert not re.search(r'(?m)(^|,)"?[=@+]', path.read_text(encoding="utf-8")), path


def test_a_dry_run_downloads_and_writes_nothing(project):
    output = project.command("run", "paper", "--dry-run")
    assert "cifar10_resnet18_rkl_seed4: download cifar10 and cifar100" in output
    assert output.count("_seed") == 75
    assert not (project.directory / "results").exists()
    assert not (project.directory / "data").exists()


def test_bad_data_stops_the_run_before_it_writes(project):
    assert "absent.npz" in project.command("run", "tiny", "-p", "datasets", "absent.npz", status=2)
    assert not (project.directory / "results").exists()


def test_a_newer_format_is_refused(rerun):
    (run_directory,) = rerun.list_run_directories()
    (run_directory / "manifest.json").write_text(json.dumps({"format_version": 2}))
    assert "upgrade" in rerun.command("compare", run_directory, run_directory, status=2)


def test_init_creates_a_project_and_overwrites_nothing(project):
    project.command("init", directory := project.directory / "new")
    output = project.command("run", "plugins", "--dry-run", cwd=directory)
    assert str(directory / "notebooks") in output
    assert "plainnet_smoothing" in output
    project.command("init", directory, status=2)
