"""Draw the README's figure: `python -m scripts.draw_overview docs/idea.png`."""

import sys
from collections.abc import Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import mhui_core as mh
from mhui_study.lab.tutorial_support import draw_image
from mhui_study.reporting.plots.style import ACCENT, NEUTRAL, create_figure

# A clear example among the sample's test images, and ε in 8-bit levels.
IMAGE_INDEX, EPSILON_LEVELS = 5, 4
BLOCK_SPACING = 1.1


def plot_overview() -> Figure:
    """Plot each head's prediction for one clean image and for its FGSM counterpart."""
    model, data = mh.load_pretrained("googlenet"), mh.load_dataset("cifar10-sample")
    batch = data.test[IMAGE_INDEX : IMAGE_INDEX + 1]
    clean = batch.floats()
    adversarial = mh.attacks.fgsm(model, clean, batch.labels, eps=EPSILON_LEVELS / 255)
    with create_figure(11.5, 2.6, font_size=10) as figure:
        rows = figure.subplots(2, 1)
        names = ("A clean image", f"The same image, perturbed by up to {EPSILON_LEVELS}/255")
        for axes, name, image in zip(rows, names, (clean, adversarial), strict=True):
            with torch.no_grad():
                probs = model.head_logits(image)[0].softmax(-1)
            axes.set_title(name, loc="left", weight="bold")
            draw_image(axes, image[0], -0.3)
            _draw_network(axes, probs, int(batch.labels), data.classes)
    return figure


def _draw_network(axes: Axes, probs: Tensor, label: int, classes: Sequence[str]) -> None:
    """Draw a row of blocks, each with its head's predicted class and a bar for its probability."""
    end = BLOCK_SPACING * len(probs) + 0.75
    arrow = {"arrowstyle": "->", "color": "grey"}
    axes.annotate("", (end, 0.1), (0.7, 0.1), arrowprops=arrow, zorder=0)
    for head, (probability, predicted) in enumerate(zip(*probs.max(-1), strict=True), 1):
        x, color = BLOCK_SPACING * head + 0.2, NEUTRAL if predicted == label else ACCENT
        name = "output" if head == len(probs) else f"block {head}"
        box = {"boxstyle": "round", "facecolor": "#EEEEEE", "edgecolor": "grey"}
        axes.text(x, 0.1, name, ha="center", va="center", bbox=box, fontsize=9)
        axes.annotate("", (x, 0.5), (x, 0.2), arrowprops=arrow, zorder=0)
        axes.barh(0.6, 0.9, 0.16, x - 0.45, color=color, alpha=0.2)
        axes.barh(0.6, 0.9 * float(probability), 0.16, x - 0.45, color=color)
        axes.text(x, 0.76, classes[predicted], ha="center", color=color, fontsize=10)
    is_unanimous = len(probs.argmax(-1).unique()) == 1
    summary = f"The heads {'agree' if is_unanimous else 'disagree'}:\n"
    summary += f"entropy {mh.dirichlet.entropy(mh.dirichlet.fit(probs)):.2f}"
    axes.text(end + 0.1, 0.45, summary, weight="bold", color=NEUTRAL if is_unanimous else ACCENT)
    axes.set(xlim=(-0.3, end + 2.1), ylim=(-0.1, 1), aspect=1)
    axes.set_axis_off()


if __name__ == "__main__":
    plot_overview().savefig(sys.argv[1], dpi=140, bbox_inches="tight")
