"""A detector's score histograms, its ROC curve, and its errors at a threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import ipywidgets as widgets
import numpy as np
import seaborn as sns
import torch
from matplotlib.axes import Axes
from sklearn.metrics import auc, roc_curve
from torch import Tensor

from mhui_study.lab.interactive import Blitter, InteractiveFigure, create_screen_figure
from mhui_study.lab.tutorial_support import draw_image
from mhui_study.reporting.plots.style import ACCENT, NEUTRAL

MAX_IMAGES, IMAGE_SPACING = 10, 1.12
BIN_COUNT, SLIDER_STEPS = 40, 200


@dataclass(frozen=True, repr=False)
class Scored:
    """`images`, (count, channels, height, width), with a score and a caption each.

    A higher score means that the image is more likely adversarial.
    """

    images: Tensor
    scores: Tensor
    captions: Sequence[str]

    def __repr__(self) -> str:
        return f"{len(self.scores)} images with a median score of {self.scores.median():.3g}"


def read_a_detector(
    clean: Scored, attacked: Mapping[str, Scored], threshold: float
) -> InteractiveFigure:
    """Show the errors of flagging scores above a threshold, which starts at exactly `threshold`.

    `attacked` holds the adversarial images to be detected, by the attack's name.
    """
    for name, scored in {"clean": clean, **attacked}.items():
        if not len(scored.scores):
            raise ValueError(
                f"{name!r} has no images; a ROC curve needs clean and adversarial ones"
            )
    threshold = float(threshold)
    scores = np.concatenate([_get_scores(scored) for scored in (clean, *attacked.values())])
    low, high = min(scores.min(), threshold), max(scores.max(), threshold)
    padding = 0.02 * (high - low) or 1
    bins = np.linspace(low - padding, high + padding, BIN_COUNT + 1)
    # A FloatSlider would round `threshold` to its step. The stops' labels must be unique.
    quantiles = np.quantile(scores, np.linspace(0, 1, SLIDER_STEPS), method="nearest")
    stops = {f"{value:.7g}": float(value) for value in (bins[0], *quantiles, bins[-1], threshold)}
    controls = {
        "attack": widgets.Dropdown(options=list(attacked), description="Attack"),
        "threshold": widgets.SelectionSlider(
            options=sorted(stops.items(), key=lambda stop: stop[1]),
            value=threshold,
            description="Threshold",
            layout={"width": "500px"},
        ),
    }
    get_view = cache(lambda attack: _ThresholdView(clean, attacked[attack], bins))
    return InteractiveFigure(
        "Score histograms, the ROC curve, and the errors at a threshold",
        lambda attack, threshold: get_view(attack).render_frame(threshold),
        controls,
    )


def _get_scores(scored: Scored) -> np.ndarray:
    return scored.scores.detach().to("cpu", torch.float64).numpy()


class _ThresholdView:
    def __init__(self, clean: Scored, adversarial: Scored, bins: np.ndarray) -> None:
        self.clean, self.adversarial = clean, adversarial
        negatives, positives = _get_scores(clean), _get_scores(adversarial)
        with create_screen_figure(10, 6.4) as figure:
            top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[1.2, 1]).flat
            self.histogram, self.roc = top.subplots(1, 2, width_ratios=[2, 1])
            for label, scores, color in (
                ("Clean", negatives, NEUTRAL),
                ("Adversarial", positives, ACCENT),
            ):
                options = {"element": "step", "alpha": 0.35, "color": color, "label": label}
                sns.histplot(x=scores, bins=bins, ax=self.histogram, **options)
            self.histogram.set(xlabel="Score (higher is more likely adversarial)", ylabel="Images")
            self.histogram.set(xlim=bins[[0, -1]], title=" ")  # The title reserves space.
            self.histogram.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)

            is_adversarial = np.repeat([False, True], [len(negatives), len(positives)])
            false_rate, true_rate, _ = roc_curve(is_adversarial, np.r_[negatives, positives])
            self.roc.plot(100 * false_rate, 100 * true_rate, color="black", clip_on=False)
            self.roc.plot([0, 100], [0, 100], color="grey", linestyle=":")
            self.roc.set(xlim=(0, 100), ylim=(0, 100), aspect=1)
            self.roc.set(xlabel="False positive rate (%)", ylabel="True positive rate (%)")
            self.roc.set_title(f"ROC curve: AUROC {100 * auc(false_rate, true_rate):.1f}")

            self.image_rows = bottom.subplots(2, 1)
            for axes in self.image_rows:
                axes.set(xlim=(0, MAX_IMAGES * IMAGE_SPACING), ylim=(-0.25, 1.3), aspect=1)
                axes.set_axis_off()
        self.blitter = Blitter(figure)

    def render_frame(self, threshold: float) -> bytes:
        negatives, positives = (_get_scores(s) - threshold for s in (self.clean, self.adversarial))
        false_rate, true_rate = 100 * (negatives > 0).mean(), 100 * (positives > 0).mean()
        axes = self.histogram
        axes.axvline(threshold, color="black")
        axes.axvspan(threshold, axes.get_xlim()[1], color="black", alpha=0.07, linewidth=0)
        text = (
            f"Flags {true_rate:.0f}% of the adversarial and {false_rate:.0f}% of the clean images"
        )
        axes.text(0.5, 1.03, text, ha="center", transform=axes.transAxes, fontsize=12)
        self.roc.plot(false_rate, true_rate, "o", color=ACCENT, markersize=10, clip_on=False)
        top, bottom = self.image_rows
        _draw_errors(top, "False negatives", self.adversarial, positives, positives <= 0, ACCENT)
        _draw_errors(bottom, "False positives", self.clean, negatives, negatives > 0, NEUTRAL)
        return self.blitter.render_frame()


def _draw_errors(
    axes: Axes, title: str, scored: Scored, margins: np.ndarray, is_error: np.ndarray, color: str
) -> None:
    """Draw the images of `scored` where `is_error`, by increasing absolute value of `margins`."""
    indices = [index for index in np.abs(margins).argsort().tolist() if is_error[index]]
    suffix = f". The {MAX_IMAGES} nearest to the threshold:" if len(indices) > MAX_IMAGES else ""
    text = f"{title}: {len(indices)} of {len(margins)}{suffix}"
    axes.text(0, 1.08, text, color=color, weight="bold", fontsize=11)
    for column, index in enumerate(indices[:MAX_IMAGES]):
        draw_image(axes, scored.images[index], left := column * IMAGE_SPACING)
        axes.text(left + 0.5, -0.05, scored.captions[index], ha="center", va="top")
