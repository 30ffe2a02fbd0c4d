"""Training curves."""

import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mhui_study.reporting.plots import style


def plot_training_curves(history: pd.DataFrame) -> Figure:
    """Plot the columns `loss` and `accuracy` of `history` against `epoch`."""
    labels = {"loss": "Training loss", "accuracy": "Calibration accuracy (%)"}
    with style.create_subplots(1, 2) as (figure, grid):
        for axes, (column, label) in zip(grid.flat, labels.items(), strict=True):
            style.plot_line(axes, history, "epoch", column, color=style.NEUTRAL, marker="o")
            axes.set(xlabel="Epoch", ylabel=label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def plot_head_curves(history: pd.DataFrame) -> Figure:
    """Plot the accuracy columns `head_*` of `history` against `epoch`."""
    accuracies = history.set_index("epoch").filter(like="head_")
    accuracies.columns = range(1, accuracies.shape[1] + 1)
    with style.create_subplots(1, 1, row_height=2.6) as (figure, ((axes,),)):
        sns.lineplot(accuracies, palette="viridis_r", dashes=False, marker="o", ax=axes)
        sns.move_legend(axes, "center left", bbox_to_anchor=(1, 0.5), title="Head", ncols=2)
        axes.set(xlabel="Epoch", ylabel="Calibration accuracy (%)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
