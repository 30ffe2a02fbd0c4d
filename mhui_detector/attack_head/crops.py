"""An endless stream of post-processed crops in pairs: without and with a perturbation.

A perturbation's residual hardly depends on the image under it, so most perturbations are moved to
other images. That needs no pass through the classifier, and without it the encoder overfits.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from mhui_detector.attack_head.post_processing import PRISTINE, post_process_images, sample_kinds
from mhui_detector.attack_head.sources import Sources
from mhui_detector.attack_head.training_attacks import (
    compute_rms,
    imitate_other_classifiers,
    sample_log_uniform,
    sample_uniform,
)

# The residual is stationary across an image, so training on crops bounds the cost of large images.
# Crops start on a grid, to keep the phase of the classifier's strides and of JPEG's blocks.
CROP_SIZE, CROP_ALIGNMENT = 48, 16
# The pairs that share one call of a codec, and the batches that are generated and shuffled at once.
PAIRS_PER_GROUP, BATCHES_PER_CHUNK = 8, 16
OWN_IMAGE_PROBABILITY, IMITATION_PROBABILITY = 0.4, 0.3
# Some pristine examples of both classes are not rounded, so that rounding predicts neither.
UNROUNDED_FRACTION = 0.15


def iterate_crop_batches(sources: Sources, pair_count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of `pair_count` pairs, and each pair's index into `KINDS`.

    A batch has shape (pairs, 2, channels, height, width), in [0, 1], with the benign crop first.
    """
    chunk_size = BATCHES_PER_CHUNK * pair_count
    while True:
        pairs, kinds = _generate_pairs(sources, chunk_size // PAIRS_PER_GROUP)
        for indices in torch.randperm(chunk_size, device=pairs.device).split(pair_count):
            yield pairs[indices], kinds[indices]


def view_crops(images: Tensor) -> Tensor:
    """Return a view of `images`, (batch, …, height, width), as (batch, rows, columns, …, h, w)."""
    height, width = (min(CROP_SIZE, side) for side in images.shape[-2:])
    crops = images.unfold(-2, height, CROP_ALIGNMENT).unfold(-2, width, CROP_ALIGNMENT)
    return crops.movedim((-4, -3), (1, 2))


def _generate_pairs(sources: Sources, group_count: int) -> tuple[Tensor, Tensor]:
    group_kinds = sample_kinds(group_count)
    kinds = group_kinds.repeat_interleave(PAIRS_PER_GROUP).to(sources.images.device)
    is_pristine = (kinds == PRISTINE).view(-1, 1, 1, 1)
    backgrounds, perturbations = _sample_crops(sources, is_pristine.flatten())
    perturbations = _vary_perturbations(perturbations, is_pristine)

    # A few attacks start from a post-processed image.
    is_attacked_last = sample_uniform(backgrounds) < 0.06
    pairs = torch.stack([backgrounds, backgrounds + perturbations * ~is_attacked_last], dim=1)
    pairs = pairs.clamp(0, 1)
    files = post_process_images(pairs.flatten(0, 1), group_kinds).unflatten(0, (-1, 2))
    is_float = is_pristine & (sample_uniform(backgrounds) < UNROUNDED_FRACTION)
    pairs = pairs.where(is_float[:, None], files)
    pairs[:, 1] = (pairs[:, 1] + perturbations * is_attacked_last).clamp(0, 1)
    return pairs, kinds


def _sample_crops(sources: Sources, is_pristine: Tensor) -> tuple[Tensor, Tensor]:
    """Return a background and a perturbation, both in pixel units, per entry of `is_pristine`."""
    images, perturbations = view_crops(sources.images), view_crops(sources.perturbations)

    def sample_indices(count: int) -> Tensor:
        return torch.randint(count, is_pristine.shape, device=is_pristine.device)

    location = [sample_indices(count) for count in perturbations.shape[:3]]
    # No minimum-norm attack, the third, survives post-processing.
    attacks = sample_indices(perturbations.shape[3]).where(is_pristine, sample_indices(2))
    pool = images if sources.simulated_images is None else view_crops(sources.simulated_images)
    others = pool[tuple(sample_indices(count) for count in pool.shape[:3])]
    others = others.flip(3).where(sample_uniform(others) < 0.5, others)
    is_own = sample_uniform(others) < OWN_IMAGE_PROBABILITY
    backgrounds = images[tuple(location)].where(is_own, others)
    return backgrounds.float() / 255, perturbations[(*location, attacks)].float() / 255


def _vary_perturbations(perturbations: Tensor, is_pristine: Tensor) -> Tensor:
    """Rescale `perturbations` for their kind of file, add random starts, and imitate a few."""
    levels = 255 * compute_rms(perturbations)
    weak_levels = levels.minimum(sample_log_uniform(levels, 0.8, 2.8))
    target_levels = weak_levels.where(is_pristine & (sample_uniform(levels) < 0.5), levels)
    # A codec erases a weak perturbation, and the pair would teach nothing.
    strong_levels = levels.maximum(sample_log_uniform(levels, 2, 5) * (levels > 0.1))
    target_levels = target_levels.where(is_pristine | (sample_uniform(levels) < 0.2), strong_levels)
    has_noise = (target_levels > 1) & (sample_uniform(levels) < 0.3)
    noise_levels = target_levels * sample_log_uniform(levels, 0.3, 1) * has_noise
    noise = 3.5 * (torch.rand_like(perturbations) - 0.5)
    varied = perturbations * (target_levels / levels) + noise * (noise_levels / 255)
    is_imitation = is_pristine & (sample_uniform(levels) < IMITATION_PROBABILITY)
    return imitate_other_classifiers(perturbations).where(is_imitation, varied)
