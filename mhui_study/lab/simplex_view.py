"""Head predictions for three classes, on the simplex under the density of their Dirichlet."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import numpy as np
import torch
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from torch import Tensor

from mhui_core import dirichlet
from mhui_study.lab.interactive import Blitter, InteractiveFigure, create_screen_figure
from mhui_study.reporting.plots.style import ACCENT, NEUTRAL

CLASSES = ("cat", "dog", "frog")
CORNERS = np.array([[0.5, 0.75**0.5], [0, 0], [1, 0]])
LABEL_POSITIONS = ((0.58, 0.87), (-0.04, -0.05), (1.04, -0.05))
DISAGREEMENTS = np.arange(1, 81) / 20
DENSITY_COLORS = ScalarMappable(LogNorm(0.1, 100, clip=True), "Blues")
MARKERS: dict[str, dict[str, Any]] = {
    "Head": {"marker": "o", "color": "black", "markerfacecolor": "white", "markersize": 7},
    "Mean": {"marker": "P", "color": "black", "markerfacecolor": "#F0E442", "markersize": 10},
    "Mode": {"marker": "*", "color": "black", "markerfacecolor": ACCENT, "markersize": 16},
    "Mode formula, where no mode exists": {"marker": "X", "color": ACCENT, "markersize": 11},
}


def heads_on_a_simplex(
    make_heads: Callable[[float, float], Tensor], *, disagreement: float = 0.5
) -> InteractiveFigure:
    """Show the Dirichlet fitted to `make_heads(disagreement, confidence)`, of shape (heads, 3).

    `disagreement` is the initial value of its slider.
    """
    view = _SimplexView()

    def render_frame(disagreement: float, confidence: float) -> bytes:
        probs = make_heads(disagreement, confidence).double()
        alpha = dirichlet.fit(probs)
        view.draw_simplex(probs, alpha)
        view.draw_concentrations(alpha)
        alpha_sweep = dirichlet.fit(torch.stack([make_heads(d, confidence) for d in DISAGREEMENTS]))
        view.draw_scores(alpha_sweep, disagreement, alpha)
        return view.blitter.render_frame()

    layout = {"width": "400px"}
    low, high = DISAGREEMENTS[[0, -1]]
    controls = {
        "disagreement": widgets.FloatSlider(
            disagreement, min=low, max=high, step=low, description="Disagreement", layout=layout
        ),
        "confidence": widgets.FloatSlider(
            2, min=0, max=5, step=0.1, description="Confidence in cat", layout=dict(layout)
        ),
    }
    return InteractiveFigure(
        "Heads on the simplex, and the Dirichlet fitted to them", render_frame, controls
    )


class _SimplexView:
    def __init__(self) -> None:
        x, y = np.meshgrid(np.linspace(0, 1, 240), np.linspace(0, CORNERS[0, 1], 208))
        points = np.stack([x, y, np.ones_like(x)], -1) @ np.linalg.inv(np.c_[CORNERS, np.ones(3)])
        self.log_points = np.log(points.clip(1e-4))
        with create_screen_figure(10, 5.4) as figure:
            self.axes = figure.subplot_mosaic(
                [["simplex", "alpha"], ["simplex", "scores"]],
                width_ratios=[1.35, 1],
                height_ratios=[1, 2],
            )
            simplex, alpha_axes, score_axes = self.axes.values()
            simplex.set(xlim=(-0.15, 1.15), ylim=(-0.15, 1.05), aspect=1)
            simplex.set_axis_off()
            for name, position in zip(CLASSES, LABEL_POSITIONS, strict=True):
                simplex.text(*position, name, ha="center", va="center", fontsize=13)
            handles = [
                Line2D([], [], linestyle="", label=n, **marker) for n, marker in MARKERS.items()
            ]
            figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
            colorbar_axes = simplex.inset_axes((0.03, 0.5, 0.03, 0.4))
            figure.colorbar(
                DENSITY_COLORS, cax=colorbar_axes, format="%g", label="Density (uniform = 1)"
            )
            colorbar_axes.yaxis.set_label_position("left")
            colorbar_axes.minorticks_off()

            alpha_axes.set(xscale="log", xlim=(0.01, 3000), ylim=(2.6, -0.6), title=" ")
            alpha_axes.set_xticks(
                [0.01, 0.1, 1, 10, 100, 1000], ["0.01", "0.1", "1", "10", "100", "1000"]
            )
            alpha_axes.set_yticks(range(3), [f"α {name}" for name in CLASSES])
            alpha_axes.minorticks_off()
            score_axes.set(xlim=(0, DISAGREEMENTS[-1]), ylim=(0, 1.2), title=" ")
            score_axes.set(xlabel="Disagreement (grey: some α < 1)", ylabel="Probability, or nats")
        self.blitter = Blitter(figure)

    def draw_simplex(self, probs: Tensor, alpha: Tensor) -> None:
        axes = self.axes["simplex"]
        # Relative to the uniform distribution, whose density is 2.
        constant = float(alpha.sum().lgamma() - alpha.lgamma().sum()) - np.log(2)
        density = np.exp((self.log_points @ (alpha.numpy() - 1) + constant).clip(-9, 9))
        outline = axes.add_patch(Polygon(CORNERS, fill=False, color="black"))
        extent = (0, 1, 0, CORNERS[0, 1])
        image = axes.imshow(
            DENSITY_COLORS.to_rgba(density, bytes=True),
            extent=extent,
            origin="lower",
            interpolation="none",
        )
        image.set_clip_path(outline)
        has_mode = bool((alpha >= 1).all())
        formula = dirichlet.mode(alpha)
        head, mean, mode, no_mode = MARKERS.values()
        for vectors, marker in (
            (probs, head),
            (probs.mean(0), mean),
            (formula, mode if has_mode else no_mode),
        ):
            axes.plot(*(vectors.numpy() @ CORNERS).T, linestyle="", **marker)
        entries = ", ".join(f"{value:z.2f}" for value in formula.tolist())
        text = f"Mode: ({entries})" if has_mode else f"No mode. The formula gives ({entries})"
        axes.text(0.5, -0.15, text, ha="center", fontsize=12, color="black" if has_mode else ACCENT)

    def draw_concentrations(self, alpha: Tensor) -> None:
        axes = self.axes["alpha"]
        axes.barh(range(3), alpha.numpy(), color=[NEUTRAL if a >= 1 else ACCENT for a in alpha])
        axes.axvline(1, color="black", linestyle="--")
        text = f"α₀ = {float(alpha.sum()):,.2f}"
        axes.text(0.5, 1.06, text, ha="center", transform=axes.transAxes, fontsize=12)

    def draw_scores(self, alpha_sweep: Tensor, disagreement: float, alpha: Tensor) -> None:
        axes = self.axes["scores"]
        no_mode = (alpha_sweep < 1).any(-1).numpy()
        axes.fill_between(DISAGREEMENTS, 0, 2, where=no_mode, color="grey", alpha=0.2, linewidth=0)
        axes.axvline(disagreement, color="black", linewidth=1)
        for x, name, score, color, linestyle in (
            (0.25, "Max.P.", dirichlet.max_probability, ACCENT, "--"),
            (0.75, "Entropy", dirichlet.entropy, NEUTRAL, "-"),
        ):
            value = float(score(alpha))
            axes.plot(DISAGREEMENTS, score(alpha_sweep).numpy(), color=color, linestyle=linestyle)
            axes.plot(disagreement, value, "o", color=color, markersize=8)
            text = f"{name} = {value:.2f}"
            axes.text(
                x, 1.03, text, ha="center", color=color, transform=axes.transAxes, fontsize=12
            )
