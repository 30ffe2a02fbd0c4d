"""The attack benchmark's report, mostly on a stored result of format 1."""

import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from mhui_study.analysis.attack_tables import summarize_detection
from mhui_study.lab.sources import find_sources
from mhui_study.reporting import attack_layouts, attack_report
from mhui_study.reporting.page import ReportPage
from mhui_study.results import Results

ROOT = Path(__file__).parents[3]
RUN_DIRECTORY = ROOT / "tests" / "stored" / "attacks-format-1"
CHROMIUM = shutil.which("chromium")
A4_CONTENT_WIDTH = 680


@pytest.fixture
def run():
    return Results(RUN_DIRECTORY)


@pytest.fixture
def run_copy(project):
    return shutil.copytree(RUN_DIRECTORY, project.directory / "results" / "attacks" / "2027")


def test_summary_agrees_with_the_stored_one(run):
    actual, stored = summarize_detection(run["auroc"], run["false_alarms"]), run["summary"]
    assert (100 - actual["mean_auroc"]).tolist() == pytest.approx(stored["mean_miss"], abs=1e-3)
    columns = ["method", "worst_attack", "worst_epsilon", "worst_auroc"]
    pd.testing.assert_frame_equal(actual[columns], stored[columns])


def test_docs_show_the_committed_summary():
    page = (ROOT / "docs" / "attacks.md").read_text(encoding="utf-8")
    directory = max(ROOT.glob("results/attacks/2*"))
    assert directory.name in page
    lines = attack_report.format_markdown(Results(directory))["summary"].splitlines()
    rows = [line for line in lines if "Detected" not in line and "---" not in line]
    assert rows and [row for row in rows if row not in page] == []


def test_markdown_of_format_1_has_lossless_tables(run):
    tables = attack_report.format_markdown(run, "attack_head")
    assert [name for name, text in tables.items() if not text] == ["adaptive_attacks"]
    expected = run["auroc"].query("method == 'attack_head' and attack == 'cw'")["auroc_fooled"]
    assert all(f"| CW † | {value:.1f} |" in tables["auroc"] for value in expected)


def test_format_1_is_compared_with_the_lossless_rows_of_a_newer_run(project, run_copy):
    table = pd.read_csv(path := run_copy / "tables" / "auroc.csv", dtype=str)
    table.insert(table.columns.get_loc("heads"), "postprocessing", "lossless")
    pd.concat([table, table.assign(postprocessing="webp", auroc=1)]).to_csv(path, index=False)
    assert "0 of 135" in project.command("compare", run_copy, RUN_DIRECTORY)


def test_headline_and_display_give_detection_rates(run):
    rate = (
        run["auroc"].query("method == 'mhui' and backbone == 'resnet18'")["flagged_fooled"].mean()
    )
    assert f"{rate:.1f}" in run.format_headline()
    assert f"{rate:.1f}" in run._repr_html_()


def test_redraw_keeps_every_value_and_leaves_the_version_unchanged(project, run_copy):
    def read_files():
        return {path: path.read_bytes() for path in run_copy.rglob("*.*")}

    original_files = read_files()
    project.command("redraw", run_copy)
    assert read_files() == original_files
    names = ["auroc", "auroc_fooled", "flagged_fooled", "accuracy", "success", "false_alarms"]
    for new_name, stored_name in [*zip(names, names, strict=True), ("adaptive", "knowing")]:
        actual = run_copy.with_name("scratch") / "tables" / f"{new_name}.csv"
        assert actual.read_bytes() == original_files[run_copy / "tables" / f"{stored_name}.csv"]
    assert "0 of 135" in project.command("compare", run_copy, RUN_DIRECTORY)


def test_explorer_lists_both_networks(run_copy):
    loaders, errors = find_sources(run_copy.parents[1])
    row_counts = [len(load().aurocs) for name, load in loaders.items() if "attacks/" in name]
    assert (row_counts, errors) == ([72, 63], {})


@pytest.mark.skipif(not CHROMIUM, reason="no Chromium is on the PATH")
def test_first_screen_has_the_detection_rates_and_nothing_overflows(run, tmp_path):
    report = ReportPage(tmp_path)
    attack_report.add_summary(report, run)
    attack_report.add_detection(report, run)
    path = report.write(attack_report.build_overview(run), run.manifest)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.goto(path.as_uri())
        for media, width in (("print", A4_CONTENT_WIDTH), ("screen", 1280)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            for element in page.locator("html, .table").all():
                assert element.evaluate("node => node.scrollWidth <= node.clientWidth")
        box = page.locator("#summary table").last.bounding_box()
        assert box["y"] + box["height"] <= 800


def test_summary_averages_seeds_and_skips_attacks_that_never_succeed():
    job = {"dataset": "cifar10", "backbone": "resnet18", "method": "gram", "images": 9}
    conditions = {"attack": ["pgd", "cw", "square"], "epsilon": [2 / 255, math.nan, 8 / 255]}
    aurocs = pd.concat(
        pd.DataFrame(job | conditions | {"auroc_fooled": values, "flagged_fooled": values})
        for values in ([90, 60, math.nan], [90, 80, math.nan])
    ).reset_index()
    false_alarms = pd.DataFrame([job | {"change": "clean", "false_alarms": 5.0}])
    (text,) = attack_layouts.format_by_attack(aurocs, "auroc_fooled").values()
    assert text["Gram"].tolist() == ["90.0", "70.0", "–"]
    (text,) = attack_layouts.format_summary(summarize_detection(aurocs, false_alarms)).values()
    assert text.loc["Gram"].tolist() == ["80.0", "70.0 (CW †)", "5.0", "–", "80.0", "70.0"]


def test_summary_separates_lossy_files_and_takes_the_worst_of_all():
    job = {"dataset": "cifar10", "backbone": "resnet18", "method": "gram", "images": 9}
    variants = {"attack": "pgd", "epsilon": 2 / 255, "postprocessing": ["lossless", "webp", "avif"]}
    values = {"auroc_fooled": [99, 90, 70], "flagged_fooled": [95, 40, 60]}
    aurocs = pd.DataFrame(job | variants | values)
    false_alarms = pd.DataFrame([job | {"change": "clean", "false_alarms": 5.0}])
    (text,) = attack_layouts.format_summary(summarize_detection(aurocs, false_alarms)).values()
    assert text.loc["Gram"].tolist() == [
        *("95.0", "50.0", "40.0 (PGD 2/255, WebP 80)"),
        *("5.0", "–", "99.0", "80.0", "70.0"),
    ]
    tables = attack_layouts.format_by_attack(aurocs, "auroc_fooled").values()
    assert [table.iloc[0, 0] for table in tables] == ["99.0", "90.0", "70.0"]


@pytest.mark.parametrize(
    ("table_name", "values"),
    [("accuracy", {"accuracy": 10}), ("auroc", {"fooled": 0, "auroc_fooled": math.nan})],
)
def test_invalid_run_has_warnings_and_no_findings(table_name, values, run_copy, tmp_path):
    path = run_copy / "tables" / f"{table_name}.csv"
    pd.read_csv(path).assign(**values).to_csv(path, index=False)
    run = Results(run_copy)
    run.manifest["data"]["cifar10"]["classes"] = 10
    overview, page = attack_report.build_overview(run), ReportPage(tmp_path)
    assert (len(overview.warnings), overview.findings) == (2, {})
    assert attack_report.add_summary(page, run) == []
    assert attack_report.add_detection(page, run)
    assert all(warning in run.format_headline() for warning in overview.warnings)
