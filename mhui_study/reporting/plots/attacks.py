"""The attack benchmark's figures."""

import re

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mhui_detector.evaluation.corruptions import label_corruption
from mhui_study.analysis.attack_tables import select_first_postprocessing
from mhui_study.analysis.run_tables import SETTING
from mhui_study.config.display_names import format_setting, get_display_name
from mhui_study.reporting.attack_layouts import UNDEFENDED, label_attacks
from mhui_study.reporting.plots.style import (
    GREY,
    add_shared_legend,
    create_subplots,
    get_markers,
    get_palette,
    plot_line,
    plot_lines,
)


def plot_detection_by_attack(aurocs: pd.DataFrame, column: str, y_label: str) -> Figure:
    """Plot `column` of `aurocs`, in percent, by attack and detector for the first file type."""
    return _plot_panels(_add_attack_labels(aurocs), column, y_label)


def plot_auroc_by_postprocessing(summary: pd.DataFrame) -> Figure:
    """Plot the mean AUROC of `summarize_postprocessing`'s output by file type and detector."""
    labelled = summary.assign(label=summary["postprocessing"].map(label_corruption))
    return _plot_panels(labelled, "mean_auroc", "Mean AUROC (%)")


def plot_auroc_by_attack(axes: Axes, table: pd.DataFrame) -> None:
    """Draw the AUROC of successful attacks on `axes`, from one setting's rows of the table."""
    _plot_points(axes, _add_attack_labels(table), "auroc_fooled", list(table["method"].unique()))


def plot_adaptive_success(table: pd.DataFrame) -> Figure:
    """Plot the `adaptive` table's success rates against ε, a panel per setting."""
    table = table.assign(levels=255 * table["epsilon"])
    settings = table.groupby(SETTING, sort=False)
    detectors = [name for name in table["method"].unique() if name not in UNDEFENDED]
    with create_subplots(1, settings.ngroups, sharey=True) as (figure, grid):
        for axes, (setting, rows) in zip(grid.flat, settings, strict=True):
            for name, linestyle in zip(UNDEFENDED, ("-", ":"), strict=True):
                style = {"label": get_display_name("method", name), "linestyle": linestyle}
                undefended = rows[rows["method"] == name]
                plot_line(axes, undefended, "levels", "success", color=GREY, **style)
            defended = rows[rows["method"].isin(detectors)]
            plot_lines(axes, defended, "levels", "success", "method", detectors)
            axes.set_xscale("log", base=2)
            axes.set_xticks(levels := rows["levels"].unique(), [f"{x:.4g}" for x in levels])
            axes.set(title=format_setting(*setting), xlabel="ε (8-bit levels)", ylim=(-3, 103))
        grid[0, 0].set_ylabel("Misclassified and not flagged (%)")
        add_shared_legend(figure)
    return figure


def _add_attack_labels(aurocs: pd.DataFrame) -> pd.DataFrame:
    rows = select_first_postprocessing(aurocs)
    return rows.assign(label=[re.sub(r" (?!†)", "\n", label) for label in label_attacks(rows)])


def _plot_panels(table: pd.DataFrame, column: str, y_label: str) -> Figure:
    settings = table.groupby(SETTING, sort=False)
    row_height = 1.8 + 0.6 / settings.ngroups
    with create_subplots(settings.ngroups, 1, row_height=row_height) as (figure, grid):
        for axes, (setting, rows) in zip(grid.flat, settings, strict=True):
            _plot_points(axes, rows, column, list(table["method"].unique()))
            axes.set(title=format_setting(*setting), ylabel=y_label)
        add_shared_legend(figure)
    return figure


def _plot_points(axes: Axes, table: pd.DataFrame, column: str, detectors: list[str]) -> None:
    labels = list(table["label"])
    names = {name: get_display_name("method", name) for name in table["method"].unique()}
    palette, markers = get_palette(detectors), get_markers(detectors)
    sns.pointplot(
        x=labels,
        y=table[column].to_numpy(),
        hue=table["method"].map(names).to_numpy(),
        palette={label: palette[name] for name, label in names.items()},
        markers=[markers[name] for name in names],
        dodge=0.6 if len(names) > 1 else False,
        errorbar="sd",
        linestyle="none",
        markeredgewidth=0,
        markersize=4.5,
        ax=axes,
    )
    if legend := axes.get_legend():
        legend.remove()
    for boundary in range(1, len(set(labels))):
        axes.axvline(boundary - 0.5, color=GREY, linewidth=0.4, alpha=0.4)
    if len(set(labels)) > 10:
        axes.tick_params("x", labelsize="x-small")
    axes.set_ylim(-4, 104)
    if "auroc" in column:
        axes.axhline(50, color=GREY, linewidth=0.6)
