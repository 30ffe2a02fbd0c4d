"""The shared figure style: journal column widths, TrueType fonts and colour-blind-safe lines."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from itertools import cycle
from typing import Any

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from mhui_study.config.display_names import get_display_name

# In inches.
ONE_COLUMN_WIDTH, TWO_COLUMN_WIDTH = 3.4, 7.0
DPI = 160
ACCENT, NEUTRAL, GREY = "#D55E00", "#0072B2", "#777777"

# Colour and marker by name, from the palettes of Okabe and Ito and of Tol.
_FIXED_STYLES = {
    "mhui": (ACCENT, "o"),
    "softmax": (GREY, "X"),
    "mc_dropout": (NEUTRAL, "s"),
    "dpn": ("#009E73", "^"),
    "rkl": ("#CC79A7", "v"),
    "dsui": ("#E69F00", "D"),
    "rkl_adversarial": ("#56B4E9", "P"),
    "robust": ("#117733", "s"),
    "attack_head": ("#000000", "o"),
    "multi_mahalanobis": ("#332288", "<"),
    "gram": ("#44AA99", ">"),
    "feature_squeezing": ("#999933", "d"),
    "mahalanobis_regression": ("#882255", "X"),
}
_SPARE_COLORS = ("#AA22DD", "#774411", "#66BB00", "#EE1166", "#004455", "#22CCDD")
_SPARE_MARKERS = "sD^vph"


class PublicationFigure(Figure):
    """A figure that embeds TrueType fonts, and displays in a notebook without pyplot."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with mpl.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(png := BytesIO(), format="png")
        return png.getvalue()


@contextmanager
def create_figure(
    width: float, height: float, *, font_size: float = 7, dpi: int = DPI
) -> Iterator[Figure]:
    """Yield an empty figure of `width` × `height` inches. The style applies inside the block."""
    style: dict[Any, Any] = {
        "font.size": font_size,
        "axes.titlesize": 1.1 * font_size,
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "grid.alpha": 0.3,
        "legend.columnspacing": 1.2,
        "legend.frameon": False,
        "lines.linewidth": 0.15 * font_size,
        "lines.markersize": 0.45 * font_size,
    }
    with mpl.rc_context(style):
        yield (figure := PublicationFigure(figsize=(width, height), dpi=dpi, layout="constrained"))
        # Dollar signs in a user's name are not math. Only automatic tick labels may contain math.
        for text in figure.findobj(Text):
            text.set_parse_math(not text.get_text())


@contextmanager
def create_subplots(
    rows: int,
    columns: int,
    width: float = TWO_COLUMN_WIDTH,
    row_height: float = 2.2,
    **options: Any,
) -> Iterator[tuple[Figure, Any]]:
    """Yield a figure and its (`rows`, `columns`) array of axes; sizes are in inches.

    `options` go to `Figure.subplots`.
    """
    with create_figure(width, row_height * rows) as figure:
        yield figure, figure.subplots(rows, columns, squeeze=False, **options)


def get_palette(names: Iterable[str]) -> dict[str, str]:
    """Return a distinct colour for each of `names`. A built-in method always has the same one."""
    return {name: color for name, (color, _) in _assign_styles(names).items()}


def get_markers(names: Iterable[str]) -> dict[str, str]:
    """Return a marker for each of `names`."""
    return {name: marker for name, (_, marker) in _assign_styles(names).items()}


def _assign_styles(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    names = list(dict.fromkeys(names))
    custom_names = sorted(set(names) - set(_FIXED_STYLES))
    colors: Sequence[str] = _SPARE_COLORS
    if len(custom_names) > len(colors):
        colors = sns.husl_palette(len(custom_names), l=0.5).as_hex()
    styles = dict(zip(custom_names, zip(colors, cycle(_SPARE_MARKERS)), strict=False))
    return {name: (_FIXED_STYLES | styles)[name] for name in names}


def plot_lines(
    axes: Axes, table: pd.DataFrame, x: str, y: str, hue: str, names: Iterable[str] | None = None
) -> None:
    """Plot the mean of the column `y` against `x`, with a line per value of `hue`.

    Repeated rows, such as seeds, give a band of ± one standard deviation. Pass all the figure's
    values of `hue` as `names`, so that each has one colour in every panel.
    """
    styles = _assign_styles(table[hue] if names is None else names)
    for name, rows in table.groupby(hue, sort=False):
        color, marker = styles[name]
        # The paper draws MH-UI dashed.
        emphasis = {"linestyle": "--", "zorder": 3} if name == "mhui" else {}
        label = get_display_name(hue, name)
        plot_line(axes, rows, x, y, color=color, marker=marker, label=label, **emphasis)


def plot_line(axes: Axes, table: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """Plot one line of `plot_lines`, with the matplotlib properties `style`."""
    sns.lineplot(
        x=table[x].to_numpy(),
        y=table[y].to_numpy(),
        errorbar="sd",
        err_kws={"alpha": 0.15, "linewidth": 0},
        markeredgewidth=0,
        legend=False,
        ax=axes,
        **style,
    )


def add_epsilon_axes(axes: Axes, scale: float) -> None:
    """Label the paper's ε below `axes`, and 8-bit levels above; pixel ε is paper ε / `scale`."""
    axes.set_xlabel("ε (the paper's units)")
    levels = 255 / scale
    top = axes.secondary_xaxis("top", functions=(lambda eps: eps * levels, lambda n: n / levels))  # type: ignore[operator]
    top.tick_params(labelsize="small", colors=GREY, pad=1)
    top.spines["top"].set_color(GREY)
    top.xaxis.set_major_formatter("{x:g}/255")
    top.xaxis.set_major_locator(MaxNLocator(3))


def add_shared_legend(figure: Figure) -> None:
    """Add one legend below `figure`, with each label of its axes once, in as few rows as fit."""
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    for column_count in range(len(handles), 0, -1):
        legend = figure.legend(
            handles.values(), handles, loc="outside lower center", ncols=column_count
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
        if column_count == 1 or legend.get_window_extent().width < figure.bbox.width:
            break
        legend.remove()
