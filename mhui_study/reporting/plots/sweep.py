"""Detection and accuracy as functions of ε, and examples of adversarial images."""

import textwrap
from collections.abc import Mapping, Sequence
from math import ceil

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from mhui_study.analysis.run_tables import SETTING
from mhui_study.config.display_names import format_seed_counts, get_display_name
from mhui_study.reporting.plots import style

TITLE_CHARACTERS_PER_INCH = 14
AXIS_LABELS = {
    "auroc": "AUROC (%)",
    "auroc_fooled": "AUROC, successful\nattacks (%)",
    "accuracy": "Accuracy (%)",
}


def plot_sweep(
    table: pd.DataFrame,
    scale: float,
    panels: Sequence[str],
    *,
    value: str = "auroc",
    hue: str = "method",
    max_columns: int = 3,
) -> Figure:
    """Plot the column `value` against `paper_epsilon`, with a line per `hue`.

    Each combination of the columns `panels` gets a panel. Pixel ε is paper ε / `scale`.
    """
    groups = table.groupby(list(panels), sort=False)
    columns = min(groups.ngroups, max_columns)
    rows = ceil(groups.ngroups / columns)
    width = style.TWO_COLUMN_WIDTH if columns > 1 else style.ONE_COLUMN_WIDTH
    row_height = 2.0 + (0.3 if columns > 1 else 0.6) / rows
    with style.create_subplots(rows, columns, width, row_height, sharey="row") as (figure, grid):
        for axes, (key, panel) in zip(grid.flat, groups, strict=False):
            style.plot_lines(axes, panel, "paper_epsilon", value, hue, table[hue])
            style.add_epsilon_axes(axes, scale)
            axes.locator_params(nbins=6)
            title = ", ".join(map(get_display_name, panels, key, strict=True))
            axes.set_title(textwrap.fill(title, int(TITLE_CHARACTERS_PER_INCH * width / columns)))
        for axes in grid.flat[groups.ngroups :]:
            axes.remove()
        for axes in grid[:, 0]:
            axes.set_ylabel(AXIS_LABELS[value])
        style.add_shared_legend(figure)
        # A line without a band would otherwise look certain.
        seed_counts = table.groupby([*dict.fromkeys([*panels, hue]), "paper_epsilon"]).size()
        if seed_counts.nunique() > 1:
            note = f"{format_seed_counts(seed_counts)}; a line without a band has 1"
            figure.legends[0].set_title(
                note if seed_counts.min() == 1 else "", FontProperties(size="small")
            )
    return figure


def plot_auroc_by_epsilon(sweep: pd.DataFrame, scale: float, value: str = "auroc") -> Figure:
    """Plot the paper's Figs. 2 and 3: a panel per setting and score, and a line per method."""
    max_columns = min(3, max(2, sweep["score"].nunique()))
    return plot_sweep(sweep, scale, [*SETTING, "score"], value=value, max_columns=max_columns)


def plot_accuracy_by_epsilon(
    sweep: pd.DataFrame, scale: float, clean: pd.DataFrame | None = None
) -> Figure:
    """Plot each method's accuracy under attack; each job's `clean` accuracy is drawn at ε = 0."""
    # The softmax baseline shares MH-UI's classifier, and accuracy does not depend on the score.
    sweep = sweep[sweep["method"] != "softmax"]
    sweep = sweep[sweep["score"] == sweep.groupby("method")["score"].transform("first")]
    if clean is not None:
        sweep = pd.concat([sweep, clean.assign(paper_epsilon=0.0)])
    return plot_sweep(sweep, scale, SETTING, value="accuracy")


def plot_adversarial_examples(columns: Mapping[str, tuple[np.ndarray, Sequence[str]]]) -> Figure:
    """Plot a column per title, from its images, (count, channels, height, width), and captions."""
    image_count = len(next(iter(columns.values()))[0])
    with style.create_subplots(image_count, len(columns), row_height=1.2) as (figure, grid):
        for column, (title, (images, captions)) in zip(grid.T, columns.items(), strict=True):
            column[0].set_title(title.replace(" (", "\n("))
            for axes, image, caption in zip(column, images, captions, strict=True):
                axes.imshow(image.transpose(1, 2, 0), interpolation="nearest")
                axes.set(xticks=[], yticks=[], xlabel=caption, frame_on=False)
    return figure
