"""The README and the reproduction's page agree with the committed results."""

import json
import re
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from mhui_study.analysis.claim_evaluation import evaluate_claims
from mhui_study.analysis.run_tables import select_setting
from scripts import publish

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / publish.PAGE).read_text(encoding="utf-8")
README = (ROOT / "README.md").read_text(encoding="utf-8")
CIFAR10_SETTINGS = [("cifar10", "googlenet"), ("cifar10", "resnet18")]


@pytest.fixture(scope="module")
def run():
    return publish.open_linked_run(ROOT, PAGE)


def compute_mean_aurocs(run, setting, value="auroc"):
    rows = select_setting(run.sweep.query("score == 'entropy'"), *setting)
    return rows.pivot_table(value, "paper_epsilon", "method")


def read_readme_row(label):
    (row,) = re.findall(rf"^\| {re.escape(label)}.*", README, re.MULTILINE)
    return re.findall(r"(?<![\d.])\d+\.\d\b", row.split("|", 2)[2])


def test_page_shows_the_committed_tables():
    assert publish.fill_page(ROOT) == PAGE, "run python -m scripts.publish"


def test_stored_verdicts_follow_from_the_jobs(run):
    stored = pd.read_csv(run.run_directory / "tables" / "claims.csv")
    assert run.jobs == run.parameters.jobs
    assert evaluate_claims(run)[0]["verdict"].tolist() == stored["verdict"].tolist()


@pytest.mark.parametrize("setting", CIFAR10_SETTINGS)
def test_prior_networks_lead_on_cifar10_except_at_the_smallest_epsilon(run, setting):
    aurocs = compute_mean_aurocs(run, setting)
    assert aurocs.loc[0.05].idxmax() == "mhui"
    assert (aurocs[["dpn", "rkl"]].min(axis=1) > aurocs["mhui"]).loc[0.15:0.7].all()


def test_mhui_is_last_on_svhn(run):
    aurocs = compute_mean_aurocs(run, ("svhn-subset", "googlenet"))
    assert set(aurocs.idxmin(axis=1)) == {"mhui"}


@pytest.mark.parametrize(("label", "method"), [("MH-UI", "mhui"), ("RKL", "rkl")])
def test_readme_quotes_the_committed_sweep(run, label, method):
    aurocs = compute_mean_aurocs(run, CIFAR10_SETTINGS[0]).loc[[0.05, 0.25, 1.0], method]
    assert read_readme_row(label)[:3] == [f"{auroc:.1f}" for auroc in aurocs]


@pytest.mark.parametrize(
    ("label", "method"), [("Feature squeezing", "feature_squeezing"), ("Both heads", "robust")]
)
def test_readme_quotes_the_committed_attack_benchmark(label, method):
    (path,) = ROOT.glob("results/attacks/2*/tables/auroc.csv")
    rows = pd.read_csv(path).query("method == @method")
    is_lossy = rows["postprocessing"] != "lossless"
    means = rows.groupby(is_lossy)[["auroc_fooled", "flagged_fooled"]].mean().unstack()
    assert read_readme_row(label) == [f"{mean:.1f}" for mean in means]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_git_tracks_one_finished_version_per_study():
    command = ["git", "ls-files", "results/*/manifest.json"]
    paths = [ROOT / name for name in subprocess.check_output(command, cwd=ROOT, text=True).split()]
    assert {json.loads(path.read_bytes())["status"] for path in paths} == {"finished"}
    assert len({path.parents[1] for path in paths}) == len(paths)
