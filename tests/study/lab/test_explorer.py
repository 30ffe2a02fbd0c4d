import json
import shutil
from pathlib import Path
from urllib.parse import quote

import ipywidgets as widgets
import pytest

import mhui_core as mh
from mhui_study import lab
from mhui_study.lab import sources
from mhui_study.results import Results

ROOT = Path(__file__).parents[3]


def select_heads(selector, *heads):
    for head, checkbox in enumerate(selector.checkboxes, 1):
        checkbox.value = head in heads


def get_notes(figure):
    return " ".join(w.value for w in figure.control_panel.children if isinstance(w, widgets.Label))


def test_selected_heads_draw_their_stored_curve(results_directory, drawn_texts):
    figure = lab.explore(results_directory)
    select_heads(figure.controls["left"], 1, 2, 8)
    combinations = Results(results_directory / "old/v1")["combinations"].query("heads == '1-2,8'")
    for score, rows in combinations.groupby("score"):
        figure.controls["score"].value = score
        assert f"{rows['auroc'].mean():.1f} with heads 1-2,8" in drawn_texts[-1]
    select_heads(figure.controls["left"], 3)
    assert "with heads" not in drawn_texts[-1]


def test_compared_means_cover_the_same_epsilons(results_directory, drawn_texts):
    committed = max(ROOT.glob("results/cpu/2*"))
    shutil.copytree(committed / "cells", results_directory / "cpu/v0/cells")
    shutil.copy(committed / "manifest.json", results_directory / "cpu/v0")
    figure = lab.explore(results_directory)
    assert figure.controls["right"].value[0].startswith("cpu/v0")
    left, right = (text.splitlines()[0] for text in drawn_texts[-2:])
    assert left == right and "2 ε" in left


def test_runs_without_mhui_are_shown_and_unreadable_ones_named(results_directory):
    study_directory = results_directory / "old"
    shutil.copytree(study_directory / "v1", study_directory / "v0")
    shutil.rmtree(next(study_directory.glob("v0/cells/*mhui*")))
    for name, format_version in {"newer": 99, "empty": 1}.items():
        (study_directory / name).mkdir()
        manifest = json.dumps({"format_version": format_version})
        (study_directory / name / "manifest.json").write_text(manifest)
    figure = lab.explore(results_directory)
    left, right = figure.controls["left"], figure.controls["right"]
    assert (left.value[0][:6], right.value[0][:6]) == ("old/v1", "old/v0")
    assert left.checkboxes and not right.checkboxes
    notes = get_notes(figure)
    assert "old/newer" in notes and "99" in notes and "old/empty" in notes
    assert str(results_directory) not in notes


def test_attack_benchmark_disables_the_score_control(results_directory):
    shutil.copytree(max(ROOT.glob("results/attacks/2*")), results_directory / "attacks/v2")
    figure = lab.explore(results_directory)
    initial_png, left = figure.png, figure.controls["left"]
    assert left.value[0].startswith("old/v1") and not figure.controls["score"].disabled
    left.dropdown.value = next(name for name in left.dropdown.options if "attacks/v2" in name)
    assert figure.png != initial_png and not left.checkboxes
    assert figure.controls["score"].disabled


def test_explorer_computes_from_the_sample_without_stored_runs(tmp_path, monkeypatch, sample):
    monkeypatch.setattr(sources, "BUNDLED_IMAGE_COUNT", 8)
    figure = lab.explore(tmp_path / "absent")
    assert "mhui run" in get_notes(figure)
    left = figure.controls["left"]
    actual = left.loaders[left.dropdown.value]().select_subsets("entropy", "1-8")
    model, images = mh.load_pretrained("resnet18"), sample.test[:8]
    sweep = mh.fgsm_sweep(
        model, images.floats(), images.labels, epsilons=actual["paper_epsilon"] / 2
    )
    expected = sweep.query("score == 'entropy'")["auroc"].tolist()
    assert actual["auroc"].tolist() == pytest.approx(expected, abs=0.01)


def test_report_links_are_relative_and_escaped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "href" not in lab.link_reports().data
    (directory := tmp_path / "results" / "a & b#" / "v1").mkdir(parents=True)
    (directory / "report.html").touch()
    links = lab.link_reports().data
    assert f'href="{quote("results/a & b#/v1/report.html")}"' in links and "a &amp; b" in links
