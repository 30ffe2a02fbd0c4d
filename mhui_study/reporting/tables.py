"""The measurement tables of the ε sweep. Every value is a percentage."""

from collections.abc import Sequence

import pandas as pd

from mhui_study.analysis import paper
from mhui_study.analysis.run_tables import SETTING, RunTables
from mhui_study.reporting.summary import Summary, aggregate_seeds

MASKING_ATTACKS = ("fgsm", "pgd", "fgsm_transfer")


def summarize_methods(run: RunTables, value: str = "auroc") -> Summary:
    """Return the column `value` of the sweep, by score, method and ε."""
    table = run.select_table_epsilons(run.sweep)
    return summarize_table(run, table, ["score", "method"], value=value)


def summarize_combinations(run: RunTables) -> Summary:
    """Return MH-UI's AUROC by score, head combination and ε, with the paper's Table 1."""
    table = _select_mhui_rows(run["combinations"])
    return summarize_table(run, table, ["score", "heads"], reported=paper.TABLE_1)


def summarize_head_accuracy(run: RunTables) -> Summary:
    """Return the clean accuracy of each of MH-UI's heads, with the paper's Table 2."""
    table = run["accuracy"]
    table = _select_mhui_rows(table[table["method"].isin(run["combinations"]["method"])])
    return summarize_table(run, table, ["head"], [], "accuracy", paper.TABLE_2)


def summarize_method_accuracy(run: RunTables) -> Summary:
    """Return each method's clean accuracy, with the paper's Table 3."""
    return summarize_table(run, run.clean_accuracy, ["method"], [], "accuracy", paper.TABLE_3)


def summarize_controls(run: RunTables) -> Summary:
    """Return the AUROC by score, method, attack and ε."""
    table = run.select_table_epsilons(run["auroc"].query("main"))
    return summarize_table(run, table, ["score", "method", "attack"])


def summarize_gradient_masking(run: RunTables) -> Summary:
    """Return the accuracy by method, attack in `MASKING_ATTACKS` and ε.

    Settings that ran neither PGD nor transferred FGSM have no rows.
    """
    table = run.select_table_epsilons(run["auroc"].query("main and method != 'softmax'"))
    table = table[table["attack"].isin(MASKING_ATTACKS)]
    table = table.drop_duplicates([*SETTING, "method", "seed", "attack", "paper_epsilon"])
    table = table[table.groupby(SETTING)["attack"].transform("nunique") > 1]
    return summarize_table(run, table, ["method", "attack"], value="accuracy")


def summarize_variants(run: RunTables) -> Summary:
    """Return MH-UI's AUROC with all heads, by reading of Eq. 3, score and ε."""
    table = _select_mhui_rows(run["variants"])
    # A job's first row uses all heads; later rows include Table 1's combinations.
    table = table[table["heads"] == table.groupby(SETTING)["heads"].transform("first")]
    return summarize_table(run, table, ["variant", "score"])


def summarize_table(
    run: RunTables,
    table: pd.DataFrame,
    rows: Sequence[str],
    columns: Sequence[str] = ("paper_epsilon",),
    value: str = "auroc",
    reported: pd.DataFrame | None = None,
) -> Summary:
    """Average the column `value` of `table` over seeds, and join the paper's `reported` values."""
    # In the stored files, a leading `score` is the last key column.
    keys = [*rows[1:], *columns, "score"] if rows[0] == "score" else [*rows, *columns]
    values = aggregate_seeds(table, keys, value)
    # Group rows by their leading labels, in order of first appearance.
    group_numbers = pd.DataFrame(
        {
            n: values.groupby([*SETTING, *rows[:n]], sort=False).ngroup()
            for n in range(len(rows) + 1)
        }
    )
    order = group_numbers.sort_values(list(group_numbers), kind="stable").index
    values = values.loc[order].reset_index(drop=True)
    if reported is not None:
        values = paper.join_reported(values, reported)
    return Summary(values, rows, columns, run.parameters.paper_epsilon_scale, run.split)


def _select_mhui_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Select one multi-head method, MH-UI if it ran, so that methods are never averaged."""
    method = "mhui" if (table["method"] == "mhui").any() else table["method"].iloc[0]
    return table[table["method"] == method]
