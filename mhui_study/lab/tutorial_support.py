"""Static figures and example data for the tutorials."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from mhui_core.data.loading import load_dataset
from mhui_core.registry import SAMPLE_DATASET
from mhui_study.reporting.plots import style


def draw_image(axes: Axes, image: Tensor, left: float = 0) -> None:
    """Draw `image`, (channels, height, width) in [0, 1], as a unit square from x = `left`."""
    pixels = image.detach().cpu().expand(3, -1, -1).permute(1, 2, 0).clamp(0, 1)
    axes.imshow(pixels.numpy(), extent=(left, left + 1, 0, 1), interpolation="nearest")


def gallery(images: Tensor, captions: Sequence[str]) -> Figure:
    """Plot `images`, (count, channels, height, width) in [0, 1], in a row under `captions`."""
    with style.create_subplots(1, len(images), row_height=1.1) as (figure, (row,)):
        for axes, image, caption in zip(row, images, captions, strict=True):
            draw_image(axes, image)
            axes.set_title(caption)
            axes.set_axis_off()
    return figure


def evasion_curves(table: pd.DataFrame) -> Figure:
    """Plot per `attack` the percentages `misclassified` and `undetected` against ε in `levels`."""
    attacks = table.groupby("attack", sort=False)
    with style.create_subplots(1, attacks.ngroups, row_height=2.6, sharey=True) as (figure, (row,)):
        for axes, (attack, rows) in zip(row, attacks, strict=True):
            for column, label, color, marker in (
                ("misclassified", "Misclassified", style.NEUTRAL, "s"),
                ("undetected", "Misclassified and not flagged", style.ACCENT, "o"),
            ):
                style.plot_line(
                    axes, rows, "levels", column, label=label, color=color, marker=marker
                )
            axes.set(title=attack, xlabel="ε (x/255)", xticks=rows["levels"], ylim=(-4, 104))
        row[0].set_ylabel("Adversarial images (%)")
        style.add_shared_legend(figure)
    return figure


def example_folder(parent_directory: Path, classes: Sequence[str]) -> Path:
    """Write the sample's images of `classes` as `<train or test>/<class>/<index>.png`.

    Returns their directory, which is inside `parent_directory`.
    """
    dataset, directory = load_dataset(SAMPLE_DATASET), parent_directory / "-".join(classes)
    labels = {name: dataset.classes.index(name) for name in classes}
    for split, images in {"train": dataset.train, "test": dataset.test}.items():
        for name, label in labels.items():
            (class_directory := directory / split / name).mkdir(parents=True, exist_ok=True)
            for index, pixels in enumerate(images.pixels[images.labels == label]):
                Image.fromarray(pixels.numpy()).save(class_directory / f"{index:03}.png")
    return directory
