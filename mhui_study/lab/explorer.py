"""Stored AUROC curves, with a further curve for any selected subset of heads."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from matplotlib.axes import Axes

from mhui_study.analysis import paper
from mhui_study.config import display_names
from mhui_study.config.display_names import get_display_name
from mhui_study.config.grid import format_head_indices
from mhui_study.config.project import find_project_directory
from mhui_study.lab.interactive import (
    Blitter,
    InteractiveFigure,
    create_label,
    create_row,
    create_screen_figure,
)
from mhui_study.lab.sources import (
    BENCHMARK_SUFFIX,
    BUNDLED_PREFIX,
    Source,
    SourceLoader,
    find_sources,
)
from mhui_study.reporting.plots import style
from mhui_study.reporting.plots.attacks import plot_auroc_by_attack

NO_SOURCE = "none"
SELECTION_STYLE: dict[str, Any] = {"color": "black", "marker": "h", "linewidth": 2, "zorder": 5}

Selection = tuple[str, tuple[int, ...]]
"""A source's display name, and the selected heads."""


def explore(results: Path | str = "results") -> InteractiveFigure:
    """Show every run under `results`; a relative path starts at the project directory."""
    loaders, errors = find_sources(find_project_directory() / Path(results).expanduser())
    sweep_names = [name for name in loaders if not name.endswith(BENCHMARK_SUFFIX)]
    stored_names = [name for name in sweep_names if not name.startswith(BUNDLED_PREFIX)]

    @lru_cache(maxsize=8)
    def get_blitter(names: tuple[str, ...], score: str) -> Blitter:
        return _draw_sources([(name, loaders[name]()) for name in names], score)

    def render_frame(left: Selection, right: Selection, score: str) -> bytes:
        selections = [selection for selection in (left, right) if selection[0] != NO_SOURCE]
        blitter = get_blitter(tuple(name for name, _ in selections), score)
        sweeps = [
            (axes, loaders[name](), heads)
            for axes, (name, heads) in zip(blitter.static_artists, selections, strict=True)
            if name in sweep_names
        ]
        score_control.disabled = not sweeps
        epsilons = [set(source.aurocs["paper_epsilon"]) for _, source, _ in sweeps]
        for (axes, source, heads), source_epsilons in zip(sweeps, epsilons, strict=True):
            # Means are comparable only over the same ε.
            _draw_selection(
                axes, source, heads, score, set.intersection(*epsilons) or source_epsilons
            )
        return blitter.render_frame()

    left = _SourceSelector("Show", loaders, list(loaders), sweep_names[0])
    right = _SourceSelector(
        "Compare with", loaders, [NO_SOURCE, *loaders], [*stored_names[1:], NO_SOURCE][0]
    )
    scores = dict.fromkeys(paper.SCORES)
    for name in stored_names:
        scores |= dict.fromkeys(loaders[name]().aurocs["score"])
    score_control = widgets.Dropdown(
        options=[(get_display_name("score", name), name) for name in scores],
        value="entropy",
        description="Score",
    )
    notes = [f"Cannot read {name}: {error}" for name, error in errors.items()]
    if not stored_names:
        notes.append("No ε sweep is stored yet. “mhui run” computes one.")
    return InteractiveFigure(
        "AUROC against ε, for each method and for the selected heads",
        render_frame,
        {"left": left, "right": right, "score": score_control},
        [left, right, create_row(score_control), *map(create_label, notes)],
    )


