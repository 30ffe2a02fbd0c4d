"""The attack benchmark's tables as text, one per data set and backbone, with means over seeds."""

import pandas as pd

from mhui_detector.evaluation.corruptions import LOSSLESS, label_corruption
from mhui_detector.evaluation.protocol import (
    ADAPTIVE_ATTACKS,
    HELD_OUT_ATTACKS,
    WORST_CASE,
    WORST_CASE_DOUBLED,
)
from mhui_study.analysis.attack_tables import add_postprocessing, select_first_postprocessing
from mhui_study.analysis.run_tables import SETTING
from mhui_study.config.display_names import format_count, format_setting, get_display_name
from mhui_study.reporting.summary import Layouts, pivot_text

MISSING = "–"
# The `method` values of plain PGD in the `adaptive` table, with and without quantization.
UNDEFENDED = ("none", "none_unrounded")
_ADAPTIVE_LABELS = ADAPTIVE_ATTACKS | {
    WORST_CASE: "Any of these",
    WORST_CASE_DOUBLED: "Any of these, doubled steps",
}


def format_summary(summary: pd.DataFrame) -> Layouts:
    """Lay out the output of `summarize_detection`: a row per detector."""
    if summary.empty:
        return {}
    numbers = summary.select_dtypes("number").map(format_number)
    has_both = summary[["lossless_auroc", "lossy_auroc"]].notna().any().all()
    means = ["lossless", "lossy"] if has_both else ["mean"]
    columns = {
        **{f"Detected, {name}": numbers[f"{name}_detection_rate"] for name in means},
        "Detected, worst attack": numbers["lowest_detection_rate"]
        + [f" ({attack})" for attack in label_variants(summary, "lowest_detection_")],
        "False alarms, clean": numbers["clean_false_alarms"],
        "False alarms, worst corruption": summary["highest_false_alarms"].map(format_number),
        **{f"AUROC, {name}": numbers[f"{name}_auroc"] for name in means},
        "AUROC, worst attack": numbers["worst_auroc"],
    }
    text = pd.DataFrame(columns).set_axis(label_detectors(summary))
    return {
        _format_subtitle(rows): text.iloc[rows.index]
        for _, rows in summary.reset_index().groupby(SETTING, sort=False)
    }


def format_by_attack(aurocs: pd.DataFrame, column: str) -> Layouts:
    """Lay out `column` of `aurocs` by attack and detector, with a table per post-processing."""
    layouts: Layouts = {}
    for name, rows in add_postprocessing(aurocs).groupby("postprocessing", sort=False):
        tables = _pivot(rows, label_attacks(rows), label_detectors(rows), column)
        suffix = "" if name == LOSSLESS else f", after {label_corruption(name)}"
        layouts |= {subtitle + suffix: table for subtitle, table in tables.items()}
    return layouts


def format_by_postprocessing(table: pd.DataFrame, column: str) -> Layouts:
    """Lay out `column` of `table`, which has one method per setting, by attack and file type."""
    table = add_postprocessing(table).drop(columns=f"{column}_se", errors="ignore")
    return _pivot(table, label_attacks(table), _label_postprocessing(table), column)


def format_postprocessing_summary(summary: pd.DataFrame, column: str) -> Layouts:
    """Lay out `column` of the output of `summarize_postprocessing` by detector and file type."""
    return _pivot(summary, label_detectors(summary), _label_postprocessing(summary), column)


def format_false_alarms(table: pd.DataFrame) -> Layouts:
    """Lay out the `false_alarms` table by corruption and detector."""
    corruptions = [label_corruption(name) for name in table["change"]]
    return _pivot(table, corruptions, label_detectors(table), "false_alarms")


def format_success(table: pd.DataFrame) -> Layouts:
    """Lay out the `success` table: per attack and network, the success rate and the L2 norm."""
    table = select_first_postprocessing(table)
    attacks, networks = label_attacks(table), label_detectors(table)
    rates = _pivot(table, attacks, [f"{name}: success" for name in networks], "success")
    norms = _pivot(table, attacks, [f"{name}: L2" for name in networks], "median_l2", decimals=2)
    return {subtitle: rates[subtitle].join(norms[subtitle]) for subtitle in rates}


