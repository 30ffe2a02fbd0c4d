import html
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from mhui_study.analysis.claims import PAPER_CLAIMS
from mhui_study.analysis.validity import find_invalid_jobs
from mhui_study.cli.main import main
from mhui_study.reporting import plots, tables
from mhui_study.reporting.overview import build_overview
from mhui_study.reporting.page import Overview, ReportPage
from mhui_study.reporting.report import SweepReport
from mhui_study.results import Results
from mhui_study.storage.records import read_record, write_record

ROOT = Path(__file__).parents[3]
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
A4_CONTENT_WIDTH = 680  # CSS pixels between margins of 15 mm.


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


def test_redraw_draws_the_latest_run_and_leaves_it_unchanged(report_directory, stored_run):
    assert 'id="table1"' in (report_directory / "report.html").read_text(encoding="utf-8")
    expected = read_files(stored_run.run_directory) | {Path("report.html"): b""}
    assert read_files(report_directory.with_name("v2")) == expected


def test_redraw_without_a_run_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["redraw"]) == 2


@pytest.mark.skipif(not CHROMIUM, reason="no Chromium is on the PATH")
def test_first_screen_has_the_verdicts_and_the_figure_and_nothing_overflows(tmp_path):
    run = Results(max(ROOT.glob("results/cpu/2*")))
    report = SweepReport(run, tmp_path)
    report.add_headline()
    report.start_section("Widest tables")
    report.add_verdicts()
    report.add_summary("controls", tables.summarize_controls(run), "", "")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.goto(report.finish().as_uri())
        assert page.locator("#verdicts tbody tr").count() == len(PAPER_CLAIMS)
        box = page.locator("#overview img").bounding_box()
        assert box["y"] + box["height"] <= 800
        for media, width in (("screen", 1280), ("print", A4_CONTENT_WIDTH)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            for element in page.locator("html, .table").all():
                assert element.evaluate("node => node.scrollWidth <= node.clientWidth")


def test_names_stay_text_in_the_report(stored_run, tmp_path):
    name = r"<img src=x> $a_b$ 50% \end"
    layout = pd.DataFrame({name: [name]}, index=[name])
    page = ReportPage(tmp_path)
    item = page.add_table("named", layout, {name: layout}, "Title", "Caption.")
    manifest = stored_run.manifest | {"study": name, "parameters": {"datasets": [name]}}
    path = page.write(Overview(name, name, [name], {name: [name]}, [name]), manifest)
    for text in (path.read_text(encoding="utf-8"), item._repr_html_()):
        assert "<img src=x>" not in text and html.escape(name) in text
    assert "mathjax_ignore" in item._repr_html_()
    latex = (tmp_path / "tables" / "named.tex").read_text(encoding="utf-8")
    assert latex.count(r"img src=x\textgreater{} \$a\_b\$ 50\% \textbackslash{}end") == 4


def test_results_display_a_ranking_over_all_epsilons(edit_run):
    run = edit_run()
    mean = run.sweep.query("method == 'mhui' and score == 'entropy'")["auroc"].mean()
    text = run._repr_html_()
    assert f"MH-UI {mean:.1f}" in text and "<code>subsets</code>" in text


def test_work_reused_from_other_hardware_is_named(edit_run):
    directory = edit_run().run_directory
    record = read_record(path := directory / "cells/colours_resnet18_dsui_seed0/2_sweep.json")
    record["computed_from"]["backbone"]["hardware"] |= {"device": "GTX", "native_bf16": False}
    write_record(path, record)
    assert "GTX in float32" in " ".join(build_overview(Results(directory)).setup)


def test_the_width_is_stated_only_for_backbones_that_it_scales(stored_run, monkeypatch):
    width = f"{stored_run.parameters.width:g} ×"
    assert width in build_overview(stored_run).introduction
    monkeypatch.setattr(Results, "settings", [("colours", "timm/resnet18")])
    overview = build_overview(stored_run)
    assert width not in " ".join([overview.introduction, *overview.setup])


INVALID_TABLES = {
    "chance accuracy": {"accuracy": lambda table: table.assign(accuracy=58.3)},
    "constant prediction": {"sample": lambda table: table.assign(predicted=0)},
    "failed attack": {"auroc": lambda table: table.assign(fooled=0)},
}


@pytest.mark.parametrize("transforms", INVALID_TABLES.values(), ids=INVALID_TABLES)
def test_invalid_run_gives_warnings_and_no_auroc(edit_run, transforms, tmp_path):
    run = edit_run(**transforms)
    reasons = find_invalid_jobs(run)
    assert list(reasons) == run.jobs
    report = SweepReport(run, tmp_path)
    assert report.add_headline() == []
    report.start_section("Details")
    report.add_summary("methods", tables.summarize_methods(run), "", "")
    page = report.finish().read_text(encoding="utf-8")
    aurocs = {f"{value:.1f}" for value in run.sweep["auroc"]} - {"100.0", "58.3"}
    for text in (run.format_headline(), run._repr_html_(), page.partition("<body>")[2]):
        assert all(reason in text for reason in reasons.values())
        assert not aurocs & set(re.findall(r"\d+\.\d+", text.partition("<details>")[0]))


def test_invalid_job_is_left_out_of_the_findings_of_the_others(edit_run):
    run = edit_run("*mhui*", **INVALID_TABLES["chance accuracy"])
    overview = build_overview(run)
    (findings,) = overview.findings.values()
    assert len(overview.warnings) == 1
    for text in (" ".join(findings), run.format_headline()):
        assert "DS-UI" in text and "MH-UI" not in text and "Softmax" not in text


def test_plugins_appear_in_tables_and_figures_without_being_imported(edit_run):
    def rename_method(table):
        return table.replace({"method": {"dsui": "my_method"}})

    def add_plugin_rows(table):
        rows = table.query("method == 'mhui' and score == 'entropy' and attack == 'fgsm'")
        table = rename_method(table)
        return pd.concat([table, rows.assign(score="my_score"), rows.assign(attack="my_attack")])

    directory = edit_run(auroc=add_plugin_rows, sample=rename_method).run_directory
    manifest = read_record(directory / "manifest.json")
    manifest["parameters"] |= {
        "plugins": ["absent.py"],
        "methods": ["mhui", "my_method"],
        "backbones": ["my_backbone"],
        "controls": ["my_attack"],
    }
    manifest["display_names"] = {"method": {"my_method": "My method"}}
    write_record(directory / "manifest.json", manifest)
    for path in list(directory.glob("cells/*")):
        name = path.name.replace("resnet18", "my_backbone").replace("dsui", "my_method")
        path.rename(path.with_name(name))

    run = Results(directory)
    ((subtitle, layout),) = tables.summarize_controls(run).format_tables().items()
    assert "my_backbone" in subtitle
    assert {"My method", "my_score", "my_attack"} <= {
        label for row in layout.index for label in row
    }
    assert "My method" in run._repr_html_() and "my_score" in run.format_headline()
    figure = plots.plot_auroc_by_epsilon(run.sweep, 2)
    assert "My method" in [text.get_text() for text in figure.legends[0].get_texts()]
    assert any("my_score" in axes.get_title() for axes in figure.axes)