class _SourceSelector(widgets.VBox, widgets.ValueWidget):  # type: ignore[misc]
    """A source dropdown and a checkbox per head, whose joint value is a `Selection`."""

    def __init__(
        self, label: str, loaders: Mapping[str, SourceLoader], options: Sequence[str], initial: str
    ) -> None:
        super().__init__()
        self.loaders = loaders
        self.dropdown = widgets.Dropdown(
            options=options, value=initial, description=label, layout={"width": "640px"}
        )
        self.dropdown.observe(self._create_checkboxes, "value")
        self._create_checkboxes()

    def _create_checkboxes(self, _change: object = None) -> None:
        name = self.dropdown.value
        head_count = 0 if name == NO_SOURCE else self.loaders[name]().head_count
        self.checkboxes = [
            widgets.Checkbox(2 * head > head_count, description=str(head), layout={"width": "auto"})
            for head in range(1, head_count + 1)
        ]
        for checkbox in self.checkboxes:
            checkbox.observe(self._update_value, "value")
        head_rows = [create_row(create_label("Heads"), *self.checkboxes)] if head_count else []
        self.children = [create_row(self.dropdown), *head_rows]
        self._update_value()

    def _update_value(self, _change: object = None) -> None:
        heads = tuple(head for head, checkbox in enumerate(self.checkboxes, 1) if checkbox.value)
        self.value = (self.dropdown.value, heads)


def _draw_sources(sources: Sequence[tuple[str, Source]], score: str) -> Blitter:
    methods = [method for _, source in sources for method in source.aurocs["method"].unique()]
    with create_screen_figure(10, 5.4) as figure:
        (row,) = figure.subplots(1, len(sources), squeeze=False, sharey=True)
        for axes, (name, source) in zip(row, sources, strict=True):
            table = source.aurocs
            if source.epsilon_scale is None:
                plot_auroc_by_attack(axes, table)
                axes.tick_params("x", labelrotation=45 * (len(sources) - 1))
                subject = "Successful attacks (†: held out), each detector's own score"
            else:
                rows = table[table["score"] == score]
                style.plot_lines(axes, rows, "paper_epsilon", "auroc", "method", methods)
                style.add_epsilon_axes(axes, source.epsilon_scale)
                _draw_subset_range(axes, source, score)
                attack = get_display_name("attack", table["attack"].iloc[0])
                subject = f"{get_display_name('score', score)} against {attack}"
            seeds = display_names.format_seed_counts(table.groupby("method")["seed"].nunique())
            images = display_names.format_count(table["images"].max(), "image")
            lines = [*name.split(": ", 1), subject, f"{seeds}, {images}"]
            axes.set_title("\n".join(lines), fontsize=10)
        row[0].set_ylabel("AUROC (%)")
        style.add_shared_legend(figure)
    return Blitter(figure)


def _draw_subset_range(axes: Axes, source: Source, score: str) -> None:
    if source.head_count and not (subsets := source.select_subsets(score)).empty:
        means = subsets.groupby(["paper_epsilon", "heads"])["auroc"].mean()
        bounds = means.groupby("paper_epsilon").agg(["min", "max"])
        options: dict[str, Any] = {"color": "grey", "alpha": 0.12, "linewidth": 0, "zorder": 0}
        axes.fill_between(bounds.index, *bounds.T.values, label="Range of all subsets", **options)
        axes.plot([], label="Selected heads", **SELECTION_STYLE)


def _draw_selection(
    axes: Axes, source: Source, heads: Sequence[int], score: str, epsilons: Collection[float]
) -> None:
    """Draw the curve of `heads`, and its mean over `epsilons` beside that of all heads."""
    if not source.head_count:
        text = "This run has no MH-UI heads"
    elif len(heads) < 2:
        text = "A Dirichlet needs at least two heads"
    elif (selected := source.select_subsets(score, format_head_indices(heads))).empty:
        text = "This subset is not stored for this score"
    else:
        style.plot_line(axes, selected, "paper_epsilon", "auroc", **SELECTION_STYLE)
        complete = source.select_subsets(score, f"1-{source.head_count}")
        selected_mean, complete_mean = (
            rows.loc[rows["paper_epsilon"].isin(epsilons), "auroc"].mean()
            for rows in (selected, complete)
        )
        text = (
            f"Mean at {display_names.format_epsilon_range(epsilons)}:\n"
            f"{selected_mean:.1f} with heads {format_head_indices(heads)}\n"
            f"{complete_mean:.1f} with all"
        )
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8}
    axes.text(0.97, 0.05, text, ha="right", transform=axes.transAxes, bbox=box, zorder=6)
