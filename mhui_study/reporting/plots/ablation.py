"""The effect of the choice of heads on MH-UI's AUROC."""

from collections.abc import Sequence

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mhui_study.analysis.run_tables import SETTING
from mhui_study.config.display_names import format_setting, get_display_name
from mhui_study.reporting.plots import style


def plot_subset_aurocs(
    subsets: pd.DataFrame, paper_epsilons: Sequence[float], score: str = "entropy"
) -> Figure:
    """Plot the distribution of the AUROCs in `subsets`, averaged over seeds, by subset size.

    There is a row per setting and a panel for each of `paper_epsilons`.
    """
    settings = subsets[subsets["score"] == score].groupby(SETTING, sort=False)
    shape = settings.ngroups, len(paper_epsilons)
    with style.create_subplots(*shape, row_height=2.0, sharey="row") as (figure, grid):
        for row, (setting, table) in zip(grid, settings, strict=True):
            for axes, eps in zip(row, paper_epsilons, strict=True):
                aurocs = table.groupby(["size", "heads"])[str(eps)].mean().droplevel("heads")
                for percent, alpha, label in ((100, 0.15, "Range"), (50, 0.35, "Middle half")):
                    sns.lineplot(
                        aurocs,
                        estimator="median",
                        errorbar=("pi", percent),
                        err_kws={"alpha": alpha, "linewidth": 0, "label": label},
                        color=style.NEUTRAL,
                        label="Median subset",
                        legend=False,
                        ax=axes,
                    )
                axes.axhline(aurocs.iloc[-1], color=style.ACCENT, linestyle="--", label="All heads")
                axes.set(title=f"ε = {eps:.4g}", xlabel="Subset size", ylabel="")
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            row[0].set_ylabel(
                f"{format_setting(*setting)}\n{get_display_name('score', score)} AUROC (%)"
            )
        style.add_shared_legend(figure)
    return figure


def plot_head_contributions(contributions: pd.DataFrame, score: str = "entropy") -> Figure:
    """Plot per setting a heat map of the mean `gain` in `contributions`, by head and ε."""
    settings = contributions[contributions["score"] == score].groupby(SETTING, sort=False)
    with style.create_subplots(settings.ngroups, 1, row_height=1.9) as (figure, grid):
        for axes, (setting, table) in zip(grid.flat, settings, strict=True):
            gains = table.pivot_table("gain", index="paper_epsilon", columns="head")
            limit = max(gains.abs().max(axis=None), 0.1)
            sns.heatmap(
                gains.rename("{:.4g}".format),
                vmin=-limit,
                vmax=limit,
                cmap="RdBu",
                annot=True,
                fmt="+z.1f",
                xticklabels=True,
                yticklabels=True,
                cbar_kws={"label": f"{get_display_name('score', score)} AUROC gain", "pad": 0.02},
                ax=axes,
            )
            axes.set(title=format_setting(*setting), xlabel="Head, shallowest first", ylabel="ε")
            axes.tick_params("y", labelrotation=0)
            axes.grid(False)
    return figure
