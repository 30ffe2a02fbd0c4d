"""The attack benchmark, end to end, on a tiny classifier that it trains itself."""

import pytest
import torch

import mhui_core as mh
from mhui_detector.evaluation.engine import Variant
from mhui_study.reporting import attack_report
from mhui_study.results import Results
from mhui_study.storage.records import compute_checksum, read_record, write_record
from mhui_study.storage.runs import read_job_records

PARAMETERS = """
kind: attacks
name: tiny
datasets: [colours.npz]
backbones: [resnet18]
width: 0.125
epochs: 6
batch_size: 15
learning_rate: 0.003
head_units: 8
head_epochs: 1
calibration_images: 30
detectors: [softmax]
attacks: [pgd]
pixel_epsilons: [64/255]
attack_options: {pgd: {steps: 3}}
postprocessing: [lossless]
corruptions: [jpeg_75]
adaptive_epsilons: [2/255, 128/255]
adaptive_images: 3
adaptive_steps: 4
adaptive_queries: 4
threads: 1
"""
PLUGIN = """
import mhui_core as mh
from mhui_detector import register_detector

@mh.register_attack("invert", display_name="Inversion")
def invert(model, images, labels, *, eps):
    return (1 - images).clamp(images - eps, images + eps)

@register_detector("brightness", display_name="Mean brightness")
class Brightness:
    def score(self, images):
        return images.mean((1, 2, 3))
"""


@pytest.fixture
def project(project):
    (project.directory / "params" / "tiny.yaml").write_text(PARAMETERS)
    return project


def list_computed_stages(context):
    record = read_job_records(context.run_directory, context.job)[-1]
    return set(record["computed_from"]) - set(record["cached"])


def test_run_reports_built_in_and_registered_attacks_and_detectors(project):
    (project.directory / "extras.py").write_text(PLUGIN)
    directory, output = project.run(
        plugins="extras.py",
        methods="mhui, rkl_adversarial",
        rkl_test_images="8",
        attacks="pgd, invert, fgsm_heads, deepfool",
        detectors="mhui, softmax, brightness",
        postprocessing="lossless, avif",
    )
    run = Results(directory)
    counts = run["auroc"].groupby("method")["images"].agg(["size", "max"])
    assert counts.loc["brightness"].tolist() == counts.loc["mhui"].tolist() == [8, 30]
    assert counts.loc["rkl_adversarial"].tolist() == [6, 8]
    report = (directory / "report.html").read_text(encoding="utf-8")
    assert "Inversion 64/255" in report
    assert "Mean brightness" in report and "Mean brightness" in output
    assert len(list(directory.glob("figures/*.pdf"))) == 4

    success = run["adaptive"].pivot(index="epsilon", columns="method", values="success")
    assert set(success) == {"none", "none_unrounded", "mhui"}
    assert all(success[method].dropna().is_monotonic_increasing for method in success)
    assert success["none"].iloc[-1] > success["none"].loc[2 / 255]
    by_attack = run["adaptive_attacks"].pivot(index="epsilon", columns="attack", values="success")
    assert by_attack.shape == (2, 6) and "multi_target_pgd" not in by_attack
    assert by_attack.max(axis=1).tolist() == success["mhui"].dropna().tolist()
    assert all(attack_report.format_markdown(run, "mhui").values())

    (project.directory / "extras.py").unlink()
    project.command("redraw", directory)
    assert (directory.with_name("scratch") / "report.html").read_text(encoding="utf-8") == report
    assert "0 of 30" in project.command("compare", directory, directory)


def test_tables_measure_what_the_detector_gives_users(project):
    variables = project.run_interactively("5_attacks", detectors="mhui", adaptive_epsilons="[]")
    benchmark, data = variables["benchmark"], variables["context"].data
    detector = mh.Detector(benchmark.classifier, method="mhui")
    detector.fit(data.train, data.calibration, evaluate=False)
    adversarial = benchmark.compute_images(Variant(*benchmark.protocol.conditions))
    assert (adversarial.pixels.int() - data.test.pixels).abs().max() == 64
    before, after = (detector.examine(images.floats()) for images in (data.test, adversarial))
    labels = data.test.labels
    is_successful = (before.logits.argmax(1) == labels) & (after.logits.argmax(1) != labels)
    (row,) = variables["tables"]["auroc"].itertuples()
    assert row.fooled == is_successful.sum() > 0
    assert row.auroc == pytest.approx(mh.auroc(before.score, after.score).item(), abs=1e-3)
    expected_rate = 100 * after.flagged[is_successful].double().mean().item()
    assert row.flagged_fooled == pytest.approx(expected_rate, abs=1e-3)
    assert variables["tables"]["false_alarms"]["threshold"][0] == pytest.approx(detector.threshold)


