"""Whole post-processed images of both classes, on which the network's last layers are trained."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mhui_core.data.images import quantize_to_8_bits
from mhui_core.utils.progress import create_progress_bar
from mhui_detector.attack_head.crops import UNROUNDED_FRACTION
from mhui_detector.attack_head.post_processing import PRISTINE, post_process_images, sample_kinds
from mhui_detector.attack_head.sources import Sources
from mhui_detector.attack_head.training_attacks import imitate_other_classifiers

MAX_SOURCE_COUNT = 6000
# The benign examples of random kinds per attacked image, besides a pristine one.
BENIGN_COUNT = 5
SIMULATED_FRACTION = 0.5
# Rounding removes the smallest perturbations; those below this mean magnitude are dropped.
MIN_MEAN_PERTURBATION = 0.02 / 255


class Examples(NamedTuple):
    """Every field has a row per example."""

    images: Tensor
    statistics: Tensor
    kinds: Tensor
    is_adversarial: Tensor
    is_simulated: Tensor
    """Whether the background of `images` comes from `simulate_cameras`."""


def iterate_examples(
    sources: Sources,
    compute_statistics: Callable[[Tensor], tuple[Tensor, Tensor]],
    usable_count: int,
    batch_size: int,
) -> Iterator[Examples]:
    """Yield about ten examples per attacked image of `sources`, up to `batch_size` at a time.

    `compute_statistics` maps images to their statistics and their logits, (batch, heads, classes).
    Benign examples come from the first `usable_count` images. Post-processed attacks that no
    longer change the prediction are dropped.
    """
    count = min(MAX_SOURCE_COUNT, len(sources.perturbations))
    usable_count = min(usable_count, len(sources.images))
    create = partial(_create_examples, sources, compute_statistics)
    with create_progress_bar("Training examples", count, unit="image") as progress:
        for indices in torch.arange(count, device=sources.images.device).split(batch_size):
            kinds = torch.full(indices.shape, PRISTINE)
            examples, predictions = create(indices, kinds)
            yield examples
            for offset in range(0, BENIGN_COUNT * count, count):
                yield create((indices + offset) % usable_count, sample_kinds(len(indices)))[0]
            all_perturbations = sources.perturbations[indices].float() / 255
            for perturbations, kinds in _iterate_attacks(all_perturbations):
                examples, attacked_predictions = create(indices, kinds, perturbations)
                magnitudes = quantize_to_8_bits(perturbations).abs().mean((1, 2, 3))
                is_valid = torch.where(
                    examples.kinds == PRISTINE,
                    magnitudes > MIN_MEAN_PERTURBATION,
                    attacked_predictions != predictions,
                )
                if len(rows := is_valid.nonzero()[:, 0]):
                    yield Examples(*(column[rows] for column in examples))
            progress.update(len(indices))


def _create_examples(
    sources: Sources,
    compute_statistics: Callable[[Tensor], tuple[Tensor, Tensor]],
    indices: Tensor,
    kinds: Tensor,
    perturbations: Tensor | None = None,
) -> tuple[Examples, Tensor]:
    """Return the examples of `kinds` for the images at `indices`, and their predicted classes."""

    def create_files(pixels: Tensor) -> Tensor:
        images = pixels.float() / 255
        return _save_as_kinds(images if perturbations is None else images + perturbations, kinds)

    images = create_files(sources.images[indices])
    statistics, logits = compute_statistics(images)
    is_adversarial = torch.full_like(indices, perturbations is not None, dtype=torch.bool)
    is_simulated = torch.zeros_like(is_adversarial)
    if (simulated := sources.simulated_images) is not None:
        # Only the residual comes from another source, since its tiles would distort the statistics.
        is_simulated = torch.rand(len(indices), device=indices.device) < SIMULATED_FRACTION
        files = create_files(simulated[torch.randint_like(indices, len(simulated))])
        images = files.where(is_simulated.view(-1, 1, 1, 1), images)
    columns = kinds.to(images.device), is_adversarial, is_simulated
    return Examples(images, statistics, *columns), logits[:, -1].argmax(1)


def _iterate_attacks(perturbations: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the perturbations and the kinds of each set of adversarial examples."""
    count = len(perturbations)
    one_step, multi_step, *minimum_norm = perturbations.unbind(1)
    for perturbation in [one_step, multi_step, multi_step]:
        yield perturbation, sample_kinds(count)
    # Another image's perturbation leaves the heads in agreement, as a transferred attack may.
    for perturbation in [imitate_other_classifiers(one_step).roll(1, 0), *minimum_norm]:
        yield perturbation, torch.full((count,), PRISTINE)


def _save_as_kinds(images: Tensor, kinds: Tensor) -> Tensor:
    """Post-process `images`, and leave a few pristine ones unrounded."""
    images = images.clamp(0, 1)
    is_float = (kinds == PRISTINE) & (torch.rand(len(kinds)) < UNROUNDED_FRACTION)
    return images.where(
        is_float.to(images.device).view(-1, 1, 1, 1), post_process_images(images, kinds)
    )
