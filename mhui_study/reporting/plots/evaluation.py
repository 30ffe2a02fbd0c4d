"""The figures of one detector's evaluation."""

from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from mhui_detector.evaluation.corruptions import label_corruption
from mhui_detector.evaluation.engine import CLEAN, Evaluation, Variant
from mhui_study.reporting.plots.style import (
    ACCENT,
    GREY,
    NEUTRAL,
    add_shared_legend,
    create_subplots,
    get_palette,
)


def plot_roc_curves(evaluation: Evaluation, name: str) -> Figure:
    """Plot a ROC curve per attack for the detector `name`, with a panel per post-processing.

    A dot marks the threshold. An attack that never succeeds has no curve.
    """
    protocol, threshold = evaluation.protocol, evaluation.compute_threshold(name)
    palette = get_palette(map(str, protocol.conditions))
    with create_subplots(1, len(protocol.postprocessing), row_height=3, sharey=True) as (
        figure,
        grid,
    ):
        for axes, corruption in zip(grid.flat, protocol.postprocessing, strict=True):
            negatives = evaluation.compute_scores(name, Variant(None, corruption))
            axes.plot([0, 100], [0, 100], ":", color=GREY, label="Chance")
            for condition in protocol.conditions:
                variant = Variant(condition, corruption)
                is_successful = evaluation.compute_is_successful(variant)
                if not len(positives := evaluation.compute_scores(name, variant)[is_successful]):
                    continue
                scores, color = torch.cat([negatives, positives]), palette[str(condition)]
                x, y, _ = roc_curve(torch.arange(len(scores)) >= len(negatives), scores)
                axes.plot(100 * x, 100 * y, color=color, label=str(condition))
                rates = [100 * (part > threshold).float().mean() for part in (negatives, positives)]
                axes.plot(*rates, "o", color=color, markersize=4)
            axes.set(title=label_corruption(corruption), xlabel="Clean images flagged (%)")
        grid[0, 0].set_ylabel("Successful attacks flagged (%)")
        add_shared_legend(figure)
    return figure


def plot_examples(
    evaluation: Evaluation, name: str, variant: Variant, indices: Sequence[int]
) -> Figure:
    """Plot a column per image of `indices`: clean, as in `variant`, and the scaled difference.

    Each image is captioned with its predicted class and the verdict of the detector `name`.
    """
    threshold = evaluation.compute_threshold(name)
    selection = torch.tensor(indices)
    clean, adversarial = (evaluation.compute_images(x).pixels[selection] for x in (CLEAN, variant))
    differences = adversarial.float() - clean
    scales = differences.abs().amax((1, 2, 3), keepdim=True).clamp_min(1)
    rows = [
        ("Clean", CLEAN, clean / 255),
        ("Adversarial", variant, adversarial / 255),
        ("Difference, scaled", None, (1 + differences / scales) / 2),
    ]
    width = 0.3 + 1.15 * len(indices)
    with create_subplots(len(rows), len(indices), width, row_height=1.3) as (figure, grid):
        for row, (title, source, images) in zip(grid, rows, strict=True):
            row[0].set_ylabel(title)
            for axes, index, image in zip(row, indices, images, strict=True):
                channels = image[..., :3] if image.shape[2] >= 3 else image[..., [0, 0, 0]]
                axes.imshow(channels.numpy())
                axes.set(xticks=[], yticks=[], frame_on=False)
                if source:
                    is_flagged = evaluation.compute_scores(name, source)[index] > threshold
                    prediction = int(evaluation.predict_classes(source)[index])
                    caption = f"class {prediction}, {'flagged' if is_flagged else 'passed'}"
                    axes.set_xlabel(caption, color=ACCENT if is_flagged else NEUTRAL)
    return figure
