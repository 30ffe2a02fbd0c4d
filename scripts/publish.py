"""`python -m scripts.publish` copies the committed tables into the page that discusses them."""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from mhui_study.analysis.claim_evaluation import evaluate_claims
from mhui_study.analysis.run_tables import RunTables
from mhui_study.config.project import find_project_directory
from mhui_study.reporting import tables
from mhui_study.reporting.summary import Summary
from mhui_study.reporting.verdict_tables import format_verdict_matrix
from mhui_study.storage.records import write_text

PAGE = Path("docs", "reproduction.md")
SLOT = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
CIFAR10_GOOGLENET = "dataset == 'cifar10' and backbone == 'googlenet'"


def open_linked_run(project_directory: Path, page: str) -> RunTables:
    """Return the one version of the cpu study that the text `page` links to."""
    (path,) = set(re.findall(r"results/cpu/[\d-]+", page))
    return RunTables(project_directory / path)


def fill_page(project_directory: Path) -> str:
    """Return the page's text, with each slot filled from the version that it links to."""
    page = (project_directory / PAGE).read_text(encoding="utf-8")
    run = open_linked_run(project_directory, page)
    table_1 = f"{CIFAR10_GOOGLENET} and (score == 'entropy' or heads == '1-10')"
    slots = {
        "verdicts": format_verdict_matrix(evaluate_claims(run)[0]),
        "table1": _join_settings(tables.summarize_combinations(run), table_1),
        "table2": _join_settings(
            replace(tables.summarize_head_accuracy(run), rows=[], columns=["head"]),
            "backbone == 'googlenet' and head < 10",
        ),
        "table3": _join_settings(
            replace(tables.summarize_method_accuracy(run), rows=[], columns=["method"])
        ),
    }
    return SLOT.sub(lambda slot: f"{slot[1]}{_format_markdown(slots[slot[2]])}\n{slot[3]}", page)


def _join_settings(summary: Summary, condition: str = "seeds > 0") -> pd.DataFrame:
    """Return the rows that match `condition` as one table, with means and deviations only."""
    values = summary.values.query(condition).drop(columns=["low", "high"], errors="ignore")
    parts = replace(summary, values=values).format_tables()
    if len(parts) == 1:
        return parts.popitem()[1]
    return pd.concat({subtitle.partition(":")[0]: part for subtitle, part in parts.items()})


def _format_markdown(table: pd.DataFrame) -> str:
    labels = [", ".join(label) if isinstance(label, tuple) else label for label in table.index]
    return f"\n{table.set_axis(labels).to_markdown(disable_numparse=True)}\n"


if __name__ == "__main__":
    write_text(find_project_directory() / PAGE, fill_page(find_project_directory()))
