import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from mhui_study.analysis import paper
from mhui_study.analysis.ablation import compute_head_contributions
from mhui_study.reporting import tables
from mhui_study.reporting.latex import MAX_ROWS, format_latex_table
from mhui_study.reporting.summary import Summary, aggregate_seeds


def test_contribution_is_the_mean_gain_of_joining_a_subset():
    subsets = pd.DataFrame(
        {
            "heads": ["1-2", "1,3", "2-3", "1-3"],
            "size": [2, 2, 2, 3],
            "score": "entropy",
            "0.1": [60.0, 70, 85, 80],
        }
    )
    gains = compute_head_contributions(subsets).set_index("head")["gain"]
    assert gains.to_dict() == {1: -5, 2: 10, 3: 20}


@pytest.mark.parametrize(
    ("dataset", "backbone", "expected"),
    [
        ("cifar10-sample", "googlenet", ["91.0 ± 1.4", "93.1 ± 0.6"]),
        ("cifar100", "googlenet", ["91.0 ± 1.4"]),
        ("cifar10", "resnet18", ["91.0 ± 1.4"]),
    ],
)
def test_reported_values_appear_only_in_the_papers_settings(dataset, backbone, expected):
    key = {"dataset": dataset, "backbone": backbone, "method": "mhui"}
    table = pd.DataFrame(key | {"seed": [0, 1], "accuracy": [90, 92], "images": 1000})
    values = paper.join_reported(aggregate_seeds(table, ["method"], "accuracy"), paper.TABLE_3)
    ((subtitle, layout),) = Summary(values, ["method"], [], 2).format_tables().items()
    assert layout.loc["MH-UI"].tolist() == expected
    assert "2 seeds" in subtitle and "1,000" in subtitle


@pytest.mark.parametrize(("seed_count", "shown", "absent"), [(1, "[", "±"), (2, "±", "[")])
def test_table_has_one_kind_of_interval(stored_run, seed_count, shown, absent):
    extra_seeds = [
        stored_run.sweep.query("method == 'mhui'").assign(seed=seed)
        for seed in range(1, seed_count)
    ]
    summary = tables.summarize_table(
        stored_run, pd.concat([stored_run.sweep, *extra_seeds]), ["score", "method"]
    )
    (layout,) = summary.format_tables().values()
    text = "".join(layout.to_numpy().flat)
    assert shown in text and absent not in text


def test_gradient_masking_table_has_each_methods_accuracy_per_attack(stored_run, edit_run):
    assert tables.summarize_gradient_masking(stored_run).values.empty

    def add_attacks(table):
        fgsm = table.query("attack == 'fgsm'")
        accuracies = {"pgd": 1.0, "fgsm_transfer": 40.0}
        return pd.concat(
            [table, *(fgsm.assign(attack=a, accuracy=v) for a, v in accuracies.items())]
        )

    values = tables.summarize_gradient_masking(edit_run(auroc=add_attacks)).values
    assert set(values["method"]) == {"mhui", "dsui"} and set(values["seeds"]) == {1}
    accuracies = values.groupby("attack")["mean"].agg(set).to_dict()
    assert accuracies == {
        "fgsm": set(stored_run.sweep["accuracy"].round(4)),
        "pgd": {1},
        "fgsm_transfer": {40},
    }


def test_latex_escapes_special_characters():
    table = pd.DataFrame({"ε_1": ["1 ± 2", "<1|2>"]}, index=[r"\input{x}", "[x] $y$"])
    text = format_latex_table(table, "50% & more", "tab:x")
    for expected in (
        r"$\epsilon$\_1",
        r"\textbackslash{}input\{x\} & 1 $\pm$ 2",
        r"{[}x] \$y\$ & \textless{}1\textbar{}2\textgreater{}",
        r"\caption{50\% \& more}",
    ):
        assert expected in text


def test_long_latex_table_continues_under_unique_labels():
    text = format_latex_table(pd.DataFrame({"a": ["cell"] * (MAX_ROWS + 1)}), "", "tab:x")
    labels = re.findall(r"\\label\{(.*)\}", text)
    assert labels[0] == "tab:x" and len(set(labels)) == 2
    assert text.count("cell") == MAX_ROWS + 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
@pytest.mark.parametrize("columns", ["onecolumn", "twocolumn"])
def test_latex_tables_compile_and_fit_the_page(report_directory, tmp_path, columns):
    body = "".join(
        path.read_text(encoding="utf-8") + r"\clearpage"
        for path in Path(report_directory, "tables").glob("*.tex")
    )
    preamble = rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs,graphicx}}"
    document = rf"{preamble}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "tables.tex").write_text(document, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "tables.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert process.returncode == 0, process.stdout
    assert not re.search("Overfull|Float too large|multiply defined", process.stdout)