def test_only_the_stages_downstream_of_a_change_are_recomputed(project):
    project.skip_figures()

    def run_stages(notebook="5_attacks", **inputs):
        variables = project.run_interactively(notebook, **inputs)
        return list_computed_stages(variables["context"]), variables["tables"]["auroc"]

    _, expected = run_stages()
    assert run_stages()[0] == set()
    assert run_stages(attack_options="{pgd: {steps: 2}}")[0] >= {"adversarial", "scores"}
    assert run_stages(detectors="softmax, gram")[0] == {"detector", "scores", "threshold"}
    edit = """
def fit_detector(context, classifier, method):
    detector = mh.Detector(classifier, method="gram")
    return detector.fit(context.data.train, context.data.calibration, evaluate=False)
"""
    stages, actual = run_stages(project.read_notebook("5_attacks", fit_detector=edit))
    assert stages == {"detector", "scores", "threshold"}
    assert not actual.equals(expected)
    stages, actual = run_stages(fresh=True)
    assert stages == {
        *("backbone", "adversarial", "corrupted", "predictions"),
        *("detector", "scores", "threshold"),
    }
    assert actual.equals(expected)


def test_pretrained_detector_is_the_bundled_one(project):
    variables = project.run_interactively(
        "5_attacks",
        params="attacks-quick",
        test_images=2,
        detectors="robust",
        attacks="fgsm",
        corruptions="[]",
        adaptive_epsilons="[]",
    )
    benchmark, expected = variables["benchmark"], mh.Detector.pretrained("resnet18")
    assert benchmark.compute_threshold("robust") == expected.threshold
    scores = benchmark.compute_scores("robust")
    torch.testing.assert_close(scores, expected.score(benchmark.clean.floats()))


def test_dry_run_lists_the_jobs_and_downloads_nothing(project):
    output = project.command("run", "attacks", "--dry-run")
    assert "cifar10_resnet18_rkl_adversarial_seed0" in output
    assert not list(project.directory.glob("data/*")) + list(project.directory.glob("results/*"))


def test_nothing_cached_outlives_the_weights_that_it_was_computed_from(project):
    """Training again on other hardware gives other weights under the same key."""
    project.skip_figures()
    project.run_interactively("5_attacks")
    (path,) = project.directory.glob("results/.cache/backbone-*/finished.json")
    record = read_record(path)
    with path.with_name("history.csv").open("a") as history:
        history.write("\n")
    record["checksums"]["history.csv"] = compute_checksum(path.with_name("history.csv"))
    write_record(path, record)
    context = project.run_interactively("5_attacks")["context"]
    assert read_job_records(context.run_directory, context.job)[-1]["cached"] == ["backbone"]


def test_detector_that_cannot_be_saved_is_still_measured(project):
    project.skip_figures()
    edit = """
def fit_detector(context, classifier, method):
    detector = mh.Detector(classifier, method=method)
    detector.fit(context.data.train, context.data.calibration, evaluate=False)
    detector.fitted_method.examine = lambda x: (x.mean((1, 2, 3)), classifier(x)[:, None])
    return detector
"""
    notebook = project.read_notebook("5_attacks", fit_detector=edit)
    benchmark = project.run_interactively(notebook)["benchmark"]
    expected = benchmark.clean.floats().mean((1, 2, 3))
    torch.testing.assert_close(benchmark.compute_scores("softmax"), expected)


def test_run_reuses_the_stages_that_other_processes_filled(project):
    project.skip_figures()
    overrides = ["-p", "adaptive_detectors", "softmax"]
    process = project.start("tiny", "--workers", 2, *overrides, module="scripts.fill_attack_cache")
    output, _ = process.communicate()
    assert process.returncode == 0, output
    context = project.run_interactively("5_attacks", adaptive_detectors="softmax")["context"]
    assert list_computed_stages(context) == {"undefended"}
