"""The calibration images and their scores, from which thresholds and p-values are computed."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from mhui_core.data.images import Images
from mhui_detector.attack_head.post_processing import KINDS, PRISTINE, post_process_images
from mhui_detector.attack_head.sources import get_batch_size
from mhui_detector.attack_head.training_attacks import is_large
from mhui_detector.method import DetectionMethod, examine_in_chunks, get_image_shape

WARP_MAGNITUDE = 0.15
# On unseen images, a network's loss exceeds its own entropy by more than this factor.
MAX_MEMORIZED_LOSS_RATIO = 1.5
# Post-processed files may have this multiple of the false-alarm rate, plus so many standard errors.
MAX_RATE_RATIO, STANDARD_ERROR_COUNT = 1.2, 1.7
# The calibration images that are scored again as each kind of file: all up to this number, but
# of large images only one in so many.
MAX_POST_PROCESSED_IMAGES, LARGE_IMAGE_STRIDE = 1000, 5
# Few scores bound a rate only loosely, so adjacent, similar kinds are also pooled to this many.
MIN_POOL_SIZE = 100


@torch.no_grad()
def compute_calibration_scores(
    method: DetectionMethod, images: Images, *, check_memorization: bool
) -> Tensor:
    """Return the scores of the clean `images` under `method`, in ascending order on the CPU.

    A classifier is overconfident on its training images, which would set the threshold too low.
    With `check_memorization`, such images are also scored after a small warp, which makes them
    unseen, and each quantile is the higher of the two.

    If `method.calibrates_post_processing` is true, the scores are also raised as far as
    `bound_post_processed_rate` requires for each kind of codec and filter.
    """
    method.calibrate(images)
    cpu = torch.device("cpu")
    outputs = [examine_in_chunks(method, batch) for batch, _ in images.iterate_batches(100, cpu)]
    scores, logits = map(torch.cat, zip(*outputs, strict=True))
    scores = scores.sort().values
    if check_memorization and _is_memorized(logits[:, -1], images.labels):
        warped = _score_batches(
            method,
            images,
            lambda x, _: method.score_warped(x, _warp_randomly(x.cpu()).to(x.device)),
        )
        scores = scores.fmax(warped.to(scores).sort().values)
    if method.calibrates_post_processing:
        predicted = Images(images.pixels, logits[:, -1].argmax(1))
        kind_scores = score_post_processed(method, predicted)
        pools = kind_scores.split(math.ceil(MIN_POOL_SIZE / kind_scores.shape[1]))
        for group_scores in (*kind_scores, *pools):
            scores = bound_post_processed_rate(scores, group_scores.flatten())
    return scores


@torch.no_grad()
def score_post_processed(method: DetectionMethod, images: Images) -> Tensor:
    """Return the scores, (kinds, images) on the CPU, of some of `images` as every kind of file.

    The rows follow the attack head's `KINDS`, without the pristine one. The labels of `images` are
    the classifier's predictions.
    """

    stride = LARGE_IMAGE_STRIDE if is_large(get_image_shape(images)) else 1
    count = max(1, min(MAX_POST_PROCESSED_IMAGES, len(images) // stride))

    def score_as_kind(kind: int) -> Tensor:
        subset = images[(kind * count + torch.arange(count)) % len(images)]
        return _score_batches(
            method,
            subset,
            lambda x, predictions: method.score_post_processed(
                post_process_images(x, torch.full((len(x),), kind)), predictions
            ),
        )

    return torch.stack([score_as_kind(kind) for kind in range(len(KINDS)) if kind != PRISTINE])


def bound_post_processed_rate(scores: Tensor, post_processed_scores: Tensor) -> Tensor:
    """Raise the ascending `scores` until no threshold flags too many post-processed files.

    Where a threshold flags a fraction r of `scores`, it flags at most k + 1.7·√k of the n
    `post_processed_scores`, with k = `MAX_RATE_RATIO`·r·n. Without the root, sampling noise in the
    worst of many kinds would set the threshold. No score falls, so the conformal guarantee holds.
    """
    descending = post_processed_scores.to(scores).sort(descending=True).values
    rates = torch.arange(len(scores), 0, -1) / (len(scores) + 1)
    counts = MAX_RATE_RATIO * rates * len(descending)
    ranks = (counts + STANDARD_ERROR_COUNT * counts.sqrt()).long()
    bounds = descending[ranks.clamp_max(len(descending) - 1)]
    return scores.fmax(bounds).where(ranks < len(descending), scores)


def _score_batches(
    method: DetectionMethod, images: Images, compute_scores: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    batches = images.iterate_batches(get_batch_size(images, method.device), method.device)
    return torch.cat([torch.as_tensor(compute_scores(*batch)).cpu() for batch in batches])


def _warp_randomly(images: Tensor) -> Tensor:
    """Apply a random affine map near the identity to each of `images`."""
    matrices = torch.eye(2, 3) + WARP_MAGNITUDE * (2 * torch.rand(len(images), 2, 3) - 1)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, "bicubic", "reflection", align_corners=False).clamp(0, 1)


def _is_memorized(logits: Tensor, labels: Tensor) -> bool:
    entropy = torch.special.entr(logits.double().softmax(1)).sum()
    loss = F.cross_entropy(logits.double(), labels, reduction="sum")
    return bool(loss <= MAX_MEMORIZED_LOSS_RATIO * entropy)
