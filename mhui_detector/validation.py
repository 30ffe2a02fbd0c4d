"""The images on which a fit measures itself, and the rule by which it is too weak."""

import torch

from mhui_core.data.images import Images, split_grouping_duplicates
from mhui_detector.evaluation import EvaluationSummary
from mhui_detector.sampling import MIN_FITTING_IMAGES

# The mean AUROC on lossless attacks, in percent, below which a detector is not useful.
DEFAULT_MIN_AUROC = 85.0
MIN_VALIDATION_IMAGES, MAX_VALIDATION_IMAGES = 15, 64


class WeakDetectorError(ValueError):
    """A fit's mean AUROC is below `min_auroc`. `evaluation` holds its measurements."""

    def __init__(self, message: str, evaluation: EvaluationSummary | None = None) -> None:
        super().__init__(message)
        self.evaluation = evaluation


def split_validation_images(images: Images, calibration: Images) -> tuple[Images, Images]:
    """Split the shuffled `images` into (fitting images, validation images).

    Up to a twelfth are held out, which ties the measurement's cost to that of the fit. A small
    fit adds `calibration` images, whose false alarms are optimistic because they set the threshold.
    """
    count = min(len(images) // 12, len(images) - MIN_FITTING_IMAGES, MAX_VALIDATION_IMAGES)
    images, held_out = split_grouping_duplicates(images, count) if count else (images, images[:0])
    parts = held_out[:count], calibration[: max(0, MIN_VALIDATION_IMAGES - count)]
    pixels = torch.cat([part.pixels for part in parts])
    return images, Images(pixels, torch.cat([part.labels for part in parts]))


def describe_weakness(
    evaluation: EvaluationSummary, min_auroc: float, image_count: int
) -> str | None:
    """Return why a fit on `image_count` images misses `min_auroc`, or None if it does not."""
    auroc = evaluation.get_mean_auroc()
    if auroc is None or auroc >= min_auroc:
        return None
    return (
        f"the detector is too weak to be useful: its mean AUROC on lossless attacks is "
        f"{auroc:.1f}, below {min_auroc:g}. Fit on more than these {image_count:,} images "
        f"({max(1000, 2 * image_count):,} or more), of the kind that the classifier knows, with "
        "the default method and epochs. To accept it anyway, pass min_auroc=0 (--min-auroc 0)"
    )