def format_adaptive(table: pd.DataFrame) -> Layouts:
    """Lay out the `adaptive` table by detector and ε."""
    budgets = [format_levels(epsilon) for epsilon in table["epsilon"]]
    return _pivot(table, label_detectors(table), budgets, "success", decimals=0)


def format_adaptive_attacks(table: pd.DataFrame) -> Layouts:
    """Lay out the `adaptive_attacks` table by attack and ε, with a table per detector."""
    layouts: Layouts = {}
    for method, rows in table.groupby("method", sort=False):
        budgets = [format_levels(epsilon) for epsilon in rows["epsilon"]]
        tables = _pivot(rows, list(rows["attack"].map(_ADAPTIVE_LABELS)), budgets, "success")
        prefix = get_display_name("method", method)
        layouts |= {f"{prefix}, {subtitle}": table for subtitle, table in tables.items()}
    return layouts


def format_markdown_tables(layouts: Layouts) -> str:
    """Return `layouts` as Markdown, with each subtitle in its table's first cell."""
    tables = []
    for subtitle, table in layouts.items():
        rows = [[subtitle, *table], ["---"] * (1 + table.shape[1]), *table.itertuples()]
        tables.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(tables)


def label_variants(table: pd.DataFrame, prefix: str) -> list[str]:
    """Return `label_attacks`, followed by the `<prefix>postprocessing` of each lossy row."""
    return [
        attack if name == LOSSLESS else f"{attack}, {label_corruption(name)}"
        for attack, name in zip(
            label_attacks(table, prefix), table[f"{prefix}postprocessing"], strict=True
        )
    ]


def label_attacks(table: pd.DataFrame, prefix: str = "") -> list[str]:
    """Return a label per row, from the columns `<prefix>attack` and `<prefix>epsilon`."""
    return [
        get_display_name("attack", name)
        + ("" if pd.isna(epsilon) else f" {format_levels(epsilon)}")
        + " †" * (name in HELD_OUT_ATTACKS)
        for name, epsilon in zip(table[f"{prefix}attack"], table[f"{prefix}epsilon"], strict=True)
    ]


def label_detectors(table: pd.DataFrame) -> list[str]:
    """Return a label per row, with the image count if it is below the others' in its setting."""
    max_counts = table.groupby(SETTING)["images"].transform("max")
    return [
        get_display_name("method", method) + f" ({count:,} images)" * (count < max_count)
        for method, count, max_count in zip(
            table["method"], table["images"], max_counts, strict=True
        )
    ]


def format_levels(epsilon: float) -> str:
    """Return the pixel `epsilon` in 8-bit levels, such as 8/255."""
    return f"{255 * epsilon:.4g}/255"


def format_number(value: float, decimals: int = 1) -> str:
    """Return `value` with `decimals` digits after the point, or a dash for NaN."""
    return MISSING if pd.isna(value) else f"{value:.{decimals}f}"


def _label_postprocessing(table: pd.DataFrame) -> list[str]:
    return [label_corruption(name) for name in table["postprocessing"]]


def _pivot(
    table: pd.DataFrame, rows: list[str], columns: list[str], value: str, decimals: int = 1
) -> Layouts:
    labelled = table.assign(row=rows, column=columns, error=table.get(f"{value}_se", float("nan")))
    layouts: Layouts = {}
    for _, part in labelled.groupby(SETTING, sort=False):
        means = part.groupby(["row", "column"], sort=False)[[value, "error"]].mean()
        errors = means["error"].map(" ± {:.1f}".format).where(means["error"].notna(), "")
        text = means[value].map(lambda number: format_number(number, decimals)) + errors
        pivoted = pivot_text(text.reset_index(name="text"), ["row"], ["column"])
        layouts[_format_subtitle(part)] = pivoted.replace("", MISSING)
    return layouts


def _format_subtitle(rows: pd.DataFrame) -> str:
    setting = format_setting(*rows[SETTING].iloc[0])
    return f"{setting}: {format_count(rows['images'].max(), 'image')}"
